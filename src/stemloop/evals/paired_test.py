"""The gate's test: is the mean of paired differences above some value?

If two models are equal, swapping their results in a whole cluster changes nothing. So the observed
difference is ranked among those of all such swaps, which is exact whatever the clusters' number,
sizes and shape. The values that this test accepts lie between two quantiles of the means of the
subsets of clusters (Hartigan's typical values), so the interval needs no search.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from stemloop.utils.stats import Floats, cluster_totals, standard_error

TAIL = 0.025
MIN_CLUSTERS = 5  # four equal coins all land one way more often than 1 time in 20
SUBSETS = 2**13  # all are tried where there are no more than this
MAX_GROUPS = 1024  # more clusters are swapped in groups, which is still exact
REACH = 1.96 + 0.84  # standard errors between the truth and the bar, for 80% power


def bounds(
    differences: Sequence[float], clusters: Sequence[Hashable]
) -> tuple[float, float] | None:
    """A 95% interval of the mean difference, or None with too few clusters."""
    sums, sizes = cluster_totals(differences, clusters)
    if len(sizes) < MIN_CLUSTERS:
        return None
    if len(sizes) > MAX_GROUPS:
        sums, sizes = (_merged(column) for column in (sums, sizes))
    chosen = _subsets(len(sizes))
    means = np.sort(np.einsum("sg,g->s", chosen, sums) / np.einsum("sg,g->s", chosen, sizes))
    rank = max(int(TAIL * (len(means) + 1)), 1)
    # Rounded, so that 0.1 + 0.2 - 0.3 is no gain.
    return round(float(means[rank - 1]), 10) + 0.0, round(float(means[-rank]), 10) + 0.0


def unseen(clusters: int) -> float:
    """The share of clusters that could be of a kind which a sample of this size has missed."""
    return 1 - math.pow(TAIL, 1 / clusters)


def more_tasks(
    differences: Sequence[float], clusters: Sequence[Hashable], bar: float, spread: float
) -> int | None:
    """About how many more would give a verdict 4 times in 5, if the observed difference is true.

    They must come in new clusters like the present ones. None if the difference is at the bar.
    """
    sums, sizes = cluster_totals(differences, clusters)
    count, difference = len(sizes), float(sums.sum() / sizes.sum())
    if (gap := abs(difference - bar)) < 1e-9:
        return None
    error = standard_error(sums, sizes) if count > 1 else 0.0
    # A swap only tells where the models differ, and it takes a handful of such clusters.
    differing = np.count_nonzero(np.abs(sums - bar * sizes) > 1e-9)
    needed = max(count * (REACH * error / gap) ** 2 + 3, count * 6 / max(int(differing), 1))
    if bar < 0 and difference > bar:
        room = gap - unseen(math.ceil(needed)) * spread
        while room < REACH * error * math.sqrt(count / needed):
            needed *= 1.1
            room = gap - unseen(math.ceil(needed)) * spread
    return math.ceil(max(math.ceil(needed) - count, 1) * float(sizes.mean()))


def _merged(column: Floats) -> Floats:
    return np.bincount(np.arange(len(column)) % MAX_GROUPS, column).astype(np.float64)


def _subsets(count: int) -> np.ndarray:
    """[subsets, clusters], true where a cluster is in. None is empty."""
    if 2**count <= SUBSETS:
        return np.asarray(np.arange(1, 2**count)[:, None] >> np.arange(count) & 1, dtype=bool)
    chosen = np.random.default_rng(0).integers(0, 2, (SUBSETS - 1, count), dtype=bool)
    return np.asarray(chosen[chosen.any(axis=1)])
