"""Resolving a model name to its files, on disk, in the registry or on the hub."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stemloop.chat.fallback_templates import TOOLS_MARK
from stemloop.errors import InputError, check_version, first_line
from stemloop.records import Json
from stemloop.runs.registry import ModelVersion, Registry, is_reference
from stemloop.runs.run_dir import RUN_FORMAT, Run, list_checkpoints
from stemloop.utils.files import read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
MODEL_WEIGHTS, WEIGHT_INDEX = "model*.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = [MODEL_WEIGHTS, ADAPTER_WEIGHTS]
LORA_SCALE_KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
LORA_TARGET_KEYS = {"target_modules", "target_parameters", "exclude_modules"}
LORA_TARGET_KEYS |= {"rank_pattern", "alpha_pattern"}
SHA256 = re.compile("[0-9a-f]{64}")
FINGERPRINT_FILES = [*WEIGHT_FILES, "config.json", "tokenizer*.json", "chat_template.jinja"]


@dataclass(frozen=True)
class ModelSource:
    """The files of a model or an adapter. Weights are downloaded only when they are needed."""

    name: str  # a hub id, an absolute path, or NAME@NUMBER
    folder: Path
    on_hub: bool
    base: "ModelSource | None" = None  # of an adapter
    known: str | None = None  # the hash of its files, if a server that has them reported it
    resumed_targets: Json | None = field(default=None, compare=False)  # see `resuming`
    keeps_built_in_tools: bool = field(default=False, compare=False)

    @property
    def root(self) -> "ModelSource":
        """The full model: an adapter's base, or else this model."""
        return self.base or self

    @property
    def address(self) -> str:
        """The hub id or path that transformers and peft can load."""
        return self.name if self.on_hub else str(self.folder)

    @property
    def tokenizer_folder(self) -> Path:
        has_tokenizer = (self.folder / "tokenizer_config.json").exists()
        return self.folder if has_tokenizer else self.root.folder

    @property
    def permission_paths(self) -> list[Path]:
        """The paths that show who may read it. safetensors makes all weight files private."""
        config = self.folder / (ADAPTER_CONFIG if self.base else "config.json")
        return [] if self.on_hub else [self.folder, config]

    def resuming(self, checkpoint: Path) -> "ModelSource":
        """This model, with the adapted layers and the call syntax that `checkpoint` has.

        Their defaults change between releases, and a run keeps those that it began with.
        """
        template = checkpoint / "chat_template.jinja"
        is_built_in = template.exists() and TOOLS_MARK.encode() in template.read_bytes()
        source = replace(self, keeps_built_in_tools=is_built_in)
        try:
            saved = read_json(checkpoint / ADAPTER_CONFIG)
        except (InputError, OSError):  # full weights, or damage that restoring will report
            return source
        targets = {key: saved[key] for key in LORA_TARGET_KEYS & saved.keys()}
        return replace(source, resumed_targets=targets)

    def fetch_weights(self) -> Path:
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
        """A SHA-256 of the weights, config and tokenizer. It doesn't depend on their location."""
        return self._hash(_content_hash, self.base.fingerprint if self.base else "")

    def matches(self, sha256: str | None) -> bool:
        """Whether a stored fingerprint is this model's.

        Runs, evaluations and registries of format 1 may hold another hash for a hub model whose
        weights were delivered by Xet: one over Xet's name for each file, not its SHA-256.
        """
        return sha256 == self.fingerprint or sha256 == self._version_1_fingerprint

    @cached_property
    def _version_1_fingerprint(self) -> str:
        return self._hash(_version_1_hash, self.base._version_1_fingerprint if self.base else "")

    def describe(self, stored: Json | None = None) -> Json:
        """Its name and hash, for provenance. It keeps the `stored` hash if that `matches`."""
        sha256 = (stored or {}).get("sha256")
        same = sha256 and self.matches(sha256)
        return {"name": self.name, "sha256": sha256 if same else self.fingerprint}

    def _hash(self, hash_of: Callable[[Path], str], base: str) -> str:
        sha256 = self.known
        if not sha256:
            folder = self.fetch_weights()
            paths = sorted(path for pattern in FINGERPRINT_FILES for path in folder.glob(pattern))
            sha256 = hashlib.sha256("".join([base, *map(hash_of, paths)]).encode()).hexdigest()
        if not self.base:
            return sha256
        settings = read_json(self.folder / ADAPTER_CONFIG)
        scale = json.dumps([settings.get(key) or None for key in LORA_SCALE_KEYS], sort_keys=True)
        return hashlib.sha256((sha256 + scale).encode()).hexdigest()

    def check_weights(self) -> None:
        """Refuse weights that were cut short, or that lack a shard. Only headers are read."""
        from safetensors import SafetensorError, safe_open

        folder = self.fetch_weights()
        paths = {path for pattern in WEIGHT_FILES for path in folder.glob(pattern)}
        if (index := folder / WEIGHT_INDEX).exists():
            paths |= {folder / name for name in read_json(index).get("weight_map", {}).values()}
        for path in sorted(paths):
            try:
                safe_open(path, "numpy")
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is damaged: {first_line(error)}") from error

    def stored_tensors(self) -> dict[str, tuple[Path, list[int]]]:
        """Each tensor's file and shape, by its name in the checkpoint. Only headers are read."""
        from safetensors import safe_open

        found: dict[str, tuple[Path, list[int]]] = {}
        pattern = ADAPTER_WEIGHTS if self.base else MODEL_WEIGHTS
        for file in sorted(self.fetch_weights().glob(pattern)):
            with safe_open(file, "numpy") as saved:
                names = saved.keys()
                found |= {name: (file, saved.get_slice(name).get_shape()) for name in names}
        return found

    def check_base(self) -> None:
        """Refuse an adapter of ours whose base model has changed since it was trained."""
        state = self.folder / "state.json"
        saved = read_json(state) if state.exists() else {}
        if sha256 := saved.get("base_sha256"):
            check_version(saved.get("format", 1), RUN_FORMAT, state)
        if sha256 and self.base and not self.base.on_hub and not self.base.matches(sha256):
            raise InputError(f"{self.base.name} has changed since {self.name} was trained on it")


