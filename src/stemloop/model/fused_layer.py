"""One fused decoder layer, for the sampler and the learner.

It replaces the forward pass of a transformers layer, and keeps that layer's modules and parameters.
q, k and v are one product, and so are gate and up. The norms, RoPE and SwiGLU are in layer_ops.py,
and the backward pass computes them again, so that it needs little more than the products' outputs.

A layer that is not listed in `FUSED`, or that is quantised, keeps transformers' own forward pass.
Only its linear layers become projections.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from stemloop.model.layer_ops import ACTIVATIONS, LayerOps, recomputed
from stemloop.model.layers.experts import LowRankExperts, PackedFactors
from stemloop.model.policy import Policy
from stemloop.model.projection import PackedProjection, ProjectedLinear, Projection, unchanged
from stemloop.model.swap import speed_up_products, swap_forward
from stemloop.model.tiles import LayerSpec
from stemloop.model.tree_attention import AttentionBackend

FUSED = {
    f"{family}DecoderLayer"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
}


class FusedLayer(GradientCheckpointingLayer):
    ops: LayerOps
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
        norm, gate, split = self.ops.steps(attention_backend.gpu_kernels)
        attention, modules = self.self_attn, self._modules
        x = hidden[0]
        rotation = (part[0] for part in position_embeddings)

        fused = qkv(norm, x, self.input_layernorm.weight)
        if "q_norm" in attention._modules:
            gains = attention.q_norm.weight, attention.k_norm.weight
            q, kv = recomputed(split, fused, *rotation, *gains)
        else:
            q, kv = split(fused, *rotation)
        update = output(unchanged, attention_backend.attend(self.spec, q, kv).flatten(1))

        if "pre_feedforward_layernorm" not in modules:
            x = x + update
            update = down(gate, gate_up(norm, x, self.post_attention_layernorm.weight))
        else:  # from Gemma 2 on, each block's output has a norm too
            x = x + recomputed(norm, update, self.post_attention_layernorm.weight)
            update = down(gate, gate_up(norm, x, self.pre_feedforward_layernorm.weight))
            update = recomputed(norm, update, self.post_feedforward_layernorm.weight)
        return torch.add(x[None], update)  # FSDP can't hook a view


PROJECTING = FusedLayer, ProjectedLinear


def fuse_layers(policy: Policy) -> bool:
    """Fuse the layers in place, after any adapter was added. False if they can't be."""
    config, dtype, layers = policy.config, policy.dtype, _layers(policy.decoder)
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    if not (activation in ACTIVATIONS and all(map(_can_fuse, layers))):
        speed_up_products(policy.decoder, dtype, policy.device)
        return False
    ops_class = LayerOps
    if policy.device.type == "cpu" and not policy.gpu_kernels:
        from stemloop.model.cpu_kernels.layer_ops import CpuLayerOps

        ops_class = CpuLayerOps
    shape = config.num_attention_heads, config.num_key_value_heads, layers[0].self_attn.head_dim
    offset = float(config.model_type.startswith("gemma"))
    ops = ops_class(dtype, config.rms_norm_eps, offset, activation, *shape)
    for layer in layers:
        attention = layer.self_attn
        swap_forward(layer, FusedLayer)
        layer.ops = ops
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


def _layers(decoder: Any) -> list[Any]:
    return list(getattr(decoder, "layers", [decoder]))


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
    layers = (module for module in decoder.modules() if isinstance(module, PROJECTING))
    return [projection for layer in layers for projection in layer.projections]


def pack_layers(decoder: nn.Module) -> list[PackedProjection | PackedFactors]:
    """Give a sampler's own copy of the layers packed weights, and return those."""
    factors = PackedFactors()
    for layer in decoder.modules():
        if isinstance(layer, PROJECTING):
            layer.projections = [PackedProjection(own) for own in layer.projections]
        elif isinstance(layer, LowRankExperts):
            layer.packed = factors
    return [*projections_of(decoder), factors]
