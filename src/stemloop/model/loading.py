"""Loading a model and its LoRA adapter as a `Policy`, and refusing those that can't work."""

import logging
from dataclasses import replace
from functools import partial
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
    lora_targets,
)
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.families import why_no_prefix_tree
from stemloop.model.fused_layer import fuse_layers, projections_of
from stemloop.model.policy import Policy
from stemloop.model.pretrained import (
    build_meta_model,
    load_base,
    load_hf_config,
    load_tokenizer,
    needs_4bit,
)
from stemloop.model.resolve import ModelSource
from stemloop.model.tree_attention import use_tree_attention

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
    reason = why_no_prefix_tree(config.model_type, config.get_text_config().to_dict())
    if reason and backend.prefix_tree:
        log.warning("%s takes the plain pass, which is slower: %s", source.name, reason)
    uses_prefix_tree = backend.prefix_tree and not reason
    in_4bit = backend.quantize != "none" or needs_4bit(source)
    # Only fused layers are faster in bf16 on a CPU, and keep all of a small adapter's effect.
    suits_bfloat16 = config.dtype == torch.bfloat16 and uses_prefix_tree and not in_4bit
    dtype = hardware.pick_dtype(backend.dtype, device, suits_bfloat16)
    full = lora is not None and lora.rank == 0
    _check_loadable(source, config, lora)
    structure = build_meta_model(config)
    if in_4bit:
        _check_4bit(source, backend, full)
        model = load_base(source, dtype, device, in_4bit=True)
    elif mapped:  # an adapter is merged in fp32, or it would be lost to rounding
        load_dtype = torch.float32 if full and source.base else "auto"
        model = load_base(source, load_dtype, torch.device("cpu"))
        if scale := getattr(model.get_input_embeddings(), "scalar_embed_scale", None):
            # Gemma rounded its embedding scale to the stored dtype. Restore the exact value.
            model.get_input_embeddings().embed_scale = torch.tensor(scale)
    else:
        size = _bytes_per_parameter(full, device, dtype, uses_prefix_tree)
        hardware.check_fit(source.name, size * structure.num_parameters(), device)
        model = load_base(source, torch.float32 if full else dtype, device)
    model.requires_grad_(False)
    if uses_prefix_tree:
        use_tree_attention(model)
    policy = Policy(
        model,
        tokenizer,
        partial(load_tokenizer, source),
        device,
        dtype,
        uses_prefix_tree,
        token_budget=backend.tokens_per_pass(device.type == "cuda"),
        cache_tokens=backend.cache_tokens,
        activation_bytes=_layer_widths(structure) * dtype.itemsize,
        gpu_kernels=backend.gpu_kernels and uses_prefix_tree and device.type == "cuda",
    )
    policy = _prepare(policy, source, backend, lora, seed)
    if not (full or mapped):
        for projection in projections_of(policy.decoder):
            projection.share_storage()
    return policy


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


def _check_4bit(source: ModelSource, backend: BackendConfig, full: bool) -> None:
    if full and backend.quantize != "none":
        raise InputError("backend.quantize freezes the model's weights: set lora.rank above 0")
    if full or backend.cpu_offload:
        raise InputError(
            f"{source.name} runs on 4-bit weights, which can't be combined with lora.rank=0 or "
            "backend.cpu_offload: convert it to a full model first, with stemloop export"
        )


def _check_loadable(source: ModelSource, config: Any, lora: LoraConfig | None) -> None:
    """Refuse what can't work, before any weights are fetched."""
    quantised.check_supported(source, config)
    if source.base:
        check_adapter(source, lora)
    elif lora is not None and lora.rank:
        lora_targets(build_meta_model(config), lora)


def _bytes_per_parameter(full: bool, device: torch.device, dtype: torch.dtype, tree: bool) -> int:
    # Full fine-tuning: fp32 weights, gradients and two Adam moments, plus the sampler's copy.
    size = 16 + dtype.itemsize if full else dtype.itemsize
    if tree and device.type == "cpu":
        size += dtype.itemsize  # the sampler's copy in oneDNN's layout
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


def _layer_widths(model: Any) -> int:
    """The inputs and outputs of all matrices in the layers, which activations grow with."""
    outer = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return sum(sum(p.shape[-2:]) for p in model.parameters() if p.ndim > 1 and p not in outer)
