"""The learner's keys and values, for the path from the root of the tree to the current micro-batch.

Micro-batches run depth first, so each writes its own after those of the prefix above it, and
attends to a view of the whole. Nothing is copied, so memory is linear in a sequence's length.
Gradients for the prefix add up here until its own backward pass takes them.
"""

from typing import Any

import torch
from torch import Tensor


class PathBuffer:
    """One layer's keys, or its values: [kv_heads, nodes, dim]."""

    def __init__(self, like: Tensor, nodes: int) -> None:
        _, heads, dim = like.shape
        if like.is_cpu:  # oneDNN needs each head to be contiguous
            self.values = like.new_zeros(heads, nodes, dim)
        else:  # compiled kernels are faster with strides that don't depend on the length
            self.values = like.new_zeros(nodes, heads, dim).transpose(0, 1)
        self.gradients: Tensor | None = None

    def append(self, new: Tensor, start: int, length: int) -> tuple[Tensor, Tensor]:
        """Write [tokens, kv_heads, dim] at `start`, and return the first `length` nodes.

        The second result is an empty handle. A backward pass from it takes the gradients that
        later micro-batches have left for these tokens.
        """
        out: tuple[Tensor, Tensor] = _Append.apply(new, self, start, length)  # type: ignore[no-untyped-call]
        return out


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, new: Tensor, buffer: PathBuffer, start: int, length: int
    ) -> tuple[Tensor, Tensor]:
        ctx.buffer, ctx.own = buffer, slice(start, start + len(new))
        ctx.set_materialize_grads(False)
        buffer.values[:, ctx.own] = new.transpose(0, 1)
        # `data` hides later writes from autograd. They only touch nodes that are done with.
        return buffer.values.data[:, :length], new.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        buffer, own = ctx.buffer, ctx.own
        if buffer.gradients is None:
            if grad is not None and not own.start:
                return grad[:, own].transpose(0, 1), None, None, None
            buffer.gradients = torch.zeros_like(buffer.values, dtype=torch.float32)
        if grad is not None:
            buffer.gradients[:, : own.stop] += grad[:, : own.stop]
        total = buffer.gradients[:, own].transpose(0, 1).to(buffer.values.dtype, copy=True)
        buffer.gradients[:, own] = 0
        return total, None, None, None


class PathCache:
    """The buffers of all layers, for up to `nodes` nodes: a prefix and one micro-batch."""

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self.centres: dict[int, Tensor] = {}  # by layer: the mean of the root's keys
        self._buffers: dict[int, tuple[PathBuffer, PathBuffer]] = {}

    def buffers(self, layer: int, like: Tensor) -> tuple[PathBuffer, PathBuffer]:
        if layer not in self._buffers:
            self._buffers[layer] = PathBuffer(like, self.nodes), PathBuffer(like, self.nodes)
        return self._buffers[layer]
