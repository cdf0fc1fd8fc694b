"""Attention as a table of tiles, which is how the CPU's and the sampler's kernels get their work.

A tile is some consecutive queries, and a run of keys that they all have on their path. A query sees
the keys of its tiles up to its own position. If it has several tiles, they are its parts, and their
results are merged by log-sum-exp.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stemloop.model.layer_ops import softcap

MAX_PARTS = 8  # of one query
NO_KEYS = -1e30  # the log-sum-exp of a part without keys; -inf would give NaN


@dataclass(frozen=True)
class LayerSpec:
    """The attention settings of one layer."""

    index: int
    scale: float
    window: int | None  # the sliding window, in positions
    softcap: float | None

    @property
    def reach(self) -> int:
        """The window, or else a distance that no sequence has and that is exact in fp32."""
        return self.window or 2**24

    def cap(self, scores: Tensor) -> Tensor:
        return softcap(scores, self.softcap)


class Tile(NamedTuple):
    first_query: int
    queries: int
    first_key: int  # an index into `Tiles.key_slots`
    keys: int
    key_position: int  # of its first key
    part: int


class Tiles(NamedTuple):
    table: Tensor  # int32, [tiles, the fields of `Tile`]
    key_slots: Tensor  # int32
    positions: Tensor  # [queries]


class Kernel(Protocol):
    def __call__(self, layer: LayerSpec, q: Tensor, kv: Tensor, tiles: Tiles) -> Tensor:
        """q and the result are [queries, heads, dim], and kv is [slots, 2, kv_heads, dim]."""


def merge_parts(outputs: Tensor, logsumexps: Tensor, dtype: torch.dtype) -> Tensor:
    """From [queries, parts, heads, dim] and [queries, parts, heads] to [queries, heads, dim]."""
    outputs = outputs.where(logsumexps[..., None] != NO_KEYS, 0)  # other parts are not set
    return (outputs * logsumexps.softmax(1)[..., None]).sum(1).to(dtype)


def plain_attention(layer: LayerSpec, q: Tensor, kv: Tensor, tiles: Tiles) -> Tensor:
    """The reference, in torch alone and one tile at a time. It runs where the kernels can't."""
    table = [Tile(*row) for row in tiles.table.tolist()]
    parts = max(tile.part for tile in table) + 1
    outputs = q.new_empty(len(q), parts, *q.shape[1:], dtype=torch.float32)
    logsumexps = torch.full_like(outputs[..., 0], NO_KEYS)
    for tile in table:
        rows = slice(tile.first_query, tile.first_query + tile.queries)
        slots = tiles.key_slots[tile.first_key :][: tile.keys]
        inputs = layer, q[rows], kv, slots, tiles.positions[rows] - tile.key_position
        # The weights are not kept for the backward pass, or memory would be quadratic.
        result = checkpoint(_attend, *inputs, use_reentrant=False, preserve_rng_state=False)
        outputs[rows, tile.part], logsumexps[rows, tile.part] = result
    return outputs[:, 0].to(q.dtype) if parts == 1 else merge_parts(outputs, logsumexps, q.dtype)


def _attend(
    layer: LayerSpec, q: Tensor, kv: Tensor, slots: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    k, v = kv[slots].unbind(1)
    grouped = q.unflatten(1, (kv.shape[2], -1))  # the query heads that share a key/value head
    scores = layer.cap(torch.einsum("qhgd,khd->qhgk", grouped.float(), k.float()) * layer.scale)
    behind = positions[:, None, None, None] - torch.arange(len(slots), device=q.device)
    scores = scores.masked_fill((behind < 0) | (behind >= layer.reach), NO_KEYS)
    out = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1).to(v.dtype), v)
    return out.flatten(1, 2).float(), scores.logsumexp(-1).flatten(1)
