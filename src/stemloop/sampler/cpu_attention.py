"""The sampler's attention on a CPU: flash attention in numba, which reads keys from their slots.

torch's kernels need each sequence's keys to be contiguous, and gathering them costs as much as the
attention itself. Each lane of a vector is one query head of one token. All sums are in fp32.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from stemloop.model.simd import (
    LANES,
    Array,
    as_array,
    exp,
    kernel,
    load,
    maximum,
    prefetch,
    splat,
    store,
    torch_threads,
    widen,
)
from stemloop.model.tree_attention import LayerSpec
from stemloop.sampler.attention import NO_KEYS, Batch

KEY_BLOCK = 32  # keys that are widened to fp32 at a time, and stay in the L1 cache


def cpu_attention(layer: LayerSpec, q: Tensor, kv: Tensor, batch: Batch) -> Tensor:
    plan = batch.tiles.numpy(), batch.key_slots.numpy(), batch.positions.numpy()
    settings = layer.scale, layer.softcap or 0.0, layer.reach
    with torch_threads() as threads:
        out = _attention(as_array(q.contiguous()), as_array(kv), *plan, *settings, threads)
    return torch.from_numpy(out).to(q.dtype)


@kernel(parallel=True)
def _attention(
    q: Array,
    kv: Array,
    tiles: Array,
    key_slots: Array,
    positions: Array,
    scale: float,
    cap: float,
    reach: int,
    threads: int,
) -> Array:
    outputs, logsumexps, tasks = _prepare(q, len(kv), tiles, threads)
    for thread in prange(threads):
        for task in range(tasks[thread], tasks[thread + 1]):
            tile, head = tiles[task // len(kv)], task % len(kv)
            part = outputs[tile[5]], logsumexps[tile[5]]
            _attend(q, kv, head, tile, key_slots, positions, scale, cap, reach, part)
    out = np.empty(q.shape, np.float32)
    for query in prange(len(q)):
        _merge(outputs, logsumexps, query, out[query])
    return out


@kernel()
def _prepare(q: Array, kv_heads: int, tiles: Array, threads: int) -> tuple[Array, Array, Array]:
    """Room for the parts' results, and each thread's range of (tile, head) tasks, by their cost."""
    (queries, heads, dim), parts, costs = q.shape, 0, np.zeros(len(tiles) * kv_heads + 1)
    for task in range(len(costs) - 1):
        _, count, _, keys, _, part = tiles[task // kv_heads]
        vectors = -(-count * heads // kv_heads // LANES)
        costs[task + 1], parts = costs[task] + (vectors + 0.5) * (keys + 16), max(parts, part + 1)
    tasks = np.full(threads + 1, len(costs) - 1)
    for thread in range(threads):
        tasks[thread] = np.abs(costs - costs[-1] * thread / threads).argmin()
    logsumexps = np.full((parts, queries, heads), NO_KEYS, np.float32)
    return np.empty((parts, queries, heads, dim), np.float32), logsumexps, tasks


@kernel()
def _attend(
    q: Array,
    kv: Array,
    head: int,
    tile: Array,
    key_slots: Array,
    positions: Array,
    scale: float,
    cap: float,
    reach: int,
    part: tuple[Array, Array],
) -> None:
    """One tile for one key/value head, with an online softmax over blocks of keys."""
    first_query, queries, first_key, keys, key_position, _ = tile
    group, dim = q.shape[1] // len(kv), q.shape[2]
    vectors, width = -(-queries * group // LANES), -(-dim // 8) * 8
    q_t, out_t = _aligned(vectors, width * LANES), _aligned(vectors, width * LANES)
    state = _aligned(vectors, 3 * LANES)  # each lane's position, top score and sum of weights
    block, scores = _aligned(2, KEY_BLOCK * width), _aligned(1, KEY_BLOCK * LANES)[0]
    earliest, latest = positions[first_query], positions[first_query]
    for row in range(queries * group):
        query, vector, lane = first_query + row // group, row // LANES, row % LANES
        for d in range(dim):
            q_t[vector, d * LANES + lane] = widen(q[query, head * group + row % group, d]) * scale
        state[vector, lane], state[vector, LANES + lane] = positions[query], NO_KEYS / 2
        earliest, latest = min(earliest, positions[query]), max(latest, positions[query])
    end = min(keys, latest + 1 - key_position)
    for start in range(max(earliest + 1 - reach - key_position, 0), end, KEY_BLOCK):
        count, position = min(KEY_BLOCK, end - start), key_position + start
        _gather(block, kv[head], key_slots[first_key + start : first_key + end], width)
        masked = position + count - 1 > earliest or latest - position >= reach
        for vector in range(vectors):
            _multiply(scores, block[0], count, width, q_t[vector], dim, 1, splat(0))
            if cap:
                _soft_cap(scores, count, cap)
            if masked:
                _mask(scores, count, load(state[vector], 0) - splat(position), reach)
            decay = _softmax(scores, count, state[vector])
            _multiply(out_t[vector], block[1], dim, 1, scores, count, width, decay)
    outputs, logsumexps = part
    for row in range(queries * group):
        query, vector, lane = first_query + row // group, row // LANES, row % LANES
        own, total = head * group + row % group, state[vector, 2 * LANES + lane]
        if total:
            logsumexps[query, own] = state[vector, LANES + lane] + np.log(total)
            for d in range(dim):
                outputs[query, own, d] = out_t[vector, d * LANES + lane] * (1 / total)


@kernel()
def _gather(block: Array, kv: Array, slots: Array, width: int) -> None:
    """Widen the first slots' keys and values into `block`, and prefetch the next block's."""
    dim = kv.shape[2]
    for key in range(min(KEY_BLOCK, len(slots))):
        if key + KEY_BLOCK < len(slots):
            for d in range(0, 2 * dim, 64 // kv.itemsize):
                prefetch(kv, slots[key + KEY_BLOCK] * 2 * dim + d)
        for half in range(2):
            at = (slots[key] * 2 + half) * dim
            for d in range(0, dim - LANES + 1, LANES):
                store(block, (half * KEY_BLOCK + key) * width + d, load(kv, at + d))
            for d in range(dim - dim % LANES, dim):
                block[half, key * width + d] = widen(kv[slots[key], half, d])


@kernel()
def _aligned(rows: int, columns: int) -> Array:
    """Zeros that start on a cache line, since a vector that spans two takes two loads."""
    memory = np.zeros(rows * columns + 16, np.float32)
    skip = np.intp(-memory.ctypes.data % 64 // 4)
    return memory[skip : skip + rows * columns].reshape(rows, columns)


@kernel()
def _multiply(
    c: Array, a: Array, rows: int, row_step: int, b: Array, inner: int, step: int, decay: object
) -> None:
    """c = decay * c + a @ b, where each row of b and c is a vector. It takes eight rows at once."""
    for row in range(0, rows, 8):
        at = row * LANES
        c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = splat(0)
        for k in range(inner):
            vector, i = load(b, k * LANES), row * row_step + k * step
            c0 = c0 + splat(a[np.uintp(i)]) * vector
            c1 = c1 + splat(a[np.uintp(i + row_step)]) * vector
            c2 = c2 + splat(a[np.uintp(i + 2 * row_step)]) * vector
            c3 = c3 + splat(a[np.uintp(i + 3 * row_step)]) * vector
            c4 = c4 + splat(a[np.uintp(i + 4 * row_step)]) * vector
            c5 = c5 + splat(a[np.uintp(i + 5 * row_step)]) * vector
            c6 = c6 + splat(a[np.uintp(i + 6 * row_step)]) * vector
            c7 = c7 + splat(a[np.uintp(i + 7 * row_step)]) * vector
        for total in (c0, c1, c2, c3, c4, c5, c6, c7):
            store(c, at, load(c, at) * decay + total)
            at += LANES


@kernel()
def _soft_cap(scores: Array, count: int, cap: float) -> None:
    zero, one = splat(0), splat(1)
    for at in range(0, count * LANES, LANES):
        doubled = zero - maximum(load(scores, at) * splat(-2 / cap), splat(-80))
        store(scores, at, splat(cap) * (one - splat(2) / (exp(doubled) + one)))  # cap * tanh


@kernel()
def _mask(scores: Array, count: int, behind: object, reach: int) -> None:
    """Hide the keys after a query or outside its window. The first key is `behind` the query."""
    for at in range(0, count * LANES, LANES):
        outside = maximum(maximum(splat(0) - behind, behind - splat(reach - 1)), splat(0))
        store(scores, at, load(scores, at) + outside * splat(NO_KEYS))
        behind = behind - splat(1)


@kernel()
def _softmax(scores: Array, count: int, state: Array) -> object:
    """Turn scores into weights, and return the factor by which the earlier weights shrink."""
    top = before = load(state, LANES)
    for at in range(0, count * LANES, LANES):
        top = maximum(top, load(scores, at))
    decay = exp(before - top)
    total = load(state, 2 * LANES) * decay
    for at in range(0, count * LANES, LANES):
        weight = exp(load(scores, at) - top)
        store(scores, at, weight)
        total = total + weight
    store(state, LANES, top)
    store(state, 2 * LANES, total)
    return decay


@kernel()
def _merge(outputs: Array, logsumexps: Array, query: int, out: Array) -> None:
    out[:] = 0
    for head in range(len(out)):
        top, total = np.float32(NO_KEYS), np.float32(0)
        for part in range(len(outputs)):
            top = max(top, logsumexps[part, query, head])
        for part in range(len(outputs)):
            total += np.exp(logsumexps[part, query, head] - top)
        for part in range(len(outputs)):
            weight = np.exp(logsumexps[part, query, head] - top) / total
            if weight:  # a part that the query lacks is not initialised
                for d in range(out.shape[1]):
                    out[head, d] += weight * outputs[part, query, head, d]
