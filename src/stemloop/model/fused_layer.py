"""One fused decoder layer, for the sampler and the learner.

It replaces the forward pass of a transformers layer, and keeps that layer's modules and parameters.
q, k and v are one product, and so are gate and up. The norms, RoPE and SwiGLU are small functions
that the backward pass computes again, and that are compiled on a GPU.

A layer that is not listed in `FUSED`, or that is quantised, keeps transformers' own forward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from stemloop.model.compiled import compiled
from stemloop.model.projection import PackedProjection, Projection
from stemloop.model.tree_attention import AttentionBackend, LayerSpec

FUSED = {
    f"{family}DecoderLayer"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Settings:
    """What the small functions need to know. It is the same for all layers of a model."""

    dtype: torch.dtype
    eps: float
    gain_offset: float  # Gemma stores a norm's weight less 1
    activation: str
    heads: int
    kv_heads: int


def rms_norm(settings: Settings, x: Tensor, gain: Tensor) -> Tensor:
    gain = gain.float() + settings.gain_offset if settings.gain_offset else gain.float()
    return F.rms_norm(x.float(), gain.shape, gain, settings.eps).to(settings.dtype)


def gated(settings: Settings, gate_up: Tensor, _: None) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return ACTIVATIONS[settings.activation](gate) * up


def split_heads(
    settings: Settings, qkv: Tensor, cos: Tensor, sin: Tensor, *gains: Tensor
) -> tuple[Tensor, ...]:
    """q, k and v as [tokens, heads, dim], after the norms of q and k, if any, and RoPE."""
    sizes = [settings.heads, settings.kv_heads]
    qk, v = qkv.unflatten(1, (-1, cos.shape[-1])).split([sum(sizes), sizes[1]], 1)
    if gains:
        halves = zip(qk.split(sizes, 1), gains, strict=True)
        qk = torch.cat([rms_norm(settings, *half) for half in halves], 1)
    first, second = qk.chunk(2, -1)
    rotated = torch.addcmul(qk * cos[:, None], torch.cat([-second, first], -1), sin[:, None])
    return *rotated.to(settings.dtype).split(sizes, 1), v


def _unchanged(x: Tensor, _: None) -> Tensor:
    return x


class FusedLayer(GradientCheckpointingLayer):
    settings: Settings
    spec: LayerSpec
    projections: list[Any]  # qkv, output, gate_up and down
    self_attn: Any
    input_layernorm: Any
    post_attention_layernorm: Any
    pre_feedforward_layernorm: Any
    post_feedforward_layernorm: Any

    def forward(
        self,
        hidden: Tensor,  # [1, tokens, hidden]
        *,
        position_embeddings: tuple[Tensor, Tensor],
        attention_backend: AttentionBackend,
        **_: Any,
    ) -> Tensor:
        qkv, output, gate_up, down = self.projections
        norm, gate, split = (
            partial(compiled(function, attention_backend.gpu_kernels), self.settings)
            for function in (rms_norm, gated, split_heads)
        )
        attention, modules, x = self.self_attn, self._modules, hidden[0]
        rotation = (part[0] for part in position_embeddings)

        fused = qkv(norm, x, self.input_layernorm.weight)
        if "q_norm" in attention._modules:
            gains = attention.q_norm.weight, attention.k_norm.weight
            q, k, v = _recomputed(split, fused, *rotation, *gains)
        else:
            q, k, v = split(fused, *rotation)
        update = output(_unchanged, attention_backend.attend(self.spec, q, k, v).flatten(1))

        if "pre_feedforward_layernorm" not in modules:
            x = x + update
            return (x + down(gate, gate_up(norm, x, self.post_attention_layernorm.weight)))[None]
        # From Gemma 2 on, each block's output has a norm too.
        x = x + _recomputed(norm, update, self.post_attention_layernorm.weight)
        update = down(gate, gate_up(norm, x, self.pre_feedforward_layernorm.weight))
        return (x + _recomputed(norm, update, self.post_feedforward_layernorm.weight))[None]


def _recomputed(function: Callable[..., Any], *args: Tensor) -> Any:
    """Keep only the inputs for the backward pass, and not a norm's fp32 copies of them."""
    if not torch.is_grad_enabled():
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


def fuse_layers(decoder: Any, dtype: torch.dtype) -> bool:
    """Fuse the layers in place, after any adapter was added. False if they can't be."""
    config, layers = decoder.config, decoder.layers
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    if not (activation in ACTIVATIONS and all(map(_can_fuse, layers))):
        return False
    heads = config.num_attention_heads, config.num_key_value_heads
    offset = float(config.model_type.startswith("gemma"))
    for layer in layers:
        attention = layer.self_attn
        layer.__class__ = type(layer) if isinstance(layer, FusedLayer) else _fused(type(layer))
        layer.settings = Settings(dtype, config.rms_norm_eps, offset, activation, *heads)
        layer.projections = [Projection(linears, dtype) for linears in _linears(layer)]
        # Mistral's window is only in its config. Llama and Gemma 1 ignore one that is there.
        window = config.sliding_window if config.model_type == "mistral" else None
        layer.spec = LayerSpec(
            attention.layer_idx,
            attention.scaling,
            getattr(attention, "sliding_window", window),
            attention.attn_logit_softcapping if config.model_type == "gemma2" else None,
        )
    return True


@cache
def _fused(original: type) -> type:
    """It keeps the name, by which transformers and FSDP find a model's layers."""
    return type(original.__name__, (FusedLayer, original), {})


def _linears(layer: Any) -> list[list[Any]]:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    return [qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]


def _can_fuse(layer: Any) -> bool:
    return type(layer).__name__ in FUSED and all(
        type(linear.base_layer if type(linear) is lora.Linear else linear) is nn.Linear
        for linears in _linears(layer)
        for linear in linears
    )


def projections_of(decoder: nn.Module) -> list[Any]:
    layers = (module for module in decoder.modules() if isinstance(module, FusedLayer))
    return [projection for layer in layers for projection in layer.projections]


def pack_layers(decoder: nn.Module) -> list[PackedProjection]:
    """Give a sampler's own copy of the layers packed projections, and return those."""
    for layer in decoder.modules():
        if isinstance(layer, FusedLayer):
            layer.projections = [PackedProjection(own) for own in layer.projections]
    return projections_of(decoder)