def _content_hash(path: Path) -> str:
    """A file's SHA-256. The hub's cache names large blobs by it, which saves reading them.

    Only one link is followed, because a blob may link on to a file that is named by Xet's hash.
    """
    blob = path.readlink() if path.is_symlink() else path
    if blob.parent.name == "blobs" and SHA256.fullmatch(blob.name):
        return blob.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _version_1_hash(path: Path) -> str:
    return name if SHA256.fullmatch(name := path.resolve().name) else _content_hash(path)


def resolve_model(
    model: str | os.PathLike[str], *, registry: str | Path | None = None, base_of: str | None = None
) -> ModelSource:
    """Resolve a hub id, a registry name, or a model, adapter or run folder."""
    folder = Path(name := os.fspath(model)).expanduser()
    on_hub = not folder.exists()
    if on_hub and is_reference(name):
        return _resolve_registered(Registry(registry), name)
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
        return ModelSource(name, folder, on_hub, resolve_model(base, base_of=name))
    if not (folder / "config.json").exists():
        raise InputError(f"{name} is not a model: it has no config.json or {ADAPTER_CONFIG}")
    return ModelSource(name, folder, on_hub)


def find_with_weights(registry: Registry, reference: str) -> tuple[str, ModelVersion]:
    """Like `Registry.find`, but it refuses a hosted version."""
    name, version = registry.find(reference)
    if version.hosted:
        raise InputError(f"{reference} is the hosted {version.source}, which has no weights here")
    return name, version


def _resolve_registered(registry: Registry, reference: str) -> ModelSource:
    name, version = find_with_weights(registry, reference)
    if not (folder := registry.folder(version.sha256)).is_dir():
        raise InputError(f"the files of {name} are gone from {folder}")
    if not version.base:
        return ModelSource(name, folder, False)
    copy = registry.folder(version.base["sha256"])  # found by hash, so the registry can be moved
    base = resolve_model(copy if copy.is_dir() else version.base["name"])
    return ModelSource(name, folder, False, base)


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)


def _model_folder(folder: Path) -> Path:
    if not (folder / "manifest.json").exists() or (folder / "config.json").exists():
        return folder
    state = folder / "model" / "state.json"
    # While a run is being extended, model/ still holds the weights from before.
    if not state.parent.is_dir() or (
        state.exists() and _last_step(folder) > read_json(state)["step"]
    ):
        raise InputError(
            f"the run {folder} has not finished: repeat its command, "
            "or name one of the folders in its checkpoints/"
        )
    return state.parent


def _last_step(run: Path) -> int:
    return max([0, *list_checkpoints(run), *(row["step"] for row in Run(run).metrics)])


def _download(name: str, patterns: list[str], bar: bool = False) -> Path:
    from huggingface_hub import constants, errors, snapshot_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        folder = snapshot_download(
            name,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=None if bar else _hidden_progress_bar(),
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


def _hidden_progress_bar() -> Any:
    from tqdm.auto import tqdm

    class Hidden(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    return Hidden
