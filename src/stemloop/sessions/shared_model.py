"""One loaded base model, which all sessions on it share, and their saved states."""

import re
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from stemloop.chat.template import ChatFormat
from stemloop.errors import InputError, check_version
from stemloop.model.chat_format import load_chat_format
from stemloop.model.config import BackendConfig, LoraConfig, ModelOptions
from stemloop.model.loading import load_policy, needs_4bit, on_base
from stemloop.model.policy import Policy
from stemloop.model.resolve import ModelSource
from stemloop.records import Json
from stemloop.sampler.sampler import PlainSampler
from stemloop.sessions.protocol import NAME, Limits
from stemloop.utils.files import read_json

STATE: Json = {"format": 1, "kind": "session"}


class SharedModel:
    """`names` are what clients may call `source`. Hold `lock` to use any of its sessions."""

    def __init__(
        self,
        source: ModelSource,
        base: Policy,
        chat: ChatFormat,
        context: int,
        backend: BackendConfig,
        checkpoints: Path,
        names: list[str],
    ) -> None:
        self.source, self.base, self.chat, self.backend = source, base, chat, backend
        self.limits = Limits(int(chat.vocabulary), context)
        self.checkpoints, self.names = checkpoints, names
        self.lock = threading.RLock()
        self._warm: weakref.WeakSet[PlainSampler] = weakref.WeakSet()

    def start_for(self, model: str | None) -> ModelSource:
        """The model that is served or, by its name or its fingerprint, the base below it."""
        if model is None or model in (*self.names, self.source.name):
            return self.source
        if model in (self.source.root.name, self.source.root.fingerprint):
            return self.source.root
        raise InputError(f"this server was started with {self.names[0]}, not {model[:200]}")

    def adapter(self, source: ModelSource, lora: LoraConfig | None, seed: int = 0) -> Policy:
        policy = on_base(self.base, source, self.backend, lora, seed)
        return replace(policy, tokenizer=self.chat.tokenizer)

    def checkpoint(self, name: str) -> Path:
        if not re.fullmatch(NAME, name):
            raise InputError(
                f"{name[:80]!r} can't name a checkpoint: use up to 200 letters, digits, _ . and -"
            )
        return self.checkpoints / name

    def state_in(self, folder: Path) -> Json:
        state = read_json(folder / "state.json") if (folder / "state.json").is_file() else {}
        if state.get("kind") != STATE["kind"]:
            raise InputError(f"there is no checkpoint named {folder.name}")
        check_version(state.get("format"), STATE["format"], folder.name)
        return state

    def saved(self, name: str) -> Path:
        """The folder of a checkpoint that can be loaded here."""
        folder = self.checkpoint(name)
        if not self.source.root.matches(self.state_in(folder)["base_sha256"]):
            raise InputError(f"the checkpoint {name} belongs to another base model")
        return folder

    def make_room_for(self, sampler: PlainSampler) -> None:
        """Only the latest sampler keeps a cache, and a packed copy of the weights."""
        for other in set(self._warm) - {sampler}:
            other.reset()
        self._warm = weakref.WeakSet([sampler])


_loaded: weakref.WeakValueDictionary[object, Policy] = weakref.WeakValueDictionary()


def load_base_policy(source: ModelSource, tokenizer: Any, backend: BackendConfig) -> Policy:
    """It stays loaded for as long as someone holds it."""
    if backend.kind != "local":
        raise InputError("this runs its model here: leave out backend.kind")
    if backend.workers > 1 or backend.cpu_offload or backend.engine != "stemloop":
        raise InputError(
            "this runs its model on one device: leave out backend.workers, cpu_offload and engine"
        )
    if needs_4bit(source):
        backend = backend.model_copy(update={"quantize": "4bit"})
    key = source.root.address, source.root.fingerprint, backend.model_dump_json()
    if (base := _loaded.get(key)) is None:
        _loaded[key] = base = load_policy(source.root, tokenizer, backend, None)
    return base


def load_shared_model(
    source: ModelSource,
    config: ModelOptions,
    checkpoints: str | Path,
    names: list[str],
    max_context: int | None = None,
) -> SharedModel:
    chat, context = load_chat_format(source, config, uses_tools=True)
    base, folder = (
        load_base_policy(source, chat.tokenizer, config.backend),
        Path(checkpoints).expanduser(),
    )
    context = min(max_context or context, context)
    return SharedModel(source, base, chat, context, config.backend, folder.absolute(), names)
