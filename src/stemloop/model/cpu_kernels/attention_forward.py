"""One task of attention's forward pass: each row's output over the tile, and its log-sum-exp."""

import numpy as np

from stemloop.model.cpu_kernels.attention_parts import (
    KEY_BLOCK,
    Inputs,
    Task,
    accumulate,
    copy_interleaved,
    copy_operand,
    key_index,
    make_task,
    mask,
    multiply_keys,
    prefetch_key,
    row_index,
    row_position,
    soft_cap,
    transpose_in,
    transpose_out,
)
from stemloop.model.cpu_kernels.launch import Array, kernel
from stemloop.model.cpu_kernels.products import interleaved, operand_dtype, store_interleaved
from stemloop.model.cpu_kernels.simd import (
    LANES,
    copy_row,
    exp,
    exponentiate,
    load,
    load_one,
    max_of,
    maximum,
    prefetch,
    round_up,
    scratch,
    splat,
    store,
    store_one,
    sum_of,
)
from stemloop.model.tiles import NO_KEYS

AHEAD = 32  # keys that are prefetched


@kernel()
def attend_many_rows(inputs: Inputs, tile: Array, head: int, out: Array, sums: Array) -> None:
    """An online softmax over blocks of keys, for a prompt or a prefix that many queries share."""
    task = make_task(inputs, tile, head)
    padded, block = round_up(task.rows, LANES), KEY_BLOCK * task.width
    dtype = operand_dtype(inputs.q)
    q_t, out_t = scratch(padded * task.width, dtype), scratch(padded * task.width)
    keys, values = scratch(block, dtype), scratch(block, dtype)
    scores, weights = scratch(KEY_BLOCK * LANES), scratch(KEY_BLOCK * LANES, dtype)
    positions, tops, totals = scratch(padded), scratch(padded), scratch(padded)
    transpose_in(inputs, task, inputs.q, q_t)
    for row in range(task.rows):
        positions[row], tops[row] = row_position(inputs, task, row), NO_KEYS / 2
    for start in range(0, len(task.slots), KEY_BLOCK):
        count = min(KEY_BLOCK, len(task.slots) - start)
        for key in range(count):
            prefetch_key(inputs, task, start + key + KEY_BLOCK, 0)
            copy_operand(task, inputs.kv, key_index(inputs, task, start + key, 0), keys, key)
            copy_interleaved(task, inputs.kv, key_index(inputs, task, start + key, 1), values, key)
        for row in range(0, task.rows, LANES):
            if max_of(load(positions, row)) < task.position + start:
                continue
            multiply_keys(task, keys, count, q_t, row, inputs.scale, scores)
            if inputs.cap:
                soft_cap(scores, count, inputs.cap)
            mask(inputs, task, scores, start, count, load(positions, row))
            top = before = load(tops, row)
            for at in range(0, count * LANES, LANES):
                top = maximum(top, load(scores, at))
            decay = exp(before - top)
            total = load(totals, row) * decay
            for key in range(count):
                weight = exp(load(scores, key * LANES) - top)
                store_interleaved(weights, interleaved(weights, key, 0, LANES), weight)
                total = total + weight
                if row + LANES >= task.rows:
                    prefetch_key(inputs, task, start + key + KEY_BLOCK, 1)
            store(tops, row, top)
            store(totals, row, total)
            accumulate(task, values, count, weights, out_t, row, decay)
    for row in range(task.rows):
        if totals[row]:
            index = row_index(inputs, task, row)
            store_one(sums, index, tops[row] + np.log(totals[row]))
            transpose_out(task, out_t, row, out, index * task.dim, 1 / totals[row])


@kernel()
def attend_few_rows(inputs: Inputs, tile: Array, head: int, out: Array, sums: Array) -> None:
    """For decoding, whose rows would leave most lanes empty. Here a vector runs along `dim`."""
    task = make_task(inputs, tile, head)
    dim, length = task.dim, round_up(len(task.slots), LANES)
    q, scores, mixed = scratch(4 * dim), scratch(4 * length), scratch(4 * dim)
    for key in range(min(AHEAD, len(task.slots))):
        prefetch_key(inputs, task, key, 0)
        prefetch_key(inputs, task, key, 1)
    for first in range(0, task.rows, 4):
        rows, totals = range(first, min(first + 4, task.rows)), np.zeros(4, np.float32)
        for row in rows:
            at = row_index(inputs, task, row) * dim
            copy_row(inputs.q, at, q, (row - first) * dim, dim, inputs.scale)
        _score_four_rows(inputs, task, q, scores, length)
        for row in rows:
            here, own = row_position(inputs, task, row) - task.position, scores[row % 4 * length :]
            end = max(min(here + 1, len(task.slots)), 0)
            own[: min(max(here + 1 - inputs.reach, 0), length)], own[end:length] = NO_KEYS, NO_KEYS
            top, totals[row % 4] = exponentiate(own, length, 1.0)
            store_one(sums, row_index(inputs, task, row), top + np.log(totals[row % 4]))
        _mix_four_rows(inputs, task, scores, length, mixed)
        for row in rows:
            to = row_index(inputs, task, row) * dim
            copy_row(mixed, row % 4 * dim, out, to, dim, 1 / totals[row % 4])


@kernel(forceinline=True)
def _score_four_rows(inputs: Inputs, task: Task, q: Array, scores: Array, length: int) -> None:
    dim = task.dim
    for key in range(len(task.slots)):
        prefetch_key(inputs, task, key + AHEAD, 0)
        at = key_index(inputs, task, key, 0)
        s0 = s1 = s2 = s3 = splat(0)
        for d in range(0, dim, LANES):
            k = load(inputs.kv, at + d)
            s0, s1 = s0 + load(q, d) * k, s1 + load(q, dim + d) * k
            s2, s3 = s2 + load(q, 2 * dim + d) * k, s3 + load(q, 3 * dim + d) * k
        store_one(scores, key, sum_of(s0))
        store_one(scores, length + key, sum_of(s1))
        store_one(scores, 2 * length + key, sum_of(s2))
        store_one(scores, 3 * length + key, sum_of(s3))


@kernel(forceinline=True)
def _mix_four_rows(inputs: Inputs, task: Task, weights: Array, length: int, out: Array) -> None:
    """weights @ values."""
    for d in range(0, task.dim, LANES):
        s0 = s1 = s2 = s3 = splat(0)
        for key in range(len(task.slots)):
            later = min(key + AHEAD, len(task.slots) - 1)
            prefetch(inputs.kv, key_index(inputs, task, later, 1) + d)
            v = load(inputs.kv, key_index(inputs, task, key, 1) + d)
            s0 = s0 + splat(load_one(weights, key)) * v
            s1 = s1 + splat(load_one(weights, length + key)) * v
            s2 = s2 + splat(load_one(weights, 2 * length + key)) * v
            s3 = s3 + splat(load_one(weights, 3 * length + key)) * v
        for row, sums in enumerate((s0, s1, s2, s3)):
            store(out, row * task.dim + d, sums)
