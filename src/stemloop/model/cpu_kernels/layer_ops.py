"""A fused layer's norm, RoPE and gated activation, each as one pass forward and one backward."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from stemloop.model.cpu_kernels.launch import Array, kernel, launch
from stemloop.model.cpu_kernels.simd import (
    LANES,
    load,
    sigmoid,
    splat,
    store,
    sum_of,
)
from stemloop.model.layer_ops import LayerOps

# Each activation is x * sigmoid(a * x + b * x ** 3). These are its a and b.
_GELU = 2 * math.sqrt(2 / math.pi)
POLYNOMIALS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (_GELU, 0.044715 * _GELU)}


class _Op(torch.autograd.Function):
    """`kernels` is a forward kernel (x, out, *args) and a backward one (x, grad, out, *args)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, out: Tensor, kernels: Any, *args: Any) -> Tensor:
        ctx.kernel, ctx.args = kernels[1], args
        ctx.save_for_backward(x)
        launch(kernels[0], x, out, *args)
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        launch(ctx.kernel, x, grad, grad_x := x.new_empty(x.shape), *ctx.args)
        return grad_x, None, None, *[None] * len(ctx.args)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        ctx.args = cos, sin, heads
        return rotate(x.detach(), cos, sin, heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, heads = ctx.args
        return rotate(grad, cos, -sin, heads), None, None, None


def _apply(x: Tensor, out: Tensor, kernels: Any, *args: Any) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        result: Tensor = _Op.apply(x, out, kernels, *args)  # type: ignore[no-untyped-call]
        return result
    launch(kernels[0], x, out, *args)
    return out


class CpuLayerOps(LayerOps):
    """It runs the kernels where a width is a whole number of vectors, and else the references."""

    def rms_norm(self, x: Tensor, gain: Tensor) -> Tensor:
        if gain.shape[0] % LANES or (gain.requires_grad and torch.is_grad_enabled()):
            return super().rms_norm(x, gain)
        out = torch.empty(x.shape, dtype=self.dtype)
        return _apply(x, out, (_norm, _norm_grad), gain, self.gain_offset, self.eps)

    def gated(self, gate_up: Tensor, _: None) -> Tensor:
        rows, width = gate_up.shape
        if width // 2 % LANES:
            return super().gated(gate_up, None)
        out = gate_up.new_empty(rows, width // 2)
        return _apply(gate_up, out, (_gated, _gated_grad), *POLYNOMIALS[self.activation])

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.dim // 2 % LANES:
            return super().rotate(qkv, cos, sin)
        return rotate(qkv, cos, sin, self.heads + self.kv_heads)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """RoPE on the first `heads` heads of each row. The rest are copied."""
    if x.requires_grad and torch.is_grad_enabled():
        result: Tensor = _Rotate.apply(x, cos, sin, heads)  # type: ignore[no-untyped-call]
        return result
    launch(_rotate, x, out := x.new_empty(x.shape), cos, sin, heads)
    return out


@kernel(forceinline=True)
def _inverse_rms(x: Array, eps: float) -> float:
    squares = splat(0)
    for at in range(0, len(x), LANES):
        squares = squares + load(x, at) * load(x, at)
    return float(1 / np.sqrt(sum_of(squares) / len(x) + eps))


@kernel(parallel=True)
def _norm(x: Array, out: Array, gain: Array, offset: float, eps: float) -> None:
    for row in prange(len(x)):
        scale = splat(_inverse_rms(x[row], eps))
        for at in range(0, len(gain), LANES):
            store(out[row], at, load(x[row], at) * scale * (load(gain, at) + splat(offset)))


@kernel(parallel=True)
def _norm_grad(x: Array, grad: Array, out: Array, gain: Array, offset: float, eps: float) -> None:
    for row in prange(len(x)):
        _norm_grad_row(x[row], grad[row], out[row], gain, offset, eps)


@kernel()
def _norm_grad_row(
    x: Array, grad: Array, out: Array, gain: Array, offset: float, eps: float
) -> None:
    scale, dots = _inverse_rms(x, eps), splat(0)
    for at in range(0, len(x), LANES):
        dots = dots + load(grad, at) * (load(gain, at) + splat(offset)) * load(x, at)
    along = splat(sum_of(dots) * scale**3 / len(x))
    for at in range(0, len(x), LANES):
        scaled = load(grad, at) * (load(gain, at) + splat(offset)) * splat(scale)
        store(out, at, scaled - load(x, at) * along)


@kernel(parallel=True)
def _gated(x: Array, out: Array, a: float, b: float) -> None:
    width = out.shape[1]
    for row in prange(len(x)):
        for at in range(0, width, LANES):
            gate, up = load(x[row], at), load(x[row], width + at)
            store(out[row], at, gate * sigmoid(gate * (splat(a) + splat(b) * gate * gate)) * up)


@kernel(parallel=True)
def _gated_grad(x: Array, grad: Array, out: Array, a: float, b: float) -> None:
    width = grad.shape[1]
    for row in prange(len(x)):
        for at in range(0, width, LANES):
            gate, up, given = load(x[row], at), load(x[row], width + at), load(grad[row], at)
            cubic = splat(b) * gate * gate
            opened = sigmoid(gate * (splat(a) + cubic))
            slope = opened + gate * opened * (splat(1) - opened) * (splat(a) + splat(3) * cubic)
            store(out[row], at, given * up * slope)
            store(out[row], width + at, given * gate * opened)


@kernel(parallel=True)
def _rotate(x: Array, out: Array, cos: Array, sin: Array, heads: int) -> None:
    half = cos.shape[1] // 2
    for row in prange(len(x)):
        for head in range(heads):
            for d in range(0, half, LANES):
                at, c, s = 2 * head * half + d, load(cos[row], d), load(sin[row], d)
                first, second = load(x[row], at), load(x[row], at + half)
                store(out[row], at, first * c - second * s)
                store(out[row], at + half, second * c + first * s)
        for at in range(2 * heads * half, x.shape[1], LANES):
            store(out[row], at, load(x[row], at))
