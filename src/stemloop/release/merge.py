"""Merging a LoRA adapter into its base model, so that the logits stay the same."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from stemloop.errors import InputError
from stemloop.model import hardware, quantised
from stemloop.model.adapters import load_adapter
from stemloop.model.pretrained import (
    build_meta_model,
    load_base,
    load_hf_config,
    translate_load_errors,
)
from stemloop.model.resolve import ModelSource
from stemloop.model.structure import with_whole_names

CPU = torch.device("cpu")
TOLERANCE = 1e-3  # of the largest logit; float32's rounding is far below it


def load_merged(source: ModelSource, dtype: torch.dtype, in_4bit: bool = False) -> Any:
    """Return a plain transformers model on the CPU. The merge itself is done in float32.

    With `in_4bit`, the base's weights are first rounded as `backend.quantize=4bit` rounds them.
    """
    config = load_hf_config(source)
    quantised.check_supported(source, config)
    hardware.check_fit(source.name, 4 * build_meta_model(config).num_parameters(), CPU)
    model = _load_base_as_trained(source, config, in_4bit)
    if source.base:
        # peft warns that a merge may be inexact. `_merge` checks that it is not.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model = _merge(model, source)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        # A full model is rounded as training and `eval` round it, to the nearest value.
        exact = weight.data
        weight.data = _round_unbiased(exact, dtype, generator) if source.base else exact.to(dtype)
        if not weight.isfinite().all():
            raise InputError(f"{name} of {source.name} is not finite in {dtype}")
    for part in model.config.sub_configs:  # `save_pretrained` updates only the outer config
        if config := getattr(model.config, part, None):
            config.dtype = dtype
    return model


def _load_base_as_trained(source: ModelSource, config: Any, in_4bit: bool) -> Any:
    """An adapter that was trained on 4-bit weights must be merged into their rounded values."""
    dtype = quantised.adapter_dtype(source) or quantised.run_dtype(source)
    if not (in_4bit or dtype or quantised.is_stored_in_4bit(config)):
        return load_base(source, torch.float32, CPU)
    model = load_base(source, dtype or torch.float32, CPU, in_4bit=True)
    return quantised.dequantise(model)


@torch.no_grad()
def _merge(model: Any, source: ModelSource) -> Any:
    """Merge with peft, and check that the logits equal those of the unmerged model."""
    if (rows := _saved_vocabulary_size(model, source)) is not None:
        model.resize_token_embeddings(rows, mean_resizing=False)  # the adapter has their values
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    probe = torch.linspace(0, len(layers[0].weight) - 1, 16).long()[None]
    adapted = load_adapter(model, source, trainable=False).eval()
    if not hasattr(adapted.base_model, "merge_and_unload"):
        kind = adapted.active_peft_config.peft_type.value
        raise InputError(f"{source.name} is a {kind} adapter, which can't be merged into weights")
    expected = adapted(input_ids=probe).logits
    if tied:  # or an update of either layer would be merged into both
        layers[1].weight = nn.Parameter(layers[1].weight.clone())
        _set_tied(model, False)
    with translate_load_errors(source.name):
        merged = adapted.merge_and_unload()
    embedding, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if tied and torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
        _set_tied(merged, True)
    gap = float((merged(input_ids=probe).logits - expected).abs().max())
    if not gap <= TOLERANCE * float(expected.abs().max()):
        raise InputError(
            f"{source.name} can't be merged: the merged model's logits would differ from the "
            f"adapter's by {gap:.2g}. Load it with peft instead"
        )
    return merged


def _saved_vocabulary_size(model: Any, source: ModelSource) -> int | None:
    """The vocabulary size of the adapter's saved embeddings, if it differs from the base's."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = [f"base_model.model.{name}." for name, m in model.named_modules() if m in layers]
    with translate_load_errors(source.name):
        for key, (_, shape) in with_whole_names(model, source.stored_tensors()).items():
            if key.removesuffix("weight").removesuffix("base_layer.") in names:
                return shape[0] if shape[0] != len(layers[0].weight) else None
    return None


def _set_tied(model: Any, tied: bool) -> None:
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = tied


def _round_unbiased(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastic rounding: round up or down at random, keeping the expected value.

    An adapter moves most weights by less than half a step of bfloat16. Rounding to the nearest
    value would put those back where they were in the base, and undo the training.
    """
    near = exact.to(dtype)
    if dtype == exact.dtype:
        return near
    rest = exact - near
    far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(rest.to(dtype)))
    chance = rest / (far.float() - near)
    return torch.where(torch.rand(exact.shape, generator=generator) < chance, far, near)
