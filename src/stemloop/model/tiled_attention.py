"""Attention in tiles, and its oneDNN kernel for x86 CPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stemloop.model.onednn import matmul_nt, matmul_tn


@dataclass(frozen=True)
class Tile:
    """A run of consecutive queries, with only the keys that at least one of them attends to."""

    queries: slice
    keys: Tensor | slice
    mask: Tensor  # [queries x group, keys], to add to the scores
    unmasked: int  # the number of leading keys that all queries attend to

    def gather(self, x: Tensor) -> Tensor:
        """Select this tile's keys from [kv_heads, nodes, dim]."""
        return x[:, self.keys] if isinstance(self.keys, slice) else x.index_select(1, self.keys)

    def scatter_add(self, total: Tensor, part: Tensor) -> None:
        """Add one head's [keys, dim] into [nodes, dim]: the backward pass of `gather`."""
        if isinstance(self.keys, slice):
            total[self.keys] += part
        else:
            total.index_add_(0, self.keys, part.contiguous())


def _attention_weights(
    tiles: Sequence[Tile], q: Tensor, k: Tensor, v: Tensor
) -> Iterator[tuple[Tile, int, Tensor, Tensor, Tensor, Tensor]]:
    """Yield (tile, kv head, its q, its k, its v, softmax weights [queries x group, keys])."""
    for tile in tiles:
        parts = q[:, tile.queries].flatten(1, 2), tile.gather(k), tile.gather(v)
        for head, (rows, keys, values) in enumerate(zip(*parts, strict=True)):
            scores = matmul_nt(rows, keys)
            scores[:, tile.unmasked :] += tile.mask[:, tile.unmasked :]
            yield tile, head, rows, keys, values, scores.softmax(-1)


class _TiledAttention(torch.autograd.Function):
    """Saves only q, k and v, and recomputes the attention weights in the backward pass."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile]) -> Tensor:
        ctx.tiles = tiles
        ctx.save_for_backward(q, k, v)
        out = torch.empty_like(q)
        for tile, head, _, _, values, weights in _attention_weights(tiles, q, k, v):
            out[head, tile.queries].flatten(0, 1).copy_(matmul_nt(weights, values.T))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for tile, head, rows, keys, values, weights in _attention_weights(ctx.tiles, q, k, v):
            grad_out = grad[head, tile.queries].flatten(0, 1)
            grad_weights = matmul_nt(grad_out, values)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, q.dtype)
            grad_q[head, tile.queries].flatten(0, 1).copy_(matmul_nt(grad_scores, keys.T))
            tile.scatter_add(grad_k[head], matmul_tn(grad_scores, rows))
            tile.scatter_add(grad_v[head], matmul_tn(weights, grad_out))
        return grad_q, grad_k, grad_v, None


def onednn_attention(q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """Attention by oneDNN, which is faster than torch's CPU kernel. `q` must be scaled already."""
    if k.dtype != torch.float32:
        # Centre the keys: the softmax stays the same, and smaller scores lose less to rounding.
        k = k - k.detach().mean(1, keepdim=True)
    contiguous = (x.contiguous() for x in (q, k, v))
    out: Tensor = _TiledAttention.apply(*contiguous, tiles)  # type: ignore[no-untyped-call]
    return out
