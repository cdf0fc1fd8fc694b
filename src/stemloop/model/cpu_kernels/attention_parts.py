"""The steps that attention's forward and backward kernels share.

With many rows, each lane of a vector is one row. So queries are held transposed, as [dim, rows],
and scores as [keys, rows]. Keys and values are gathered a block at a time, as [keys, dim].
"""

from typing import NamedTuple

from stemloop.model.cpu_kernels.launch import Array, kernel
from stemloop.model.cpu_kernels.products import (
    ROWS,
    interleaved,
    multiply_rows,
    per_lane,
    store_interleaved,
)
from stemloop.model.cpu_kernels.simd import (
    LANES,
    Vector,
    copy,
    copy_one,
    load,
    load_one,
    maximum,
    prefetch,
    round_up,
    sigmoid,
    splat,
    store,
    store_one,
)
from stemloop.model.tiles import NO_KEYS

KEY_BLOCK = 64  # keys at a time, which stay in the L1 cache


class Inputs(NamedTuple):
    q: Array  # [queries, heads, dim]
    kv: Array  # [slots, 2, kv_heads, dim]
    key_slots: Array
    positions: Array  # [queries]
    scale: float
    cap: float  # or 0
    reach: int


class Task(NamedTuple):
    """One tile for one key/value head."""

    head: int
    first_query: int
    group: int  # rows for each query
    rows: int
    dim: int
    width: int  # `dim`, padded to whole vectors
    slots: Array  # of the keys that any row attends to
    position: int  # of the first of those
    earliest: int  # the smallest position of a query
    latest: int


@kernel()
def make_task(inputs: Inputs, tile: Array, head: int) -> Task:
    first_query, queries, first_key, keys, position, _ = tile
    earliest = latest = inputs.positions[first_query]
    for own in inputs.positions[first_query : first_query + queries]:
        earliest, latest = min(earliest, own), max(latest, own)
    start = max(earliest + 1 - inputs.reach - position, 0)
    end = max(min(keys, latest + 1 - position), start)
    group, dim = inputs.q.shape[1] // inputs.kv.shape[2], inputs.q.shape[2]
    slots = inputs.key_slots[first_key + start : first_key + end]
    return Task(
        head,
        first_query + 0,
        group,
        queries * group,
        dim,
        round_up(dim, LANES),
        slots,
        position + start,
        earliest,
        latest,
    )


@kernel(forceinline=True)
def row_index(inputs: Inputs, task: Task, row: int) -> int:
    """The row's place in a flat [queries, heads]."""
    query, member = task.first_query + row // task.group, row % task.group
    return int(query * inputs.q.shape[1] + task.head * task.group + member)


@kernel(forceinline=True)
def row_position(inputs: Inputs, task: Task, row: int) -> int:
    return int(inputs.positions[task.first_query + row // task.group])


@kernel(forceinline=True)
def key_index(inputs: Inputs, task: Task, key: int, half: int) -> int:
    """Where a key (half 0) or its value (half 1) starts in a flat `kv`."""
    return int(((task.slots[key] * 2 + half) * inputs.kv.shape[2] + task.head) * task.dim)


@kernel(forceinline=True)
def prefetch_key(inputs: Inputs, task: Task, key: int, half: int) -> None:
    at = key_index(inputs, task, min(key, len(task.slots) - 1), half)
    for d in range(0, task.dim, 16 * per_lane(inputs.kv)):  # a cache line
        prefetch(inputs.kv, at + d)


@kernel(forceinline=True)
def lane_index(task: Task, row: int) -> int:
    """Where a row's vectors start in a transposed matrix, [rows / LANES, width, LANES]."""
    return row // LANES * task.width * LANES


@kernel()
def transpose_in(inputs: Inputs, task: Task, source: Array, target: Array) -> None:
    """The task's rows of [queries, heads, dim], transposed."""
    for row in range(task.rows):
        at, to = row_index(inputs, task, row) * task.dim, lane_index(task, row)
        for d in range(task.dim):
            copy_one(source, at + d, target, to + interleaved(target, d, row % LANES, LANES))


@kernel(forceinline=True)
def transpose_out(task: Task, source: Array, row: int, target: Array, to: int, by: float) -> None:
    at = lane_index(task, row) + row % LANES
    for d in range(task.dim):
        store_one(target, to + d, load_one(source, at + d * LANES) * by)


@kernel(forceinline=True)
def copy_operand(task: Task, source: Array, at: int, target: Array, row: int) -> None:
    """Copy `dim` numbers to a row of a matrix that is multiplied along its rows."""
    for d in range(0, task.dim - LANES + 1, LANES):
        copy(source, at + d, target, row * task.width + d)
    for d in range(task.dim - task.dim % LANES, task.dim):
        copy_one(source, at + d, target, row * task.width + d)


@kernel(forceinline=True)
def copy_interleaved(task: Task, source: Array, at: int, target: Array, row: int) -> None:
    """The same, for a matrix that is multiplied along its columns."""
    for d in range(0, task.dim - LANES + 1, LANES):
        store_interleaved(target, interleaved(target, row, d, task.width), load(source, at + d))
    for d in range(task.dim - task.dim % LANES, task.dim):
        store_one(target, interleaved(target, row | 1, d, task.width), 0)
        copy_one(source, at + d, target, interleaved(target, row, d, task.width))


@kernel(forceinline=True)
def multiply_keys(
    task: Task, block: Array, count: int, rows_t: Array, row: int, scale: float, out: Array
) -> None:
    """out, [keys, LANES], is the block times a vector of transposed rows, scaled."""
    for start in range(0, count, ROWS):
        to, width = start * LANES, task.width
        for sums in multiply_rows(
            block, start * width, width, 1, rows_t, row * width, LANES, task.dim
        ):
            store(out, to, sums * splat(scale))
            to += LANES


@kernel(forceinline=True)
def accumulate(
    task: Task, block: Array, count: int, weights: Array, out_t: Array, row: int, decay: Vector
) -> None:
    """Shrink a vector of transposed rows by `decay`, and add the block's rows times `weights`."""
    pair = per_lane(block)
    for d in range(0, task.dim, ROWS):
        to = row * task.width + d * LANES
        for sums in multiply_rows(block, d * pair, pair, task.width, weights, 0, LANES, count):
            store(out_t, to, load(out_t, to) * decay + sums)
            to += LANES


@kernel(forceinline=True)
def soft_cap(scores: Array, count: int, cap: float) -> None:
    for at in range(0, count * LANES, LANES):
        tanh = splat(2) * sigmoid(load(scores, at) * splat(2 / cap)) - splat(1)
        store(scores, at, splat(cap) * tanh)


@kernel(forceinline=True)
def mask(inputs: Inputs, task: Task, scores: Array, start: int, count: int, here: Vector) -> None:
    """Hide the keys that come after a row's position, `here`, or are outside its window."""
    first = task.position + start
    if first + count - 1 > task.earliest or task.latest - first >= inputs.reach:
        behind = here - splat(first)
        for at in range(0, count * LANES, LANES):
            outside = maximum(
                maximum(splat(0) - behind, behind - splat(inputs.reach - 1)), splat(0)
            )
            store(scores, at, load(scores, at) + outside * splat(NO_KEYS))
            behind = behind - splat(1)
