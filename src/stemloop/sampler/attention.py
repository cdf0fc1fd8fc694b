"""Attention over the KV cache for one flat batch, planned so that a shared prefix is read once.

The plan is a list of tiles. A tile is some consecutive queries and a run of keys that they all have
on their path: a prefix that they share, or one sequence's own tokens. A query's tiles are its
parts, and their results are merged by log-sum-exp.

Three kernels run the same plan: cpu_attention.py, cuda_attention.py, and `plain_attention` here.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stemloop.model.tree_attention import LayerSpec

Slots = NDArray[np.int32]

MAX_PARTS = 8  # of one query
MIN_SHARED = 32  # tokens; a shorter prefix is cheaper to read again than to merge
TILE_ROWS = {"cpu": 192, "cuda": 64}  # queries x the heads that share a key/value head
TILE_KEYS = {"cpu": 2048, "cuda": 512}
NO_KEYS = -1e30  # the log-sum-exp of a part without keys; -inf would give NaN


class Chunk(NamedTuple):
    """Tokens to compute. They are the last of `slots`, which is their path from the root."""

    tokens: list[int]
    slots: Slots


class Tile(NamedTuple):
    first_query: int
    queries: int
    first_key: int  # an index into `Batch.key_slots`
    keys: int
    key_position: int  # of its first key
    part: int


class TileSize(NamedTuple):
    queries: int
    keys: int  # longer runs are split while parts remain, so that they can run in parallel


@dataclass(frozen=True)
class Batch:
    """The inputs of one forward pass."""

    tokens: Tensor  # [queries]
    positions: Tensor  # [queries]
    slots: Tensor  # [queries]: where their keys and values go
    tiles: Tensor  # [tiles, the fields of `Tile`]
    key_slots: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in vars(self).values()))


class Kernel(Protocol):
    def __call__(self, layer: LayerSpec, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        """q and the result are [queries, heads, dim], and kv is [kv_heads, slots, 2, dim]."""


def plan_batch(chunks: Sequence[Chunk], size: TileSize) -> Batch:
    """Lay out the chunks on the host, sorted so that those with a common prefix are neighbours."""
    chunks = sorted(chunks, key=lambda chunk: chunk.slots.tobytes())
    paths = [chunk.slots for chunk in chunks]
    starts = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
    overlap = [0, *(_common_length(a, b) for a, b in pairwise(paths))]  # with the chunk before
    tiles: list[Tile] = []
    runs: list[Slots] = []
    total_keys = 0

    def add_run(span: range, positions: range, part: int, max_parts: int) -> int:
        """Tile the queries of `span` against the keys at `positions`. Returns the next part."""
        nonlocal total_keys
        pieces = min(-(-len(positions) // size.keys), max_parts)
        step, end = -(-len(positions) // pieces), starts[span.stop]
        for piece, at in enumerate(range(0, len(positions), step)):
            keys = total_keys + at, min(step, len(positions) - at), positions[at], part + piece
            for query in range(starts[span.start], end, size.queries):
                tiles.append(Tile(query, min(size.queries, end - query), *keys))
        runs.append(paths[span.start][positions.start : positions.stop])
        total_keys += len(positions)
        return part + pieces

    # Each item is a subtree, whose keys above `depth` are tiled already.
    todo = [(range(len(chunks)), 0, 0)]
    while todo:
        span, depth, part = todo.pop()
        if len(span) == 1:
            if own := range(depth, len(paths[span.start])):
                add_run(span, own, part, MAX_PARTS - part)
            continue
        fork = min(overlap[span.start + 1 : span.stop])
        if fork - depth >= MIN_SHARED and part < MAX_PARTS - 1:
            part, depth = add_run(span, range(depth, fork), part, (MAX_PARTS - part) // 2), fork
        cuts = [span.start, *(i for i in span[1:] if overlap[i] == fork), span.stop]
        todo += [(range(a, b), depth, part) for a, b in pairwise(cuts)]

    new = [range(len(chunk.slots) - len(chunk.tokens), len(chunk.slots)) for chunk in chunks]
    columns = (
        [token for chunk in chunks for token in chunk.tokens],
        [position for positions in new for position in positions],
        np.concatenate([path[own.start :] for path, own in zip(paths, new, strict=True)]),
    )
    tokens, positions, slots = torch.from_numpy(np.array(columns, np.int64))
    table, key_slots = np.array(tiles, np.int32), np.concatenate(runs)
    return Batch(tokens, positions, slots, torch.from_numpy(table), torch.from_numpy(key_slots))


def _common_length(a: Slots, b: Slots) -> int:
    """A slot stands for the whole path above it, so a binary search finds where two paths part."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a.item(i) != b.item(i))


def merge_parts(outputs: Tensor, logsumexps: Tensor, dtype: torch.dtype) -> Tensor:
    """From [queries, parts, heads, dim] and [queries, parts, heads] to [queries, heads, dim]."""
    weighted = outputs * logsumexps.softmax(1)[..., None]
    return weighted.where(logsumexps[..., None] > NO_KEYS, 0).sum(1).to(dtype)  # or it is not set


def plain_attention(layer: LayerSpec, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
    """The reference, in torch alone and one tile at a time. It runs where the kernels can't."""
    outputs = q.new_empty(len(q), MAX_PARTS, *q.shape[1:], dtype=torch.float32)
    logsumexps = torch.full_like(outputs[..., 0], NO_KEYS)
    for tile in map(Tile._make, batch.tiles.tolist()):
        rows = slice(tile.first_query, tile.first_query + tile.queries)
        k, v = kv[:, batch.key_slots[tile.first_key :][: tile.keys]].float().unbind(2)
        grouped = q[rows].float().unflatten(1, (len(kv), -1))
        scores = layer.cap(torch.einsum("qhgd,hkd->qhgk", grouped, k) * layer.scale)
        key_positions = tile.key_position + torch.arange(tile.keys, device=q.device)
        behind = batch.positions[rows, None, None, None] - key_positions
        scores.masked_fill_((behind < 0) | (behind >= layer.reach), NO_KEYS)
        outputs[rows, tile.part] = torch.einsum("qhgk,hkd->qhgd", scores.softmax(-1), v).flatten(1, 2)
        logsumexps[rows, tile.part] = scores.logsumexp(-1).flatten(1)
    return merge_parts(outputs, logsumexps, q.dtype)
