"""A linear layer and its adapter as one kernel, for sampling.

A decoding pass has few rows. There a call to oneDNN costs about as much as its product, and the
adapter would take two more calls.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional as F

from stemloop.model.cpu_kernels.launch import Array, kernel, launch
from stemloop.model.cpu_kernels.products import MULTIPLIES_PAIRS, ROWS, multiply_rows, per_lane
from stemloop.model.cpu_kernels.simd import FEATURES, LANES, round_up, scratch, store

ROW_BLOCK = 128  # rows that stay in the L2 cache while the panels pass


def is_fast(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies the dtype as fast here as in oneDNN."""
    return MULTIPLIES_PAIRS if dtype == torch.bfloat16 else "+avx2" in FEATURES


class PanelLinear:
    """`x @ weight.T + x @ a.T @ b.T`, computed as `[x, x @ a.T] @ [weight, b].T`."""

    def __init__(self, weight: Tensor, a: Tensor | None = None, b: Tensor | None = None) -> None:
        self.width = len(weight)
        self.a = _panels(weight[:0] if a is None else a)
        self.weight = _panels(*([weight] if b is None else [weight, b]))

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        out = x.new_empty(len(x), len(self.weight) * LANES, dtype=dtype)
        launch(_linear, x, self.a, self.weight, out, torch.get_num_threads())
        return out if out.shape[1] == self.width else out[:, : self.width]


def _panels(*parts: Tensor) -> Tensor:
    """[out / LANES, in, LANES] of matrices side by side, padded and laid out as in products.py."""
    words = [_as_words(part).unflatten(0, (-1, LANES)).mT for part in parts]
    return torch.cat(words, 1).contiguous().view(parts[0].dtype)


def _as_words(matrix: Tensor) -> Tensor:
    padding = 0, matrix.shape[1] % 2, 0, -len(matrix) % LANES
    return (F.pad(matrix, padding) if any(padding) else matrix.contiguous()).view(torch.int32)


@kernel(parallel=True)
def _linear(x: Array, a: Array, weight: Array, out: Array, threads: int) -> None:
    blocks = -(-len(x) // ROW_BLOCK)
    pieces = threads // np.gcd(blocks, threads)  # of the columns, so that threads get equal work
    for task in prange(blocks * pieces):
        _run_task(x, a, weight, out, int(np.intp(task)), blocks, pieces)


@kernel()
def _run_task(
    x: Array, a: Array, weight: Array, out: Array, task: int, blocks: int, pieces: int
) -> None:
    (block, piece), size = divmod(task, pieces), round_up(-(-len(x) // blocks), ROWS)
    x, out = x[block * size : (block + 1) * size], out[block * size : (block + 1) * size]
    start = round_up(x.shape[1], 2)  # of x @ a.T; an odd number of cache lines spreads the rows
    rows, stride = round_up(len(x), ROWS), round_up(start + len(a) * LANES, 64) + 32
    inputs = scratch(rows * stride, x.dtype)[: rows * stride].reshape(rows, stride)
    for row in range(len(x)):
        source, target = x[row], inputs[row]
        for d in range(len(source)):
            target[d] = source[d]
    _multiply(inputs, a, inputs, start)
    first, end = len(weight) * piece // pieces, len(weight) * (piece + 1) // pieces
    _multiply(inputs, weight[first:end], out, first * LANES)


@kernel()
def _multiply(x: Array, panels: Array, out: Array, column: int) -> None:
    """Write x times the panels to `out`, from `column` on."""
    (count, inner), stride = panels.shape[:2], x.shape[1]
    inner, pace = inner * per_lane(x), -(-LANES * ROWS // max(len(x), 1))
    for panel in range(count):
        at = panel * inner * LANES
        for start in range(0, len(x), ROWS):
            # Each group of rows fetches its share of the next panel, so memory is never idle.
            ahead, row = at + inner * (LANES + start // ROWS * pace), start
            for sums in multiply_rows(
                x, row * stride, stride, 1, panels, at, LANES, inner, ahead, pace
            ):
                if row < len(out):
                    store(out, row * out.shape[1] + column + panel * LANES, sums)
                row += 1
