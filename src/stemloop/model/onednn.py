"""Linear layers through oneDNN.

torch sends fp32 products to its BLAS, which on some x86 processors reaches less than half the
rate of the oneDNN kernels that torch also ships. The precision is the same.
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
    """In bf16, an adapter that was merged in would be lost to rounding."""
    return weight.dtype == torch.float32 and has_onednn(weight)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T`, with no gradient. `x` is copied unless its rows are contiguous."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out


def outer(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`. In fp32 the narrower of the two is copied; in bf16 torch uses oneDNN itself."""
    if a.dtype != torch.float32:
        return a.T @ b
    if a.shape[1] > b.shape[1]:
        return outer(b, a).T
    return product(a.T, b.contiguous().T)


def _add_product(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if out.dtype == torch.float32:
        return out.add_(product(x, weight))
    return out.addmm_(x, weight.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            product(grad, weight.T) if for_x else None,
            outer(rows, x.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class _Adapted(torch.autograd.Function):
    """A frozen layer plus `scale * b @ a`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor:
        a, b, rows = a.to(x.dtype), b.to(x.dtype), x.flatten(0, -2)
        narrow = product(rows, a).mul_(scale)
        ctx.scale = scale
        ctx.save_for_backward(rows, narrow, a, b, weight)
        out = product(x, weight, bias)
        _add_product(out.flatten(0, -2), narrow, b)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow, a, b, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        for_narrow, for_x = product(rows, b.T).mul_(ctx.scale), None
        if ctx.needs_input_grad[0]:
            for_x = product(grad, weight.T)
            _add_product(for_x.flatten(0, -2), for_narrow, a.T)
        return for_x, outer(for_narrow, x), outer(rows, narrow), None, None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the fastest kernel at hand."""
    if not has_onednn(weight):
        return F.linear(x, weight, bias)
    out: Tensor = _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return out


class FastLinear(nn.Linear):
    """A stand-in for `source` that holds the very same parameters."""

    def __init__(self, source: nn.Linear) -> None:
        super().__init__(source.in_features, source.out_features, device="meta")
        self.weight, self.bias = source.weight, source.bias

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FastLora(lora.Linear):
    """peft's layer, less its two passes over the output to scale the update and add it."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        plain = not (self.disable_adapters or self.merged or self.lora_variant or self.training)
        if not (plain and has_onednn(x)):
            return super().forward(x, *args, **kwargs)
        a, b = (half["default"].weight for half in (self.lora_A, self.lora_B))
        out: Tensor = _Adapted.apply(x, a, b, self.weight, self.bias, self.scaling["default"])  # type: ignore[no-untyped-call]
        return out


class PackedLinear(nn.Module):
    """For sampling: a copy of `source` with its adapter merged in, in oneDNN's own layout."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.source: Any = source
        self.packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            weight = self.source.weight
            if isinstance(self.source, lora.Linear):
                # Into a new tensor, so the base is never written to.
                weight = self.source.get_delta_weight("default").add_(weight)
            self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
        return product(x, self.packed, self.source.bias)

    def forget(self) -> None:
        """Call when the source's trained tensors have changed."""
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
            continue  # on a quantised layer
        if not isinstance(child, nn.Linear | lora.Linear):
            packed += pack_linears(child)
        elif can_pack(child.weight):
            packed.append(PackedLinear(child))
            setattr(model, name, packed[-1])
    return packed
