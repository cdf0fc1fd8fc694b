"""The small steps of a fused layer: its norms, RoPE and gated activation.

They are written in torch. A GPU runs them compiled, and a CPU runs cpu_kernels/layer_ops.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stemloop.model.compiled import compiled

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


def softcap(scores: Tensor, cap: float | None) -> Tensor:
    return scores if cap is None else torch.tanh(scores / cap) * cap


def recomputed(function: Callable[..., Any], *args: Any) -> Any:
    """Keep only the inputs for the backward pass, and not, say, a norm's fp32 copies of them."""
    if not torch.is_grad_enabled():
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


@dataclass(frozen=True)
class LayerOps:
    """It is the same for all layers of a model."""

    dtype: torch.dtype
    eps: float
    gain_offset: float  # Gemma stores a norm's weight less 1
    activation: str
    heads: int
    kv_heads: int
    dim: int

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        gain = gain.float() + self.gain_offset
        return F.rms_norm(x.float(), gain.shape, gain, self.eps).to(self.dtype)

    def gated(self, gate_up: Tensor, _: None) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return ACTIVATIONS[self.activation](gate) * up

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qk, v = qkv.unflatten(1, (-1, self.dim)).tensor_split([self.heads + self.kv_heads], 1)
        first, second = qk.chunk(2, -1)
        rotated = qk * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([rotated.to(self.dtype), v], 1).flatten(1)

    def split_heads(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, *gains: Tensor
    ) -> tuple[Tensor, Tensor]:
        """q as [tokens, heads, dim], and k and v as [tokens, 2, kv_heads, dim].

        q and k are normalised if there are `gains`, and then rotated.
        """
        width, kv_width = self.heads * self.dim, self.kv_heads * self.dim
        if gains:
            *qk, v = qkv.split_with_sizes([width, kv_width, kv_width], 1)
            normed = [
                self.rms_norm(x.reshape(-1, self.dim), gain).view(x.shape)
                for x, gain in zip(qk, gains, strict=True)
            ]
            qkv = torch.cat([*normed, v], 1)
        q, kv = self.rotate(qkv, cos, sin).split_with_sizes([width, 2 * kv_width], 1)
        q = q.view(-1, self.heads, self.dim).contiguous()
        return q, kv.view(-1, 2, self.kv_heads, self.dim)

    def steps(self, gpu_kernels: bool) -> list[Callable[..., Any]]:
        """`rms_norm`, `gated` and `split_heads`."""
        if not gpu_kernels:
            return [self.rms_norm, self.gated, self.split_heads]
        functions = LayerOps.rms_norm, LayerOps.gated, LayerOps.split_heads
        return [partial(compiled(function), self) for function in functions]
