"""The sampler's attention on a GPU: flash attention in Triton, which reads keys from their slots.

torch's own kernels need a sequence's keys to be contiguous or in large pages. Decoding is bound by
reading the keys, so gathering them first would triple its cost.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stemloop.model.compiled import compiled
from stemloop.model.tiles import MAX_PARTS, NO_KEYS, LayerSpec, Tiles, merge_parts
from stemloop.sampler.batch import TILE_ROWS


def cuda_attention(layer: LayerSpec, q: Tensor, kv: Tensor, tiles: Tiles) -> Tensor:
    outputs = q.new_empty(len(q), MAX_PARTS, *q.shape[1:], dtype=torch.float32)
    logsumexps = torch.full_like(outputs[..., 0], NO_KEYS)
    arguments = q.contiguous(), kv, *tiles, outputs, logsumexps, layer.scale, layer.reach
    with torch.cuda.device_of(q):
        grid = len(tiles.table), kv.shape[2]
        attend_tile[grid](*arguments, **constants(layer, q, kv.shape[2]), num_stages=2)
    merged: Tensor = compiled(merge_parts)(outputs, logsumexps, q.dtype, layer.sinks)
    return merged


def constants(layer: LayerSpec, q: Tensor, kv_heads: int) -> dict[str, Any]:
    """The sizes that the kernel is compiled for. Its blocks are powers of two, from 16 up."""
    _, heads, dim = q.shape
    width = max(triton.next_power_of_2(dim), 16)
    return {
        "CAP": layer.softcap or 0.0,
        "NO_KEYS": NO_KEYS,
        "PARTS": MAX_PARTS,
        "HEADS": heads,
        "GROUP": heads // kv_heads,
        "DIM": dim,
        "WIDTH": width,
        "ROWS": max(TILE_ROWS["cuda"], triton.next_power_of_2(heads // kv_heads)),
        "KEYS": 64 if width * q.element_size() <= 256 else 16,  # to fit in shared memory
    }


@triton.jit(do_not_specialize=["reach"])  # type: ignore[untyped-decorator]
def attend_tile(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    q,
    kv,
    table,
    key_slots,
    positions,
    outputs,
    logsumexps,
    scale,
    reach,
    CAP: tl.constexpr,
    NO_KEYS: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One tile for one key/value head. A row is one query head of one token."""
    tile, kv_head = table + 6 * tl.program_id(0), tl.program_id(1)
    queries = tl.load(tile + 1)
    if queries > 0:  # a CUDA graph's table ends in empty tiles
        first_key, keys, key_position = tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
        row, d = tl.arange(0, ROWS), tl.arange(0, WIDTH)
        is_row, is_d = row < queries * GROUP, d < DIM
        query = tl.load(tile) + tl.minimum(row // GROUP, queries - 1)
        head = kv_head * GROUP + row % GROUP
        position = tl.load(positions + query).to(tl.int32) - key_position
        own_q = tl.load(q + (query * HEADS + head)[:, None] * DIM + d[None, :], is_d[None, :], 0.0)

        top = tl.full([ROWS], NO_KEYS / 2, tl.float32)
        total, out = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
        end = tl.minimum(keys, tl.max(position) + 1)
        for start in range(tl.maximum(tl.min(position) + 1 - reach, 0), end, KEYS):
            key = start + tl.arange(0, KEYS)
            is_key = key < end
            slot = tl.load(key_slots + first_key + key, is_key, 0).to(tl.int64)
            at = kv + (slot * (2 * HEADS // GROUP) + kv_head)[:, None] * DIM + d[None, :]
            k = tl.load(at, is_key[:, None] & is_d[None, :], 0.0)
            v = tl.load(at + HEADS // GROUP * DIM, is_key[:, None] & is_d[None, :], 0.0)
            scores = tl.dot(own_q, tl.trans(k), input_precision="ieee") * scale
            if CAP > 0:
                scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)  # CAP * tanh
            behind = position[:, None] - key[None, :]
            scores = tl.where(is_key[None, :] & (behind >= 0) & (behind < reach), scores, NO_KEYS)
            new_top = tl.maximum(top, tl.max(scores, 1))
            decay, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
            top, total = new_top, total * decay + tl.sum(weights, 1)
            out = out * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")

        total = tl.maximum(total, 1e-30)  # it is 0 for a row that saw no key
        place = (query.to(tl.int64) * PARTS + tl.load(tile + 5)) * HEADS + head
        tl.store(logsumexps + place, top + tl.log(total), is_row)
        results = outputs + place[:, None] * DIM + d[None, :]
        tl.store(results, out / total[:, None], is_row[:, None] & is_d[None, :])
