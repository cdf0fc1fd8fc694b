"""From rewards to advantages, and to each token's weight in the loss."""

import math
import statistics
from collections.abc import Hashable, Sequence

from stemloop.learner.config import AlgoConfig

STD_FLOOR = 1e-4


def is_flat(rewards: Sequence[float | None]) -> bool:
    """Whether a group has nothing to teach: its scored rewards differ by rounding at most."""
    known = [r for r in rewards if r is not None and math.isfinite(r)]
    return not known or math.isclose(min(known), max(known), rel_tol=1e-9, abs_tol=1e-12)


def below(rewards: Sequence[float]) -> float:
    """The training reward of a failed episode: strictly below its group's graded `rewards`.

    It is 0 if they are all positive. Otherwise the gap is as wide as their own scale.
    """
    lowest = min(rewards, default=1.0)
    if lowest > 0 and not is_flat([lowest, 0.0]):
        return 0.0
    return -1.0 if is_flat([*rewards, 0.0]) else lowest - max(map(abs, rewards))


def advantages(
    rewards: Sequence[float | None], groups: Sequence[Hashable], algo: AlgoConfig
) -> list[float | None]:
    """One per reward, in any order. A missing or non-finite reward stays out, and gets None."""
    known = {i: r for i, r in enumerate(rewards) if r is not None and math.isfinite(r)}
    members: dict[Hashable, dict[int, float]] = {}
    for i, reward in known.items():
        members.setdefault(groups[i], {})[i] = reward
    batch_std = statistics.stdev(known.values()) if len(known) > 1 else 0.0
    found: dict[int, float] = {}
    for group in members.values():
        values = list(group.values())
        if is_flat(values):
            found |= dict.fromkeys(group, 0.0)
            continue
        factor = len(values) / (len(values) - 1) if algo.baseline == "others" else 1.0
        if algo.scale != "none":
            factor /= (statistics.stdev(values) if algo.scale == "group" else batch_std) + STD_FLOOR
        mean = statistics.fmean(values)
        found |= {i: (reward - mean) * factor for i, reward in group.items()}
    return [found.get(i) for i in range(len(rewards))]


def overlong_penalty(length: int, limit: int, share: float) -> float:
    """0 until the last `share` of the limit, then falling evenly to -1."""
    ramp = limit * share
    return min((limit - ramp - length) / ramp, 0.0) if ramp else 0.0


def token_weights(lengths: Sequence[int], average: str, limit: int) -> list[float]:
    """The weight of one token of each reply, given all the step's unmasked replies.

    With the divisor in the weights, the loss is a plain sum, the same for any split of the batch.
    """
    if average == "reply":
        return [1 / (length * len(lengths)) for length in lengths]
    divisor = {"token": sum(lengths), "constant": limit * len(lengths), "none": len(lengths)}
    return [1 / divisor[average] for _ in lengths]
