"""Confidence intervals for the mean of clustered values."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def confidence_interval(
    values: Sequence[float], clusters: Sequence[Hashable]
) -> tuple[float, float] | None:
    """A 95% confidence interval of the mean, or None with fewer than two clusters.

    Values from 0 to 1 get Wilson's interval at their effective sample size. Others get Student's.
    """
    from scipy.special import stdtrit

    sums, sizes = cluster_totals(values, clusters)
    if len(sizes) < 2:
        return None
    mean, error = float(sums.sum() / sizes.sum()), standard_error(sums, sizes)
    effective_clusters = float(sizes.sum() ** 2 / (sizes**2).sum())
    t = float(stdtrit(max(effective_clusters - 1, 1), 0.975))
    distinct = set(values)
    if distinct in ({0}, {1}):  # no variance, so each cluster counts as one draw
        return _wilson(mean, effective_clusters, 1.96)
    if min(distinct) < 0 or max(distinct) > 1:
        return mean - t * error, mean + t * error
    effective_n = mean * (1 - mean) / error**2 if error else math.inf
    return _wilson(mean, min(effective_n, len(values)) if distinct == {0, 1} else effective_n, t)


def cluster_totals(values: Sequence[float], clusters: Sequence[Hashable]) -> tuple[Floats, Floats]:
    """Each cluster's sum and size."""
    numbers: dict[Hashable, int] = {}
    index = np.array([numbers.setdefault(c, len(numbers)) for c in clusters], dtype=np.intp)
    sums = np.bincount(index, np.asarray(values, dtype=np.float64))
    return sums.astype(np.float64), np.bincount(index).astype(np.float64)


def standard_error(sums: Floats, sizes: Floats) -> float:
    """The cluster-robust standard error of the mean, with the CR2 correction for large clusters."""
    n = sizes.sum()
    residuals = sums - sizes * sums.sum() / n
    return float(np.sqrt((residuals**2 / (1 - sizes / n)).sum()) / n)


def _wilson(mean: float, n: float, t: float) -> tuple[float, float]:
    if not n:
        return 0.0, 1.0
    shrink = t * t / n
    centre = (mean + shrink / 2) / (1 + shrink)
    half = math.sqrt(shrink * mean * (1 - mean) + shrink * shrink / 4) / (1 + shrink)
    return min(max(centre - half, 0.0), mean), max(min(centre + half, 1.0), mean)
