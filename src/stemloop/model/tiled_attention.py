"""Tree attention in tiles of queries, for any device. It keeps only q, k and v for the backward."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stemloop.model.lm_head import softcap
from stemloop.model.onednn import matmul_nt, matmul_tn


@dataclass(frozen=True)
class Tile:
    """A run of consecutive queries, with only the keys that at least one of them attends to."""

    queries: slice
    keys: tuple[slice, Tensor]  # a run of nodes, and then any others
    mask: Tensor  # [queries, 1, the last keys], to add to the scores; earlier keys are all visible

    def gather(self, x: Tensor) -> Tensor:
        """Select this tile's keys from [kv_heads, nodes, dim]."""
        run, others = self.keys
        return torch.cat([x[:, run], x[:, others]], 1) if len(others) else x[:, run]

    def scatter_add(self, total: Tensor, part: Tensor) -> None:
        """Add one head's [keys, dim] into [nodes, dim]: the backward pass of `gather`."""
        run, others = self.keys
        total[run] += part[: len(part) - len(others)]
        if len(others):
            total.index_add_(0, others, part[-len(others) :].contiguous())


@dataclass(frozen=True)
class _Block:
    """One tile for one key/value head."""

    tile: Tile
    head: int
    q: Tensor  # [queries x group, dim], scaled
    k: Tensor  # [keys, dim]
    v: Tensor
    capped: Tensor | None  # the scores, if they were soft-capped
    weights: Tensor  # [queries x group, keys]

    def rows(self, x: Tensor) -> Tensor:
        """This block's part of [kv_heads, queries, group, dim], as a matrix."""
        return x[self.head, self.tile.queries].flatten(0, 1)


def _blocks(
    tiles: Sequence[Tile], q: Tensor, k: Tensor, v: Tensor, cap: float | None
) -> Iterator[_Block]:
    for tile in tiles:
        parts = q[:, tile.queries].flatten(1, 2), tile.gather(k), tile.gather(v)
        for head, (rows, keys, values) in enumerate(zip(*parts, strict=True)):
            scores = softcap(matmul_nt(rows, keys), cap)
            capped = scores.clone() if cap else None
            queries, _, masked = tile.mask.shape
            scores.view(queries, -1, len(keys))[..., len(keys) - masked :].add_(tile.mask)
            yield _Block(tile, head, rows, keys, values, capped, scores.softmax(-1))


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile], cap: float | None
    ) -> Tensor:
        ctx.tiles, ctx.cap = tiles, cap
        ctx.save_for_backward(q, k, v)
        out = torch.empty_like(q)
        for block in _blocks(tiles, q, k, v, cap):
            block.rows(out).copy_(matmul_nt(block.weights, block.v.T))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for block in _blocks(ctx.tiles, q, k, v, ctx.cap):
            grad_out, weights = block.rows(grad), block.weights
            grad_weights = matmul_nt(grad_out, block.v)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, q.dtype)
            if block.capped is not None:
                grad_scores *= 1 - (block.capped / ctx.cap).square()
            block.rows(grad_q).copy_(matmul_nt(grad_scores, block.k.T))
            block.tile.scatter_add(grad_k[block.head], matmul_tn(grad_scores, block.q))
            block.tile.scatter_add(grad_v[block.head], matmul_tn(weights, grad_out))
        return grad_q, grad_k, grad_v, None, None


def tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile], scale: float, cap: float | None
) -> Tensor:
    """q and the result are [queries, heads, dim]. k and v are [kv_heads, nodes, dim]."""
    # Query heads are grouped by their key/value head, so keys and values need not be repeated.
    grouped = (q * scale).unflatten(1, (len(k), -1)).transpose(0, 1).contiguous()
    out: Tensor = _TiledAttention.apply(grouped, k, v, tiles, cap)  # type: ignore[no-untyped-call]
    return out.transpose(0, 1).flatten(1, 2)
