"""Loading a model and its LoRA adapter as a `Policy`, and refusing those that can't work."""

import logging
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from stemloop.errors import InputError
from stemloop.model import hardware, openmp, quantised
from stemloop.model.adapters import (
    add_adapter,
    check_adapter,
    check_shareable,
    load_adapter,
)
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.fused_layer import fuse_layers, projections_of
from stemloop.model.lora_targets import lora_targets
from stemloop.model.policy import Layout, Policy
from stemloop.model.pretrained import (
    build_meta_model,
    load_base,
    load_hf_config,
    load_tokenizer,
    needs_4bit,
)
from stemloop.model.resolve import ModelSource
from stemloop.model.structure import expert_weights, layer_widths
from stemloop.model.swap import put_on_tree
from stemloop.model.trial import try_on_tree

log = logging.getLogger("stemloop")


def load_policy(
    source: ModelSource,
    tokenizer: Any,
    backend: BackendConfig,
    lora: LoraConfig | None,
    seed: int = 0,
    mapped: bool = False,
) -> Policy:
    """Load a model for training or, if `lora` is None, only for sampling.

    With `mapped`, the weights stay memory-mapped in their stored dtype, for FSDP to shard.
    """
    config = load_hf_config(source)
    device = hardware.pick_device(backend.device)
    if device.type == "cpu":
        hardware.keep_freed_memory()
        hardware.limit_onednn_cache()
        openmp.watch_load()
    quantised.check_supported(source, config)
    structure = build_meta_model(config)
    _check_adapter_fits(source, structure, lora)
    layout = _layout_on_tree(source, config) if backend.prefix_tree else None
    uses_prefix_tree = layout is not None
    if layout and device.type == "cuda":
        _advise_scan_kernels(layout)
    in_4bit = backend.quantize != "none" or needs_4bit(source)
    # Only our projections are faster in bf16 on a CPU, and keep all of a small adapter's effect.
    suits_bfloat16 = config.dtype == torch.bfloat16 and uses_prefix_tree and not in_4bit
    dtype = hardware.pick_dtype(backend.dtype, device, suits_bfloat16)
    full = lora is not None and lora.rank == 0
    if in_4bit:
        check_4bit(source, backend, full)
        quantised.check_experts(source.name, structure, dtype, device)
        model = load_base(source, dtype, device, in_4bit=True)
    elif mapped:  # an adapter is merged in fp32, or it would be lost to rounding
        load_dtype = torch.float32 if full and source.base else "auto"
        model = load_base(source, load_dtype, torch.device("cpu"))
        for module in model.modules():
            if scale := getattr(module, "scalar_embed_scale", None):
                module.embed_scale = torch.tensor(scale)  # Gemma rounded it to the stored dtype
    else:
        packs = uses_prefix_tree and device.type == "cpu"
        hardware.check_fit(source.name, _bytes_needed(structure, full, dtype, packs), device)
        model = load_base(source, torch.float32 if full else dtype, device)
    model.requires_grad_(False)
    if uses_prefix_tree:
        put_on_tree(model)
    policy = Policy(
        model,
        tokenizer,
        partial(load_tokenizer, source),
        device,
        dtype,
        uses_prefix_tree,
        layout or Layout.estimate(config.get_text_config()),
        token_budget=backend.tokens_per_pass(device.type == "cuda"),
        cache_tokens=backend.cache_tokens,
        activation_bytes=layer_widths(structure) * dtype.itemsize,
        gpu_kernels=backend.gpu_kernels and uses_prefix_tree and device.type == "cuda",
    )
    policy = _prepare(policy, source, backend, lora, seed)
    if not (full or mapped):
        for projection in projections_of(policy.decoder):
            projection.share_storage()
    return policy


def _layout_on_tree(source: ModelSource, config: Any) -> Layout | None:
    result = try_on_tree(config)
    if isinstance(result, Layout):
        return result
    log.warning("%s takes the plain pass, which is slower: %s", source.name, result)
    return None


