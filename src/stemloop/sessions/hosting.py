"""Base models that are loaded once, for all the adapters on them."""

import weakref
from pathlib import Path
from typing import Any

from stemloop.errors import InputError
from stemloop.model.chat_format import load_chat_format
from stemloop.model.config import BackendConfig, ModelOptions
from stemloop.model.loading import load_policy, needs_4bit
from stemloop.model.policy import Policy
from stemloop.model.resolve import ModelSource
from stemloop.sessions.base_model import Host

_loaded: weakref.WeakValueDictionary[object, Policy] = weakref.WeakValueDictionary()


def base_of(source: ModelSource, tokenizer: Any, backend: BackendConfig) -> Policy:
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


def host_for(
    source: ModelSource,
    config: ModelOptions,
    checkpoints: str | Path,
    names: list[str],
    max_context: int | None = None,
) -> Host:
    chat, context = load_chat_format(source, config, uses_tools=True)
    base, folder = base_of(source, chat.tokenizer, config.backend), Path(checkpoints).expanduser()
    context = min(max_context or context, context)
    return Host(source, base, chat, context, config.backend, folder.absolute(), names)
