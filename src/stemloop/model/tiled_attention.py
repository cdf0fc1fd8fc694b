"""Attention in tiles: runs of consecutive queries, each with only the keys that it can see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stemloop.model.onednn import outer, product


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: Tensor | slice
    mask: Tensor  # [queries x group, keys], to add to the scores
    open: int  # so many of the first keys are seen by all queries

    def take(self, x: Tensor) -> Tensor:
        """Of [kv_heads, tokens, dim], the part for this tile's keys."""
        return x[:, self.keys] if isinstance(self.keys, slice) else x.index_select(1, self.keys)

    def add(self, whole: Tensor, part: Tensor) -> None:
        """The reverse of `take`, for one head."""
        if isinstance(self.keys, slice):
            whole[self.keys] += part
        else:
            whole.index_add_(0, self.keys, part.contiguous())


def _heads(
    tiles: Sequence[Tile], q: Tensor, k: Tensor, v: Tensor
) -> Iterator[tuple[Tile, int, Tensor, Tensor, Tensor, Tensor]]:
    """For each tile and key head: its queries, keys, values and attention weights."""
    for tile in tiles:
        parts = q[:, tile.queries].flatten(1, 2), tile.take(k), tile.take(v)
        for head, (rows, keys, values) in enumerate(zip(*parts, strict=True)):
            scores = product(rows, keys)
            scores[:, tile.open :] += tile.mask[:, tile.open :]
            yield tile, head, rows, keys, values, scores.softmax(-1)


class _Tiled(torch.autograd.Function):
    """Keeps only its inputs, and works the weights out again on the way back."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile]) -> Tensor:
        ctx.tiles = tiles
        ctx.save_for_backward(q, k, v)
        out = torch.empty_like(q)
        for tile, head, _, _, values, weights in _heads(tiles, q, k, v):
            out[head, tile.queries].flatten(0, 1).copy_(product(weights, values.T))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = ctx.saved_tensors
        for_q, for_k, for_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for tile, head, rows, keys, values, weights in _heads(ctx.tiles, q, k, v):
            above = grad[head, tile.queries].flatten(0, 1)
            scores = torch._softmax_backward_data(product(above, values), weights, -1, q.dtype)
            for_q[head, tile.queries].flatten(0, 1).copy_(product(scores, keys.T))
            tile.add(for_k[head], outer(scores, rows))
            tile.add(for_v[head], outer(weights, above))
        return for_q, for_k, for_v, None


def onednn_attention(q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """With oneDNN's products: torch's own CPU kernel uses its BLAS. `q` is already scaled."""
    if k.dtype != torch.float32:
        # Scores are rounded too, so they must be small. The softmax ignores what all keys share.
        k = k - k.detach().mean(1, keepdim=True)
    dense = (x.contiguous() for x in (q, k, v))
    out: Tensor = _Tiled.apply(*dense, tiles)  # type: ignore[no-untyped-call]
    return out
