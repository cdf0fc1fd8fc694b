"""Which layers a LoRA adapter reaches, and how to say so to peft."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from stemloop.errors import InputError, unknown
from stemloop.model.config import LoraConfig
from stemloop.model.structure import expert_weights, language_model_prefix, text_only_names

EXPERTS = "experts"  # the name in `lora.targets` for the fused weights of all routed experts


def lora_targets(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """The arguments of `peft.LoraConfig` that select `lora.targets` in the language model."""
    linear, experts = linear_layers(model), expert_weights(model)
    usable = [name for name in linear if not _is_read_by_kernel(model, name)]
    known = {_tail(name, 1) for name in usable} | ({EXPERTS} if experts else set())
    for target in lora.targets or []:
        if target not in known:
            raise InputError(f"lora.targets: {unknown('layer', target, known)}")
    targets = lora.targets or default_targets(model)
    chosen = [name for name in usable if _tail(name, 1) in targets]
    # peft matches the end of a name. In a mixture of experts it also takes a bare `up_proj` to
    # mean the experts, at twice the rank. The name of the parent block settles both.
    clashes = {_tail(name, 1) for name in linear.keys() - chosen}
    modules = {_tail(name, 2 if experts or _tail(name, 1) in clashes else 1) for name in chosen}
    parameters = {_tail(name, 2) for name in experts if EXPERTS in targets}
    return {
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
        "exclude_modules": _towers(model) if modules else None,
    }


def default_targets(model: Any) -> list[str]:
    """The value of `lora.targets` that its default stands for."""
    has_experts = bool(expert_weights(model))
    names = {
        _tail(name, 1)
        for name, layer in linear_layers(model).items()
        if not (_is_read_by_kernel(model, name) or (has_experts and _is_router(name, layer)))
    }
    return sorted(names) + [EXPERTS] * has_experts


def non_expert_targets(model: Any, target_parameters: list[str]) -> list[str]:
    """Those of peft's `target_parameters` that match anything but fused experts."""
    others = dict(model.named_parameters()).keys() - expert_weights(model)
    return [t for t in target_parameters if any(f".{name}".endswith(f".{t}") for name in others)]


def linear_layers(model: Any) -> dict[str, Any]:
    """Those of the language model, without its LM head."""
    prefix, head = language_model_prefix(model), model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and name.startswith(prefix)
        and module is not head
    }


def _towers(model: Any) -> str | None:
    """A regex for all that is outside the language model, with or without the towers loaded."""
    if not (prefix := language_model_prefix(model)):
        return None
    (text_only,) = text_only_names(model)
    return rf"(?!{re.escape(prefix)}|{text_only}).*"


def _is_router(name: str, layer: Any) -> bool:
    """Whether a linear layer scores experts. Training one would move tokens between them."""
    return bool({"router", "gate"} & set(name.split("."))) or layer.out_features == 1


def _is_read_by_kernel(model: Any, name: str) -> bool:
    """Mamba's kernels read two layers' weights directly, which would skip an adapter on them."""
    parent, _, last = name.rpartition(".")
    mixer = model.get_submodule(parent)
    return last in ("out_proj", "dt_proj") and hasattr(mixer, "A_log") and hasattr(mixer, "D")


def _tail(name: str, parts: int) -> str:
    """The last `parts` parts of a dotted name, but nothing from a layer's number on back."""
    return ".".join(re.split(r"\.\d+\.", name)[-1].split(".")[-parts:])
