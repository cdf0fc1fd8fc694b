"""One flat batch, and the plan of its attention, in which a shared prefix is read once.

The queries below a prefix share that prefix's tiles, and each sequence has tiles for its own keys.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stemloop.model.tiles import MAX_PARTS, Tile, Tiles

Slots = NDArray[np.int32]

MIN_SHARED = 32  # tokens; a shorter prefix is cheaper to read again than to merge
TILE_ROWS = {"cpu": 192, "cuda": 64}  # queries x the heads that share a key/value head
TILE_KEYS = {"cpu": 2048, "cuda": 512}


class Chunk(NamedTuple):
    """Tokens to compute. They are the last of `slots`, which is their path from the root."""

    tokens: list[int]
    slots: Slots


class TileSize(NamedTuple):
    queries: int
    keys: int  # longer runs are split while parts remain, so that they can run in parallel


class Batch(NamedTuple):
    """The inputs of one forward pass."""

    tokens: Tensor  # [queries]
    slots: Tensor  # [queries]: where their keys and values go
    table: Tensor  # this and the next two are the `Tiles`
    key_slots: Tensor
    positions: Tensor

    @property
    def tiles(self) -> Tiles:
        return Tiles(self.table, self.key_slots, self.positions)

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self))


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
    return Batch(tokens, slots, torch.from_numpy(table), torch.from_numpy(key_slots), positions)


def _common_length(a: Slots, b: Slots) -> int:
    """A slot stands for the whole path above it, so a binary search finds where two paths part."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a.item(i) != b.item(i))
