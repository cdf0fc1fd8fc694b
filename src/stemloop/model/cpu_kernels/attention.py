"""Flash attention over a table of tiles, for the sampler and the learner. All sums are in fp32.

It reads each key from its slot. torch's kernels need a sequence's keys to be contiguous, and
gathering them costs as much as the attention itself.

A task is one tile for one key/value head. Its rows are the tile's queries times the query heads
that share that head. ../tiles.py describes the table, and has the reference.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from stemloop.model.cpu_kernels.attention_backward import attend_backward
from stemloop.model.cpu_kernels.attention_forward import attend_few_rows, attend_many_rows
from stemloop.model.cpu_kernels.attention_parts import Inputs
from stemloop.model.cpu_kernels.launch import Array, kernel, launch
from stemloop.model.cpu_kernels.simd import LANES, copy_row
from stemloop.model.layers.sinks import with_sinks
from stemloop.model.tiles import NO_KEYS, LayerSpec, Tiles


def cpu_attention(layer: LayerSpec, q: Tensor, kv: Tensor, tiles: Tiles) -> Tensor:
    """For a gradient, each query must have one part only."""
    if torch.is_grad_enabled() and (q.requires_grad or kv.requires_grad):
        out, logsumexps = _Attention.apply(q.contiguous(), kv, layer, tiles)  # type: ignore[no-untyped-call]
    else:
        out, logsumexps = _attend(layer, q, kv, tiles)
    return with_sinks(out, logsumexps, layer.sinks)


def _settings(layer: LayerSpec, tiles: Tiles) -> tuple[Any, ...]:
    return *tiles, layer.scale, layer.softcap or 0.0, layer.reach


def _attend(layer: LayerSpec, q: Tensor, kv: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    out, logsumexps = q.new_empty(q.shape), torch.empty(q.shape[:2])
    launch(_forward, out, logsumexps, q, kv, *_settings(layer, tiles), torch.get_num_threads())
    return out, logsumexps


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, layer: LayerSpec, tiles: Tiles
    ) -> tuple[Tensor, Tensor]:
        out, logsumexps = _attend(layer, q, kv, tiles)
        ctx.save_for_backward(out, logsumexps, q, kv)
        ctx.layer, ctx.tiles = layer, tiles
        return out, logsumexps

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        *_, q, kv = saved = ctx.saved_tensors
        # Threads that work on different heads share a copy, so that many threads need few copies.
        threads, heads = torch.get_num_threads(), kv.shape[2]
        copies = min(threads // math.gcd(threads, heads), max(threads // heads, 4))
        grad_q, grad_kv = torch.empty_like(q), torch.zeros(copies, *kv.shape)
        settings = _settings(ctx.layer, ctx.tiles)
        launch(_backward, grad_q, grad_kv, grad, grad_sums, *saved, *settings)
        return grad_q, grad_kv.sum(0), None, None


@kernel(parallel=True)
def _forward(
    out: Array,
    logsumexps: Array,
    q: Array,
    kv: Array,
    table: Array,
    key_slots: Array,
    positions: Array,
    scale: float,
    cap: float,
    reach: int,
    threads: int,
) -> None:
    bounds, outputs, sums = _prepare(q, kv, table, positions, threads)
    for thread in prange(threads):
        inputs = Inputs(q, kv, key_slots, positions, scale, cap, reach)
        for task in range(bounds[thread], bounds[thread + 1]):
            _run_task(inputs, table[task // kv.shape[2]], task % kv.shape[2], outputs, sums)
    for query in prange(len(q)):
        _merge(outputs, sums, query, out[query], logsumexps[query])


@kernel(parallel=True)
def _backward(
    grad_q: Array,
    grad_kv: Array,  # [copies, *kv.shape], so that no two threads add to one number
    grad: Array,
    grad_sums: Array,
    out: Array,
    logsumexps: Array,
    q: Array,
    kv: Array,
    table: Array,
    key_slots: Array,
    positions: Array,
    scale: float,
    cap: float,
    reach: int,
) -> None:
    bounds, heads = _share_tasks(q, kv, table, positions, len(grad_kv)), kv.shape[2]
    for item in prange(len(grad_kv) * heads):
        inputs = Inputs(q, kv, key_slots, positions, scale, cap, reach)
        copy, head = divmod(int(np.intp(item)), heads)
        for task in range(bounds[copy], bounds[copy + 1]):
            if task % heads == head:
                tile, own = table[task // heads], grad_kv[copy]
                attend_backward(inputs, tile, head, grad, grad_sums, out, logsumexps, grad_q, own)


@kernel()
def _run_task(inputs: Inputs, tile: Array, head: int, outputs: Array, sums: Array) -> None:
    _, heads, dim = inputs.q.shape
    rows, part = tile[1] * heads // inputs.kv.shape[2], tile[5]
    if rows <= LANES // 4 and dim % LANES == 0 and not inputs.cap:
        attend_few_rows(inputs, tile, head, outputs[part], sums[part])
    else:
        attend_many_rows(inputs, tile, head, outputs[part], sums[part])


@kernel()
def _share_tasks(q: Array, kv: Array, table: Array, positions: Array, threads: int) -> Array:
    """Where each thread's range of tasks starts, so that all have about the same work."""
    heads, costs = kv.shape[2], np.zeros(len(table) * kv.shape[2] + 1)
    for task in range(len(costs) - 1):
        first, queries, _, keys, key_position, _ = table[task // heads]
        keys = min(keys, max(positions[first + queries - 1] + 1 - key_position, 0))
        costs[task + 1] = costs[task] + (queries * q.shape[1] // heads + 4) * (keys + 24)
    bounds, task = np.full(threads + 1, len(costs) - 1), 0
    for thread in range(threads):
        while costs[task] + costs[min(task + 1, len(costs) - 1)] < 2 * costs[-1] * thread / threads:
            task += 1
        bounds[thread] = task
    return bounds


@kernel()
def _prepare(
    q: Array, kv: Array, table: Array, positions: Array, threads: int
) -> tuple[Array, Array, Array]:
    """The threads' tasks, and room for each part's output and log-sum-exp."""
    (queries, heads, dim), parts = q.shape, 0
    for tile in table:
        parts = max(parts, tile[5] + 1)
    outputs = np.empty((parts, queries, heads, dim), np.float32)
    sums = np.full((parts, queries, heads), NO_KEYS, np.float32)
    return _share_tasks(q, kv, table, positions, threads), outputs, sums


@kernel()
def _merge(outputs: Array, sums: Array, query: int, out: Array, logsumexps: Array) -> None:
    heads, dim = out.shape
    for head in range(heads):
        top, total, first = np.float32(NO_KEYS), np.float32(0), 0
        for part in range(len(sums)):
            if sums[part, query, head] > top or np.isnan(sums[part, query, head]):
                top, first = sums[part, query, head], part
        merged = outputs[first, query, head]
        for part in range(len(sums)):
            if part != first and sums[part, query, head] > NO_KEYS:  # or its output is not set
                weight, own = np.exp(sums[part, query, head] - top), outputs[part, query, head]
                total += weight
                for d in range(dim):
                    merged[d] += weight * own[d]
        logsumexps[head] = top + np.log1p(total)
        copy_row(merged, 0, out, head * dim, dim, float(1 / (1 + total)))
