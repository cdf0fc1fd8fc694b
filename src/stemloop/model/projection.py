"""Fused projections: linear layers that read the same input, and their adapters, as one product.

A projection also runs the cheap step before it, such as a norm or SwiGLU. The backward pass
computes that step again, so only its input is kept.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from stemloop.model.onednn import add_matmul, has_onednn, matmul_nt, matmul_tn, pack, panel_linear

Step = Callable[[Tensor, Tensor | None], Tensor]  # of the input, and of a norm's weight if any


def unchanged(x: Tensor, _: Tensor | None) -> Tensor:
    return x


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


class ProjectedLinear(nn.Module):
    """A linear layer that runs as a projection, in a decoder layer that is not fused."""

    projections: list[Any]  # only one, but a fused layer has several
    compute_dtype: torch.dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.compute_dtype)
        out: Tensor = self.projections[0](unchanged, rows)
        return out.contiguous().view(*x.shape[:-1], -1)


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
        if a is None or b is None:
            out = matmul_nt(inputs, _join(weights, dtype), bias)
        else:
            low_rank = matmul_nt(inputs, a)
            out = add_matmul(matmul_nt(low_rank, b), inputs, _join(weights, dtype), bias)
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
            weight = _join(weights, ctx.dtype).T
            if grad_low_rank is None:
                grad_inputs = matmul_nt(grad, weight)
            else:
                grad_inputs = add_matmul(matmul_nt(grad_low_rank, a.T), grad, weight)
            grads = list(torch.autograd.grad(inputs, leaves, grad_inputs))
        grad_x, grad_gain = grads[0] if needs_x else None, grads[-1] if needs_gain else None
        grad_bias = grad.sum(0) if needs_bias else None
        return None, None, grad_x, grad_gain, grad_bias, grad_a, grad_b, *grad_weights


class PackedProjection:
    """A projection for sampling, whose weights are put together once and not at each call.

    On x86 they are a copy, in the layout of our own kernel or else of oneDNN. The adapter is never
    merged, since bf16 would round it away.
    """

    def __init__(self, source: Projection) -> None:
        self.source = source
        self.linear: Callable[[Tensor], Tensor] | None = None
        self.is_copy = has_onednn(source.layers[0].weight)
        self._trained: list[Tensor | None] = []  # what `linear` reads besides the weight
        if not self.is_copy:
            source.share_storage()

    def __call__(self, step: Step, x: Tensor, gain: Tensor | None = None) -> Tensor:
        self.linear = self.linear or self._build()
        return self.linear(step(x, gain))

    @torch.no_grad()
    def _build(self) -> Callable[[Tensor], Tensor]:
        weight = self.source.weight()
        bias, a, b = self._trained = self._small_parts()
        if panels := panel_linear(weight, a, b):
            return panels if bias is None else lambda x: panels(x).add_(bias)
        weight = pack(weight) if self.is_copy else weight
        if a is None or b is None:
            return lambda x: matmul_nt(x, weight, bias)
        return lambda x: add_matmul(matmul_nt(matmul_nt(x, a), b), x, weight, bias)

    def _small_parts(self) -> list[Tensor | None]:
        return [self.source.bias(), *(self.source.adapter() or (None, None))]

    def update(self) -> None:
        """Follow new trained weights: in place, since a CUDA graph knows their addresses."""
        self.free()
        if self.linear:
            for old, new in zip(self._trained, self._small_parts(), strict=True):
                if old is not None and new is not None:
                    old.copy_(new)

    def free(self) -> None:
        if self.is_copy:
            self.linear, self._trained = None, []
