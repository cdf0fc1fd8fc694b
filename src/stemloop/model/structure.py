"""Finding the parts of a transformers model by name: its language model, and its experts."""

import re
from typing import Any, TypeVar

T = TypeVar("T")


def expert_weights(model: Any) -> list[str]:
    """The names of the parameters that stack one matrix for each expert."""
    return [
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if "expert" in type(module).__name__.lower()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    ]


def language_model_prefix(model: Any) -> str:
    """How names in the language model begin, if there are vision or audio towers beside it."""
    if model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next(
        (f"{name}." for name, part in model.named_modules() if name and part is decoder), ""
    )


def text_only_names(model: Any) -> dict[str, str]:
    """A regex for the weights' names when the model is loaded without its towers, and its fix.

    It also fits an adapter's tensors. It is empty if the model has no towers.
    """
    if not (prefix := language_model_prefix(model)):
        return {}
    parts = "|".join(name for name, _ in model.get_decoder().named_children())
    return {rf"^(base_model\.model\.)?model\.(?=({parts})\.)": rf"\1{prefix}"}


def with_whole_names(model: Any, tensors: dict[str, T]) -> dict[str, T]:
    """Rename tensors that were saved from `model` without its towers. Others keep their names."""
    for pattern, replacement in text_only_names(model).items():
        tensors = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
    return tensors
