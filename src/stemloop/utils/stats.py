"""Intervals of a mean over values that come in clusters."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def confidence_interval(
    values: Sequence[float], clusters: Sequence[Hashable]
) -> tuple[float, float] | None:
    """A 95% interval of the mean, or None with fewer than two clusters.

    Values between 0 and 1 get Wilson's interval, at the sample size that their spread is worth.
    Others get Student's.
    """
    from scipy.special import stdtrit

    sums, sizes = cluster_totals(values, clusters)
    if len(sizes) < 2:
        return None
    mean, error = float(sums.sum() / sizes.sum()), standard_error(sums, sizes)
    even = float(sizes.sum() ** 2 / (sizes**2).sum())  # as many equal clusters are worth as much
    t = float(stdtrit(max(even - 1, 1), 0.975))
    distinct = set(values)
    if distinct in ({0}, {1}):  # no spread to go by, so a cluster counts as one draw
        return _wilson(mean, even, 1.96)
    if min(distinct) < 0 or max(distinct) > 1:
        return mean - t * error, mean + t * error
    worth = mean * (1 - mean) / error**2 if error else math.inf
    return _wilson(mean, min(worth, len(values)) if distinct == {0, 1} else worth, t)


def cluster_totals(values: Sequence[float], clusters: Sequence[Hashable]) -> tuple[Floats, Floats]:
    """Each cluster's sum and size."""
    numbers: dict[Hashable, int] = {}
    index = np.array([numbers.setdefault(c, len(numbers)) for c in clusters], dtype=np.intp)
    sums = np.bincount(index, np.asarray(values, dtype=np.float64))
    return sums.astype(np.float64), np.bincount(index).astype(np.float64)


def standard_error(sums: Floats, sizes: Floats) -> float:
    """Of the mean. A large cluster pulls the mean its way, so its residual is scaled up (CR2)."""
    n = sizes.sum()
    residuals = sums - sizes * sums.sum() / n
    return float(np.sqrt((residuals**2 / (1 - sizes / n)).sum()) / n)


def _wilson(mean: float, n: float, t: float) -> tuple[float, float]:
    if not n:
        return 0.0, 1.0
    pull = t * t / n
    centre = (mean + pull / 2) / (1 + pull)
    half = math.sqrt(pull * mean * (1 - mean) + pull * pull / 4) / (1 + pull)
    return min(max(centre - half, 0.0), mean), max(min(centre + half, 1.0), mean)
