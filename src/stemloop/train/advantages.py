"""From rewards to advantages, and to each token's weight in the loss."""

import math
import statistics
from collections.abc import Hashable, Sequence

from stemloop.learner.config import AlgoConfig

STD_EPS = 1e-4


def are_all_equal(rewards: Sequence[float | None]) -> bool:
    """Whether the rewards that are present and finite differ by rounding at most."""
    known = [r for r in rewards if r is not None and math.isfinite(r)]
    return not known or math.isclose(min(known), max(known), rel_tol=1e-9, abs_tol=1e-12)


def reward_below(rewards: Sequence[float]) -> float:
    """The training reward of a failed episode: strictly below its group's graded `rewards`.

    It is 0 if they are all positive. Otherwise it is below the lowest by their largest magnitude.
    """
    lowest = min(rewards, default=1.0)
    if lowest > 0 and not are_all_equal([lowest, 0.0]):
        return 0.0
    return -1.0 if are_all_equal([*rewards, 0.0]) else lowest - max(map(abs, rewards))


def advantages(
    rewards: Sequence[float | None], groups: Sequence[Hashable], algo: AlgoConfig
) -> list[float | None]:
    """Each reward minus its group's baseline, scaled as `algo.scale` says.

    `groups` names each reward's group. A missing or non-finite reward is left out, and gets None.
    """
    known = {i: r for i, r in enumerate(rewards) if r is not None and math.isfinite(r)}
    members: dict[Hashable, dict[int, float]] = {}
    for i, reward in known.items():
        members.setdefault(groups[i], {})[i] = reward
    batch_std = statistics.stdev(known.values()) if len(known) > 1 else 0.0
    result: dict[int, float] = {}
    for group in members.values():
        values = list(group.values())
        if are_all_equal(values):
            result |= dict.fromkeys(group, 0.0)
            continue
        factor = len(values) / (len(values) - 1) if algo.baseline == "others" else 1.0
        if algo.scale != "none":
            factor /= (statistics.stdev(values) if algo.scale == "group" else batch_std) + STD_EPS
        mean = statistics.fmean(values)
        result |= {i: (reward - mean) * factor for i, reward in group.items()}
    return [result.get(i) for i in range(len(rewards))]


def overlong_penalty(length: int, limit: int, share: float) -> float:
    """DAPO's soft length penalty: it falls from 0 to -1 over the last `share` of the limit."""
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
