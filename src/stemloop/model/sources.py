"""Finding a model's files, on disk or on the hub."""

import hashlib
import json
import logging
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, check_version
from stemloop.store.files import read_json
from stemloop.store.registry import Registry, is_reference
from stemloop.store.runs import RUN_FORMAT, checkpoints

log = logging.getLogger("stemloop")

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
WEIGHT_FILES = ["model*.safetensors", ADAPTER_WEIGHTS]
SCALE = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
IDENTITY = [*WEIGHT_FILES, "config.json", "tokenizer*.json", "chat_template.jinja"]


@dataclass(frozen=True)
class Source:
    """A model or an adapter. Its weights are fetched only when asked for."""

    name: str  # a hub id, an absolute path, or NAME@NUMBER
    folder: Path
    on_hub: bool
    base: "Source | None" = None
    known: str | None = None  # the fingerprint, from a server that has the weights

    @property
    def root(self) -> "Source":
        return self.base or self

    @property
    def address(self) -> str:
        """What transformers and peft can load it by."""
        return self.name if self.on_hub else str(self.folder)

    @property
    def tokenizer_folder(self) -> Path:
        own = (self.folder / "tokenizer_config.json").exists()
        return self.folder if own else self.root.folder

    def with_weights(self) -> Path:
        folder = self.folder
        if self.on_hub:
            folder = _download(self.name, SMALL_FILES + WEIGHT_FILES, bar=not _has_weights(folder))
        if not _has_weights(folder):
            raise InputError(
                f"{self.name} has no safetensors weights. Pickles (.bin, .pt) are never loaded: "
                "save the model again with save_pretrained"
            )
        return folder

    @cached_property
    def fingerprint(self) -> str:
        """Differs when the weights, config or tokenizer do, and stays when the folder moves."""
        if not self.base:
            return self.files_hash
        settings = read_json(self.folder / ADAPTER_CONFIG)
        scale = json.dumps([settings.get(key) or None for key in SCALE], sort_keys=True)
        return hashlib.sha256((self.files_hash + scale).encode()).hexdigest()

    def matches(self, sha256: str) -> bool:
        """Runs of the first release know an adapter by its files alone."""
        return sha256 in (self.fingerprint, self.files_hash)

    @cached_property
    def files_hash(self) -> str:
        if self.known:
            return self.known
        digest = hashlib.sha256(self.base.fingerprint.encode() if self.base else b"")
        folder = self.with_weights()
        for path in sorted(p for pattern in IDENTITY for p in folder.glob(pattern)):
            # The hub's cache names a large file by its hash.
            if not re.fullmatch("[0-9a-f]{64}", known := path.resolve().name):
                with path.open("rb") as file:
                    known = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(known.encode())
        return digest.hexdigest()

    def check_base(self) -> None:
        """An adapter that we trained knows its base, and is wrong on any other."""
        state = self.folder / "state.json"
        saved = read_json(state) if state.exists() else {}
        if was := saved.get("base_sha256"):
            check_version(saved.get("format", 1), RUN_FORMAT, state)
        if was and self.base and not self.base.on_hub and was != self.base.fingerprint:
            raise InputError(f"{self.base.name} has changed since {self.name} was trained on it")


def locate(
    model: str | os.PathLike[str], *, registry: str | Path | None = None, base_of: str | None = None
) -> Source:
    """Resolve a hub id, a registry name, or a model, adapter or run folder."""
    folder = Path(name := os.fspath(model)).expanduser()
    on_hub = not folder.exists()
    if on_hub and is_reference(name):
        return _registered(Registry(registry), name)
    if not on_hub:
        folder = _model_folder(folder).resolve()
        name = str(folder)
    elif not base_of and "/" not in name and name in Registry(registry).names():
        raise InputError(f"{name} is in the registry: name an alias or a version, as {name}@prod")
    elif re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        folder = _download(name, SMALL_FILES)
    else:
        role = f" (the base of the adapter {base_of})" if base_of else ""
        raise InputError(f"model {name!r}{role} is neither a folder nor a hub id")
    if (folder / ADAPTER_CONFIG).exists():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        if not base or base_of:
            raise InputError(f"{name}: base_model_name_or_path must name a full model")
        return Source(name, folder, on_hub, locate(base, base_of=name))
    if not (folder / "config.json").exists():
        raise InputError(f"{name} is not a model: it has no config.json or {ADAPTER_CONFIG}")
    return Source(name, folder, on_hub)


def _registered(registry: Registry, reference: str) -> Source:
    name, version = registry.find(reference)
    if not (folder := registry.folder(version["sha256"])).is_dir():
        raise InputError(f"the files of {name} are gone from {folder}")
    if not (base := version["base"]):
        return Source(name, folder, False)
    own = registry.folder(base["sha256"])  # found by content, so that the registry may move
    return Source(name, folder, False, locate(str(own) if own.is_dir() else base["name"]))


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)


def _model_folder(folder: Path) -> Path:
    if not (folder / "manifest.json").exists() or (folder / "config.json").exists():
        return folder
    if not (folder / "model").is_dir():
        raise InputError(
            f"the run {folder} has not finished: repeat its command, "
            "or name one of the folders in its checkpoints/"
        )
    state, newest = folder / "model" / "state.json", max(checkpoints(folder), default=0)
    if state.exists() and (step := read_json(state)["step"]) < newest:
        log.warning("%s is unfinished: its model is from step %d, not %d", folder, step, newest)
    return folder / "model"


def _download(name: str, patterns: list[str], bar: bool = False) -> Path:
    from huggingface_hub import constants, errors, snapshot_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        folder = snapshot_download(
            name,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=None if bar else _no_bar(),
        )
        return Path(folder)
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated: accept its licence on the hub, set HF_TOKEN") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"unknown model {name!r}: no such folder, and no such model on the hub "
            "(a private one needs HF_TOKEN)"
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise InputError(
            f"model {name!r} is not a folder, is not in the cache, and could not be fetched from "
            "the hub: check the name and the network"
        ) from error


def _no_bar() -> Any:
    from tqdm.auto import tqdm

    class Hidden(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    return Hidden
