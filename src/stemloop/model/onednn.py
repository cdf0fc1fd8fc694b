"""Matrix products, through oneDNN on x86 CPUs and through torch elsewhere.

torch sends fp32 products to its BLAS. On some x86 processors that is less than half as fast as the
oneDNN kernels that torch also ships. The precision is the same.
"""

import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def has_onednn(like: Tensor) -> bool:
    return like.is_cpu and bool(torch.backends.mkldnn.enabled) and _supports(like.dtype)


@cache
def _supports(dtype: torch.dtype) -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    return bool(torch.backends.mkldnn.is_available()) and (
        dtype == torch.float32
        or (dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))
    )


def pack(weight: Tensor) -> Tensor:
    """A copy in oneDNN's own layout, which `matmul_nt` would otherwise make at every call."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32)
    return packed


def panel_linear(weight: Tensor, *adapter: Tensor | None) -> Callable[..., Tensor] | None:
    """The sampler's own kernel for this weight, on a processor where that beats `pack`."""
    if not has_onednn(weight):
        return None
    from stemloop.model.cpu_kernels import linear

    return linear.PanelLinear(weight, *adapter) if linear.is_fast(weight.dtype) else None


def matmul_nt(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with no gradient. `x` is copied unless its rows are contiguous."""
    if not has_onednn(x):
        return F.linear(x, weight, bias)
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return out


def matmul_tn(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`. In fp32 this copies the narrower operand. In bf16, torch uses oneDNN itself."""
    if a.dtype != torch.float32 or not has_onednn(a):
        return a.T @ b
    if a.shape[1] > b.shape[1]:
        return matmul_tn(b, a).T
    return matmul_nt(a.T, b.contiguous().T)


def add_matmul(small: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`small + x @ weight.T + bias`. It may overwrite `small`.

    That is added to the product's fp32 sums. Added to a result in bf16, most of an adapter's output
    would be below half of the last bit, and so be lost every time.
    """
    if has_onednn(x):
        out: Tensor = torch.ops.mkldnn._linear_pointwise.binary(x, small, weight, bias, "add")
        return out
    out = small.addmm_(x, weight.T)
    return out if bias is None else out.add_(bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return matmul_nt(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight = ctx.needs_input_grad
        return (
            matmul_nt(grad, weight.T) if needs_x else None,
            matmul_tn(grad, x) if needs_weight else None,
        )


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for two matrices, with a gradient."""
    out: Tensor = _Linear.apply(x, weight)  # type: ignore[no-untyped-call]
    return out
