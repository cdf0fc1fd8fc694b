"""Fused projections: linear layers that read the same input, and their adapters, as one product.

A projection also runs the cheap step before it, such as a norm or SwiGLU. The backward pass
computes that step again, so only its input is kept.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor

from stemloop.model.onednn import add_matmul, has_onednn, matmul_nt, matmul_tn, pack

Step = Callable[[Tensor, Tensor | None], Tensor]  # of the input, and of a norm's weight if any


class Adapter(NamedTuple):
    """The layers' adapters as one, which adds `x @ a.T @ b.T`."""

    a: Tensor  # [ranks, in]: stacked
    b: Tensor  # [out, ranks]: block-diagonal, and scaled


class Projection:
    """It reads the layers' parameters at each call, so peft and FSDP go on owning them."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.layers, self.dtype = layers, dtype

    def __call__(self, step: Step, x: Tensor, gain: Tensor | None = None) -> Tensor:
        """[tokens, the layers' outputs side by side]."""
        a, b = self.adapter() or (None, None)
        weights = [layer.weight for layer in self.layers]
        out: Tensor = _Project.apply(step, self.dtype, x, gain, self.bias(), a, b, *weights)  # type: ignore[no-untyped-call]
        return out

    def weight(self) -> Tensor:
        return _join([layer.weight for layer in self.layers], self.dtype)

    def bias(self) -> Tensor | None:
        if self.layers[0].bias is None:
            return None
        return torch.cat([layer.bias for layer in self.layers]).to(self.dtype)

    def adapter(self) -> Adapter | None:
        stacked, blocks = list[Any](), list[Any]()
        for layer in self.layers:
            if isinstance(layer, lora.Linear) and not layer.disable_adapters:
                stacked.append(layer.lora_A["default"].weight)
                blocks.append(layer.lora_B["default"].weight * layer.scaling["default"])
            else:
                blocks.append(layer.weight.new_empty(len(layer.weight), 0, dtype=torch.float32))
        if not stacked:
            return None
        return Adapter(torch.cat(stacked).to(self.dtype), torch.block_diag(*blocks).to(self.dtype))

    def share_storage(self) -> None:
        """Make the weights views of one tensor, so that joining them needs no copy."""
        parts = self.weight().split([len(layer.weight) for layer in self.layers])
        for layer, part in zip(self.layers, parts, strict=True):
            layer.weight.data = part


def _join(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    first = weights[0].detach()
    if all(
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.data_ptr() + a.nbytes == b.data_ptr()
        for a, b in pairwise(weights)
    ):
        return first.as_strided((sum(map(len, weights)), first.shape[1]), first.stride()).to(dtype)
    return torch.cat([weight.detach().to(dtype) for weight in weights])


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        step: Step,
        dtype: torch.dtype,
        x: Tensor,
        gain: Tensor | None,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        inputs, low_rank = step(x.detach(), None if gain is None else gain.detach()), None
        out = matmul_nt(inputs, _join(weights, dtype), bias)
        if a is not None and b is not None:
            add_matmul(out, low_rank := matmul_nt(inputs, a), b)
        ctx.step, ctx.dtype = step, dtype
        ctx.save_for_backward(x, gain, low_rank, a, b, *weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, low_rank, a, b, *weights = ctx.saved_tensors
        _, _, needs_x, needs_gain, needs_bias, needs_a, _, *needs_weights = ctx.needs_input_grad
        x = x.detach().requires_grad_(needs_x)
        gain = None if gain is None else gain.detach().requires_grad_(needs_gain)
        with torch.enable_grad():
            inputs = ctx.step(x, gain)
        grad, grad_a, grad_b = grad.contiguous(), None, None
        grad_low_rank = None if a is None else matmul_nt(grad, b.T)
        if needs_a and grad_low_rank is not None:
            grad_a, grad_b = matmul_tn(grad_low_rank, inputs), matmul_tn(grad, low_rank)
        grad_weights: Sequence[Tensor | None] = [None] * len(weights)
        if any(needs_weights):
            grad_weights = matmul_tn(grad, inputs).split([len(weight) for weight in weights])
        grads: list[Tensor] = []
        if leaves := [x] * needs_x + [gain] * needs_gain:
            grad_inputs = matmul_nt(grad, _join(weights, ctx.dtype).T)
            if grad_low_rank is not None:
                add_matmul(grad_inputs, grad_low_rank, a.T)
            grads = list(torch.autograd.grad(inputs, leaves, grad_inputs))
        grad_x, grad_gain = grads[0] if needs_x else None, grads[-1] if needs_gain else None
        grad_bias = grad.sum(0) if needs_bias else None
        return None, None, grad_x, grad_gain, grad_bias, grad_a, grad_b, *grad_weights


class _Weights(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    a: Tensor | None = None  # None if it is part of `weight`; `b` is then transposed
    b: Tensor | None = None


class PackedProjection:
    """A projection for sampling, whose weights are put together once and not at each call.

    With oneDNN they are a copy in its layout. In fp32 the adapter is merged into that. In bf16 it
    would be lost to rounding, so its `a` is stacked below the weight and only `b` runs apart.
    """

    def __init__(self, source: Projection) -> None:
        self.source = source
        self.weights: _Weights | None = None
        self.is_copy = has_onednn(source.layers[0].weight)
        if self.is_copy:
            from stemloop.model.cpu_kernels.layer_ops import add_low_rank

            self._add_low_rank = add_low_rank
        else:
            source.share_storage()

    def __call__(self, step: Step, x: Tensor, gain: Tensor | None = None) -> Tensor:
        weight, bias, a, b = self.weights = self.weights or self._build()
        out = matmul_nt(inputs := step(x, gain), weight, bias)
        if b is None:
            return out
        if a is not None:
            return add_matmul(out, matmul_nt(inputs, a), b)
        return self._add_low_rank(out, b)

    @torch.no_grad()
    def _build(self) -> _Weights:
        weight, bias, adapter = self.source.weight(), self.source.bias(), self.source.adapter()
        if not self.is_copy:
            return _Weights(weight, bias, *adapter or ())
        if adapter is None:
            return _Weights(pack(weight), bias)
        if weight.dtype == torch.float32:
            return _Weights(pack(matmul_nt(adapter.b, adapter.a.T).add_(weight)), bias)
        bias = None if bias is None else torch.cat([bias, bias.new_zeros(len(adapter.a))])
        return _Weights(pack(torch.cat([weight, adapter.a])), bias, None, adapter.b.T.contiguous())

    def update(self) -> None:
        """Follow new trained weights: in place, since a CUDA graph knows their addresses."""
        self.free()
        if self.weights:
            for old, new in zip(self.weights[1:], self._build()[1:], strict=True):
                if old is not None and new is not None:
                    old.copy_(new)

    def free(self) -> None:
        if self.is_copy:
            self.weights = None
