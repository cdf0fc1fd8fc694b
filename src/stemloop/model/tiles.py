"""Attention as a table of tiles, which is how the CPU's and the sampler's kernels get their work.

A tile is some consecutive queries, and a run of keys that they all have on their path. A query sees
the keys of its tiles up to its own position. If it has several tiles, they are its parts, and their
results are merged by log-sum-exp.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stemloop.model.layer_ops import softcap
from stemloop.model.layers.sinks import with_sinks

MAX_PARTS = 8  # of one query
NO_KEYS = -1e30  # the log-sum-exp of a part without keys; -inf would give NaN
MAX_SCORES, MAX_GATHERED = 2**25, 2**16  # scores and keys in one batch of `plain_attention`


@dataclass(frozen=True)
class LayerSpec:
    """The attention settings of one layer."""

    index: int
    scale: float
    window: int | None  # the sliding window, in positions
    softcap: float | None
    sinks: Tensor | None = None  # [heads]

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


def merge_parts(
    outputs: Tensor, logsumexps: Tensor, dtype: torch.dtype, sinks: Tensor | None = None
) -> Tensor:
    """From [queries, parts, heads, dim] and [queries, parts, heads] to [queries, heads, dim]."""
    outputs = outputs.where(logsumexps[..., None] != NO_KEYS, 0)  # other parts are not set
    merged = (outputs * logsumexps.softmax(1)[..., None]).sum(1)
    return with_sinks(merged, logsumexps.logsumexp(1), sinks).to(dtype)


def plain_attention(layer: LayerSpec, q: Tensor, kv: Tensor, tiles: Tiles) -> Tensor:
    """In torch alone, for devices where the kernels can't run. Tiles of a like size are batched."""
    table = [Tile(*row) for row in tiles.table.tolist()]
    parts = max(tile.part for tile in table) + 1
    outputs = q.new_empty(len(q) + 1, parts, *q.shape[1:], dtype=torch.float32)  # one for padding
    logsumexps = torch.full_like(outputs[..., 0], NO_KEYS)
    for batch in _batches(table, q.shape[1]):
        first, queries, first_key, keys, position, part = (
            torch.tensor(batch).to(q.device).T[..., None]
        )
        query = torch.arange(max(tile.queries for tile in batch), device=q.device)
        key = torch.arange(max(tile.keys for tile in batch), device=q.device)
        rows = first + query.minimum(queries - 1)
        slots = tiles.key_slots[first_key + key.minimum(keys - 1)]
        inputs = layer, q[rows], kv, slots, tiles.positions[rows] - position, key < keys
        # The weights are not kept for the backward pass, or memory would be quadratic.
        result = checkpoint(_attend, *inputs, use_reentrant=False, preserve_rng_state=False)
        rows = rows.where(query < queries, len(q))
        outputs[rows, part], logsumexps[rows, part] = result
    if parts == 1:
        return with_sinks(outputs[:-1, 0], logsumexps[:-1, 0], layer.sinks).to(q.dtype)
    return merge_parts(outputs[:-1], logsumexps[:-1], q.dtype, layer.sinks)


def _batches(table: list[Tile], heads: int) -> Iterator[list[Tile]]:
    buckets = defaultdict(list)
    for tile in table:
        buckets[tile.queries.bit_length() // 2, max(tile.keys, 64).bit_length()].append(tile)
    for bucket in buckets.values():
        keys, queries = max(tile.keys for tile in bucket), max(tile.queries for tile in bucket)
        size = max(min(MAX_SCORES // (queries * heads), MAX_GATHERED) // keys, 1)
        yield from (bucket[at : at + size] for at in range(0, len(bucket), size))


def _attend(
    layer: LayerSpec, q: Tensor, kv: Tensor, slots: Tensor, positions: Tensor, is_key: Tensor
) -> tuple[Tensor, Tensor]:
    """All but `kv` have a first dimension for the tiles."""
    k, v = kv[slots].unbind(2)
    grouped = q.unflatten(2, (kv.shape[2], -1))  # the query heads that share a key/value head
    scores = layer.cap(torch.einsum("tqhgd,tkhd->tqhgk", grouped.float(), k.float()) * layer.scale)
    behind = positions[..., None] - torch.arange(slots.shape[1], device=q.device)
    visible = (behind >= 0) & (behind < layer.reach) & is_key[:, None]
    scores = scores.where(visible[:, :, None, None], NO_KEYS)
    out = torch.einsum("tqhgk,tkhd->tqhgd", scores.softmax(-1).to(v.dtype), v)
    return out.flatten(2, 3).float(), scores.logsumexp(-1).flatten(2)
