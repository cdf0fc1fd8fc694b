"""The learner's keys and values, for the path from the root of the tree to the current micro-batch.

Micro-batches run depth first, so each writes its own after those of the prefix above it, and
attends to a view of the whole. Nothing is copied, so memory is linear in a sequence's length.
Gradients for the prefix add up here until its own backward pass takes them.

Recurrent layers need only the state at the end of the prefix above.
"""

from typing import Any

import torch
from torch import Tensor

from stemloop.model.segments import StateKey


class PathCache:
    """For up to `nodes` nodes: a prefix and one micro-batch."""

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self.kv: dict[int, Tensor] = {}  # by layer, each [nodes, 2, kv_heads, dim]
        self.gradients: dict[int, Tensor] = {}

    def append(self, layer: int, kv: Tensor, start: int, length: int) -> tuple[Tensor, Tensor]:
        """Write a micro-batch's keys and values at `start`, and return the first `length` nodes.

        The second result is an empty handle. A backward pass from it takes the gradients that
        later micro-batches have left for these tokens.
        """
        if layer not in self.kv:
            self.kv[layer] = kv.new_zeros(self.nodes, *kv.shape[1:])
        out: tuple[Tensor, Tensor] = _Append.apply(kv, self, layer, start, length)  # type: ignore[no-untyped-call]
        return out


class PrefixStates:
    """The `StateStore` of one micro-batch. It reads the state of the prefix `above` it.

    A shared prefix writes its own final state. Those below it read a detached copy, in which their
    gradients add up.
    """

    in_place = False

    def __init__(self, above: "PrefixStates | None" = None) -> None:
        self.above = above.copies if above else None
        self.outputs: dict[StateKey, Tensor] = {}
        self.copies: dict[StateKey, Tensor] = {}

    def pool(self, key: StateKey, empty: Tensor) -> Tensor:
        return empty.new_zeros(1, *empty.shape[1:]) if self.above is None else self.above[key]

    def write(self, key: StateKey, ids: Tensor, states: Tensor) -> None:
        if key not in self.outputs:  # gradient checkpointing runs a layer again
            self.outputs[key] = states
            self.copies[key] = states.detach().requires_grad_(states.requires_grad)

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        pairs = ((self.outputs[key], copy.grad) for key, copy in self.copies.items())
        return [(output, grad) for output, grad in pairs if grad is not None]


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kv: Tensor, cache: PathCache, layer: int, start: int, length: int
    ) -> tuple[Tensor, Tensor]:
        ctx.cache, ctx.layer, ctx.own = cache, layer, slice(start, start + len(kv))
        ctx.set_materialize_grads(False)
        cache.kv[layer][ctx.own] = kv
        # `data` hides later writes from autograd. They only touch nodes that are done with.
        return cache.kv[layer].data[:length], kv.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        kv, gradients, own = ctx.cache.kv[ctx.layer], ctx.cache.gradients, ctx.own
        if ctx.layer not in gradients:
            if grad is not None and not own.start:
                return grad[own], None, None, None, None
            gradients[ctx.layer] = torch.zeros_like(kv, dtype=torch.float32)
        sums = gradients[ctx.layer]
        if grad is not None:
            sums[: own.stop] += grad[: own.stop]
        total = sums[own].to(kv.dtype, copy=True)
        sums[own] = 0
        return total, None, None, None, None
