"""What the stages share: options, the environment, tasks, and the model's text side."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stemloop.config import EnvConfig, RolloutConfig
from stemloop.envs.base import Env, name_of
from stemloop.envs.loading import load_env, read_tasks
from stemloop.errors import InputError
from stemloop.model.sources import Source, read_json
from stemloop.records import Json, Task
from stemloop.store.settings import resolve
from stemloop.store.traces import tasks_hash

if TYPE_CHECKING:
    from stemloop.chat.template import ChatFormat

E = TypeVar("E", bound=EnvConfig)
GENERATED = {"train": 2000, "dev": 72, "test": 90}


def configure(kind: type[E], file: str | Path | None, options: Mapping[str, Any]) -> tuple[E, Env]:
    given = options.get("env")
    if isinstance(given, str | None):
        config = resolve(kind, file, options)
        return config, load_env(config)
    # An object can't be stored, so the run is marked with what it can be recognised by.
    name = f"Env({given.weights})" if isinstance(given, Env) else name_of(given)
    config = resolve(kind, file, {**options, "env": f"python: {name}"})
    return config, load_env(config, given)


def tasks_from(env: Env, source: str | None, split: str, seed: int) -> list[Task]:
    return read_tasks(env, source) if source else env._generate(split, GENERATED[split], seed)


def described(name: str | None, tasks: list[Task]) -> Json:
    return {"name": name or ("generated" if tasks else "none"), "sha256": tasks_hash(tasks)}


@dataclass(frozen=True)
class TextSide:
    chat: "ChatFormat"
    max_new_tokens: int
    max_prompt_tokens: int


def text_side(source: Source, config: RolloutConfig, env: Env, tasks: list[Task]) -> TextSide:
    """Everything about the model that needs no weights."""
    from transformers import AutoTokenizer

    from stemloop.chat.template import ChatFormat
    from stemloop.model.loading import model_config, reading

    settings = model_config(source).get_text_config()
    with reading(source.name):
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source.name} has no tokenizer; save one into the model's folder")
    generation = source.root.folder / "generation_config.json"
    ends = read_json(generation).get("eos_token_id") if generation.exists() else None
    ends = getattr(settings, "eos_token_id", None) if ends is None else ends
    stop = [ends] if isinstance(ends, int) else ends or []
    uses_tools = any(task.tools for task in tasks)
    chat = ChatFormat(tokenizer, stop, config.template_args, uses_tools, settings.vocab_size)
    new = config.max_new_tokens or env._max_new_tokens
    context = getattr(settings, "max_position_embeddings", None) or 2**31
    if new >= context:
        raise InputError(f"max_new_tokens is {new}, but the model's context holds only {context}")
    return TextSide(chat, new, min(config.max_prompt_tokens or context, context - new))