def _advise_scan_kernels(layout: Layout) -> None:
    """transformers says this only once in a process, and the trial has used that up."""
    has_scans = any(kind == "scan" for _, kind in layout.states)
    if has_scans and not any(map(find_spec, ("fla", "mamba_ssm"))):
        log.warning(
            "recurrent layers are slow on a GPU without their kernels: install "
            "flash-linear-attention for a Qwen model, or mamba-ssm for one with Mamba layers"
        )


def load_on_base(
    base: Policy,
    source: ModelSource,
    backend: BackendConfig,
    lora: LoraConfig | None,
    seed: int = 0,
) -> Policy:
    """Like `load_policy`, but share the frozen weights of `base`, the loaded `source.root`."""
    if source.base:
        check_shareable(source, lora)
    if quantised.adapter_dtype(source) and not quantised.is_4bit(base.hf_model):
        raise InputError(
            f"{source.name} was trained on 4-bit weights: start the server with "
            "backend.quantize=4bit, or merge the adapter first, with stemloop export"
        )
    return _prepare(base.replica(), source, backend, lora, seed)


def _prepare(
    base: Policy, source: ModelSource, backend: BackendConfig, lora: LoraConfig | None, seed: int
) -> Policy:
    """Load or add the adapter, choose which weights are trained, and fuse the layers."""
    model = base.model
    if source.base:
        model = load_adapter(model, source, trainable=lora is not None)
    elif lora is not None and lora.rank:
        model = add_adapter(model, source, lora, seed)
    if lora is not None and not lora.rank:
        model = model.merge_and_unload() if source.base else model
        model.requires_grad_(True)
    model.eval()  # no dropout: the learner must see the distribution that was sampled from
    checkpointing = lora is not None and backend.gradient_checkpointing
    if checkpointing is None and not model.supports_gradient_checkpointing:
        checkpointing = False
    policy = replace(base, model=model, gradient_checkpointing=checkpointing)
    is_fused = policy.uses_prefix_tree and fuse_layers(policy)
    if checkpointing is not False:
        _allow_gradient_checkpointing(model)
    return replace(policy, is_fused=is_fused)


def check_4bit(source: ModelSource, backend: BackendConfig, full: bool) -> None:
    if full and backend.quantize != "none":
        raise InputError("backend.quantize freezes the model's weights: set lora.rank above 0")
    if full or backend.cpu_offload:
        raise InputError(
            f"{source.name} runs on 4-bit weights, which can't be combined with lora.rank=0 or "
            "backend.cpu_offload: convert it to a full model first, with stemloop export"
        )


def _check_adapter_fits(source: ModelSource, structure: Any, lora: LoraConfig | None) -> None:
    """Refuse what can't work, before the trial runs or any weights are fetched."""
    if source.base:
        check_adapter(source, lora)
    elif lora is not None and lora.rank:
        lora_targets(structure, lora)


def _bytes_needed(model: Any, full: bool, dtype: torch.dtype, packs: bool) -> int:
    # Full fine-tuning: fp32 weights, gradients and two Adam moments, plus the sampler's copy.
    parameters: int = model.num_parameters()
    size = (16 * full + dtype.itemsize) * parameters
    if packs:  # the sampler's copy in oneDNN's layout
        experts = sum(model.get_parameter(name).numel() for name in expert_weights(model))
        size += dtype.itemsize * (parameters - experts)
    return size


def _allow_gradient_checkpointing(model: Any) -> None:
    """Set it up. `Policy.set_checkpointing` then turns it on or off for each pass."""
    if not model.supports_gradient_checkpointing:
        raise InputError("this model has no support for backend.gradient_checkpointing")
    # transformers is renaming this method.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False, "preserve_rng_state": False})
    model.disable_input_require_grads()  # only reentrant checkpointing needs that
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer) and isinstance(
            getattr(layer, "dropout", None), float
        ):
            layer.dropout = 0.0  # type: ignore[assignment]
