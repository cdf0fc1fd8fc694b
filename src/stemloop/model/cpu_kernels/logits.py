"""Logits and log-probs from a bf16 product on a CPU, where torch can only round it to bf16."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from stemloop.model.cpu_kernels.launch import Array, kernel, launch
from stemloop.model.cpu_kernels.simd import (
    LANES,
    copy_row,
    exponentiate,
    load,
    load_one,
    max_of,
    maximum,
    round_up,
    splat,
    store,
    store_one,
)

MARGIN = 6  # tokens this far below the top logit have under 0.25% each, and stay rounded
MAX_REFINED = 256  # in a row; only a flat distribution has more, and rounding averages out in it


def refine_logits(rounded: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """`rounded` as fp32, with the logits of each row's likely tokens computed again in fp32."""
    logits = torch.empty_like(rounded, dtype=torch.float32)
    launch(_refine, rounded, hidden, weight, logits)
    return logits


def cross_entropy_in_place(
    rounded: Tensor, hidden: Tensor, weight: Tensor, starts: Tensor, targets: Tensor, scale: float
) -> Tensor:
    """The log-probs of `targets`, of which row i has those from `starts[i]` to `starts[i + 1]`.

    Each row of `rounded` becomes its probabilities, less 1 at its first target.
    """
    logprobs = torch.empty(len(targets))
    launch(_cross_entropy, rounded, hidden, weight, starts, targets, scale, logprobs)
    return logprobs


@kernel(parallel=True)
def _cross_entropy(
    rounded: Array,
    hidden: Array,
    weight: Array,
    starts: Array,
    targets: Array,
    scale: float,
    logprobs: Array,
) -> None:
    for row in prange(len(rounded)):
        start, stop = starts[row], starts[row + 1]
        _softmax_row(
            rounded[row], hidden[row], weight, targets[start:stop], scale, logprobs[start:stop]
        )


@kernel()
def _softmax_row(
    rounded: Array, hidden: Array, weight: Array, targets: Array, scale: float, logprobs: Array
) -> None:
    values = np.empty(round_up(len(rounded), LANES), np.float32)
    _refine_row(rounded, hidden, weight, values[: len(rounded)])
    values[len(rounded) :] = -np.inf
    for i, target in enumerate(targets):
        logprobs[i] = values[target]
    top, total = exponentiate(values, len(values), scale)
    for i in range(len(targets)):
        logprobs[i] = (logprobs[i] - top) * scale
        logprobs[i] -= np.log(total)
    copy_row(values, 0, rounded, 0, len(rounded), 1 / total)
    store_one(rounded, targets[0], values[targets[0]] / total - 1)


@kernel(parallel=True)
def _refine(rounded: Array, hidden: Array, weight: Array, logits: Array) -> None:
    for row in prange(len(logits)):
        _refine_row(rounded[row], hidden[row], weight, logits[row])


@kernel(fastmath={"contract", "reassoc"})
def _refine_row(rounded: Array, hidden: Array, weight: Array, logits: Array) -> None:
    whole, tops = len(logits) // LANES * LANES, splat(-np.inf)
    for at in range(0, whole, LANES):
        store(logits, at, load(rounded, at))
        tops = maximum(tops, load(rounded, at))
    for token in range(whole, len(logits)):
        logits[token] = load_one(rounded, token)
    floor, refined = max_of(tops) - MARGIN, 0
    for at in range(0, len(logits), LANES):
        if refined < MAX_REFINED and (at == whole or max_of(load(rounded, at)) > floor):
            for token in range(at, min(at + LANES, len(logits))):
                if logits[token] > floor:
                    total = np.float32(0)
                    for d in range(len(hidden)):
                        total += load_one(hidden, d) * load_one(weight, token * len(hidden) + d)
                    logits[token], refined = total, refined + 1
