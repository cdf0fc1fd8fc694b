"""fp32 logits from a bf16 product on a CPU, where torch can only round the result to bf16."""

import numpy as np
from numba import prange
from torch import Tensor

from stemloop.model.simd import Array, as_array, kernel, torch_threads, widen

BLOCK = 64  # tokens
MARGIN = 6  # tokens this far below the top logit have under 0.25% each, and stay rounded
MAX_REFINED = 256  # in a row; only a flat distribution has more, and rounding averages out in it


def refine_logits(rounded: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """`rounded` as fp32, with the logits of each row's likely tokens computed again in fp32."""
    logits = rounded.float()
    arrays = [as_array(x.detach().contiguous()) for x in (logits, hidden, weight)]
    with torch_threads():
        _refine(*arrays, logits.amax(-1).numpy() - np.float32(MARGIN))
    return logits


@kernel(parallel=True, fastmath={"contract", "reassoc"})
def _refine(logits: Array, hidden: Array, weight: Array, floors: Array) -> None:
    for row in prange(len(logits)):
        refined = 0
        for start in range(0, logits.shape[1], BLOCK):
            block, likely = logits[row, start : start + BLOCK], 0
            for i in range(len(block)):
                likely += block[i] > floors[row]
            for i in range(len(block) if likely and refined < MAX_REFINED else 0):
                if block[i] > floors[row]:
                    total = np.float32(0)
                    for d in range(hidden.shape[1]):
                        total += widen(hidden[row, d]) * widen(weight[start + i, d])
                    block[i], refined = total, refined + 1
