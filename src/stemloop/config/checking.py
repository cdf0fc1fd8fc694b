"""From given values to a config, or to one line that says what is wrong."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from stemloop.config.base import Section
from stemloop.config.training import GrpoConfig
from stemloop.errors import InputError, unknown

TRL_NAMES = {
    "model_name_or_path": "model",
    "output_dir": "out",
    "seed": "seed",
    "max_completion_length": "max_new_tokens",
    "max_prompt_length": "max_prompt_tokens",
    "learning_rate": "lr",
    "temperature": "temperature",
    "save_total_limit": "keep_checkpoints",
    "chat_template_kwargs": "template_args",
    "adam_beta1": "optim.beta1",
    "adam_beta2": "optim.beta2",
    "adam_epsilon": "optim.eps",
    "weight_decay": "optim.weight_decay",
    "max_grad_norm": "optim.grad_clip",
    "beta": "algo.kl",
    "entropy_coef": "algo.entropy",
    "mask_truncated_completions": "algo.mask_truncated",
    "gradient_checkpointing": "backend.gradient_checkpointing",
    "max_steps": "steps",
    "num_generations": "group_size",
    "num_iterations": "algo.updates",
    "lora_r": "lora.rank",
    "lora_alpha": "lora.alpha",
}

C = TypeVar("C", bound=Section)


def keys_of(kind: type[BaseModel]) -> list[str]:
    """All dotted keys, sections included."""
    keys = list(kind.model_fields)
    for name, field in kind.model_fields.items():
        if isinstance(field.default, Section):
            keys += [f"{name}.{key}" for key in keys_of(type(field.default))]
    return keys


def _rank(error: Any) -> tuple[bool, bool]:
    """A misspelt key explains a missing one, and one of TRL's explains a whole foreign file."""
    return error["type"] != "extra_forbidden", TRL_NAMES.keys().isdisjoint(error["loc"])


def validate(kind: type[C], values: Mapping[str, Any], origins: Mapping[str, str]) -> C:
    """Build a config. `origins` gives the file and line of a dotted key, for the message."""
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        error = min(failure.errors(), key=_rank)
    key = ".".join(map(str, error["loc"]))
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "extra_forbidden" and key in ("top_p", "top_k"):
        message = f"{key} is not offered: a cut distribution would bias the gradient"
    elif error["type"] == "extra_forbidden" and key in keys_of(GrpoConfig):
        message = f"{key} is an option of grpo, not of this command"
    elif error["type"] == "extra_forbidden":
        moved = [known for known in keys_of(kind) if known.split(".")[-1] == error["loc"][-1]]
        if (ours := TRL_NAMES.get(key, key)) != key:
            message = f"{key!r} is TRL's name; did you mean {ours!r}? See stemloop convert --help"
        elif moved:
            message = f"unknown option {key!r}; did you mean {moved[0]!r}?"
        else:
            message = unknown("option", key, keys_of(kind))
    elif error["type"] == "missing":
        message = f"{key} is required: pass --{key.replace('_', '-')}, or put it in the config"
    elif error["type"] == "model_type":
        message = f"{key} is a section, which holds keys; got {error['input']!r:.60}"
    else:
        message = f"{key}: {cause}; got {error['input']!r:.60}" if key else cause
    raise InputError(f"{origins[key]}: {message}" if key in origins else message)
