"""A base model that is loaded once for all sessions on it, and their checkpoints."""

import re
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, check_version
from stemloop.model.chat_format import load_chat_format
from stemloop.model.config import BackendConfig, LoraConfig, ModelConfig
from stemloop.model.loading import load_on_base, load_policy
from stemloop.model.policy import Policy
from stemloop.model.pretrained import needs_4bit
from stemloop.model.resolve import ModelSource
from stemloop.records import Json
from stemloop.sampler.sampler import PlainSampler
from stemloop.sessions.grammar_check import GrammarCheck
from stemloop.sessions.messages import ModelLimits
from stemloop.utils.files import read_json

CHECKPOINT_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}"
STATE_HEADER: Json = {"format": 1, "kind": "session"}


class SharedModel:
    """The base weights and chat format that sessions share. Hold `lock` to use a session.

    `names` are the names that clients may use for `source`.
    """

    def __init__(
        self,
        source: ModelSource,
        config: ModelConfig,
        checkpoints: str | Path,
        names: list[str],
        max_context: int | None = None,
    ) -> None:
        self.source, self.names, self.backend = source, names, config.backend
        self.chat, context = load_chat_format(source, config, uses_tools=True)
        self.base = load_base_policy(source, self.chat.tokenizer, config.backend)
        self.limits = ModelLimits(int(self.chat.vocabulary), min(max_context or context, context))
        self.checkpoints = Path(checkpoints).expanduser().absolute()
        self.grammars = GrammarCheck()
        self.lock = threading.RLock()
        self._last_sampler: weakref.WeakSet[PlainSampler] = weakref.WeakSet()

    def close(self) -> None:
        """Let the weights go. FastAPI caches a server's routes for good, and they refer to this."""
        del self.base

    def find_source(self, model: str | None) -> ModelSource:
        """Return the served model or its base, whichever a client's name or fingerprint means."""
        if model is None or model in (*self.names, self.source.name):
            return self.source
        if model in (self.source.root.name, self.source.root.fingerprint):
            return self.source.root
        raise InputError(f"this server was started with {self.names[0]}, not {model[:200]}")

    def load_adapter(self, source: ModelSource, lora: LoraConfig | None, seed: int = 0) -> Policy:
        policy = load_on_base(self.base, source, self.backend, lora, seed)
        return replace(policy, tokenizer=self.chat.tokenizer)

    def checkpoint_path(self, name: str) -> Path:
        if not re.fullmatch(CHECKPOINT_NAME, name):
            raise InputError(
                f"{name[:80]!r} can't name a checkpoint: use up to 200 letters, digits, _ . and -"
            )
        return self.checkpoints / name

    def read_state(self, folder: Path) -> Json:
        state = read_json(folder / "state.json") if (folder / "state.json").is_file() else {}
        if state.get("kind") != STATE_HEADER["kind"]:
            raise InputError(f"there is no checkpoint named {folder.name}")
        check_version(state.get("format"), STATE_HEADER["format"], folder.name)
        return state

    def find_checkpoint(self, name: str) -> Path:
        """Return the folder of a checkpoint that exists and was trained on this base model."""
        folder = self.checkpoint_path(name)
        if not self.source.root.matches(self.read_state(folder)["base_sha256"]):
            raise InputError(f"the checkpoint {name} belongs to another base model")
        return folder

    def free_other_samplers(self, sampler: PlainSampler) -> None:
        """Only the sampler in use keeps its KV cache and its packed copy of the weights."""
        for other in set(self._last_sampler) - {sampler}:
            other.reset()
        self._last_sampler = weakref.WeakSet([sampler])


_base_policies: weakref.WeakValueDictionary[object, Policy] = weakref.WeakValueDictionary()


def load_base_policy(source: ModelSource, tokenizer: Any, backend: BackendConfig) -> Policy:
    """Load a source's base model, or return the copy that is already in use."""
    if backend.kind != "local":
        raise InputError("this runs its model here: leave out backend.kind")
    if backend.workers > 1 or backend.cpu_offload or backend.engine != "stemloop":
        raise InputError(
            "this runs its model on one device: leave out backend.workers, cpu_offload and engine"
        )
    if needs_4bit(source):
        backend = backend.model_copy(update={"quantize": "4bit"})
    key = source.root.address, source.root.fingerprint, backend.model_dump_json()
    if (base := _base_policies.get(key)) is None:
        _base_policies[key] = base = load_policy(source.root, tokenizer, backend, None)
    return base
