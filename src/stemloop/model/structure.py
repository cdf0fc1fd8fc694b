"""Finding the parts of a transformers model by name: its language model, and its experts."""

import re
from typing import Any, TypeVar

from torch import nn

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


def active_experts(model: Any) -> int:
    """The number of routed experts that each token passes through."""
    settings = model.config.get_text_config().to_dict()
    return int(settings.get("num_experts_per_tok") or settings.get("top_k_experts") or 1)


def layer_widths(model: Any) -> int:
    """The inputs and outputs of the matrices that a token meets, which activations grow with."""
    skipped = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    skipped.add(model.get_output_embeddings().weight)
    experts, active = set(map(model.get_parameter, expert_weights(model))), active_experts(model)
    matrices = (p for p in model.get_decoder().parameters() if p.ndim > 1 and p not in skipped)
    return sum(sum(p.shape[-2:]) * (active if p in experts else 1) for p in matrices)


def fits_cuda_graphs(decoder: nn.Module) -> bool:
    """A graph can't follow a pass's segments or its tokens' experts. Both have 3-D weights."""
    return all(weight.ndim < 3 for weight in decoder.parameters())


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
