"""Faster linear layers on x86 CPUs, through oneDNN.

torch sends fp32 matrix products to its BLAS. On some x86 processors that is less than half as fast
as the oneDNN kernels that torch also ships. The precision is the same.
"""

import platform
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional as F


def has_onednn(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and not torch.is_autocast_enabled("cpu")
        and platform.machine().lower() in ("x86_64", "amd64")
        and bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
        and (weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and _has_bf16()))
    )


@cache
def _has_bf16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def can_pack(weight: Tensor) -> bool:
    """Whether `PackedLinear` can hold it. In bf16, a merged adapter would be lost to rounding."""
    return weight.dtype == torch.float32 and has_onednn(weight)


def matmul_nt(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T`, with no gradient. `x` is copied unless its rows are contiguous."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


def matmul_tn(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`. In fp32 this copies the narrower operand. In bf16, torch uses oneDNN itself."""
    if a.dtype != torch.float32:
        return a.T @ b
    if a.shape[1] > b.shape[1]:
        return matmul_tn(b, a).T
    return matmul_nt(a.T, b.contiguous().T)


def _add_matmul(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if out.dtype == torch.float32:
        return out.add_(matmul_nt(x, weight))
    return out.addmm_(x, weight.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return matmul_nt(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            matmul_nt(grad, weight.T) if needs_x else None,
            matmul_tn(rows, x.flatten(0, -2)) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class _LoraLinear(torch.autograd.Function):
    """`x @ (weight + scale * b @ a).T + bias`, where only `a` and `b` are trained."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        a, b, rows = a.to(x.dtype), b.to(x.dtype), x.flatten(0, -2)
        low_rank = matmul_nt(rows, a).mul_(scale)
        ctx.scale = scale
        ctx.save_for_backward(rows, low_rank, a, b, weight)
        out = matmul_nt(x, weight, bias)
        _add_matmul(out.flatten(0, -2), low_rank, b)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, a, b, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        grad_low_rank, grad_x = matmul_nt(rows, b.T).mul_(ctx.scale), None
        if ctx.needs_input_grad[0]:
            grad_x = matmul_nt(grad, weight.T)
            _add_matmul(grad_x.flatten(0, -2), grad_low_rank, a.T)
        return grad_x, matmul_tn(grad_low_rank, x), matmul_tn(rows, low_rank), None, None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN where that is available."""
    if not has_onednn(weight):
        return F.linear(x, weight, bias)
    out: Tensor = _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return out


class FastLinear(nn.Linear):
    """Replaces an `nn.Linear`, and shares its parameters."""

    def __init__(self, source: nn.Linear) -> None:
        super().__init__(source.in_features, source.out_features, device="meta")
        self.weight, self.bias = source.weight, source.bias

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FastLora(lora.Linear):
    """peft's LoRA layer, without its two extra passes over the output to scale and to add."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        plain = not (self.disable_adapters or self.merged or self.lora_variant or self.training)
        if not (plain and has_onednn(x)):
            return super().forward(x, *args, **kwargs)
        a, b = (half["default"].weight for half in (self.lora_A, self.lora_B))
        out: Tensor = _LoraLinear.apply(x, a, b, self.weight, self.bias, self.scaling["default"])  # type: ignore[no-untyped-call]
        return out


class PackedLinear(nn.Module):
    """For sampling: a copy of a layer with its adapter merged, in oneDNN's packed layout."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.source: Any = source
        self.packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            weight = self.source.weight
            if isinstance(self.source, lora.Linear):
                # This makes a new tensor, so the base weight stays as it is.
                weight = self.source.get_delta_weight("default").add_(weight)
            self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
        return matmul_nt(x, self.packed, self.source.bias)

    def forget(self) -> None:
        """Drop the copy. Call this when the source's trained weights have changed."""
        self.packed = None


def use_fast_linears(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, FastLinear(module))


def use_fast_adapters(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and isinstance(module.base_layer, FastLinear):
            module.__class__ = FastLora  # in place, so that peft still finds its own layers


def pack_linears(model: nn.Module) -> list[PackedLinear]:
    """Replace every linear layer below `model` that oneDNN can run, and return the new ones."""
    packed = []
    for name, child in model.named_children():
        if isinstance(child, lora.LoraLayer) and not isinstance(child, lora.Linear):
            continue  # an adapter on a quantised layer
        if not isinstance(child, nn.Linear | lora.Linear):
            packed += pack_linears(child)
        elif can_pack(child.weight):
            packed.append(PackedLinear(child))
            setattr(model, name, packed[-1])
    return packed
