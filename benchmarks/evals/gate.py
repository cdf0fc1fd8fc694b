"""How often the gate passes, by simulation: `python -m benchmarks.evals.gate`.

Tasks come in clusters of very unequal sizes. Each cluster has its own difficulty, and each model
its own luck in each cluster. A plain percentile bootstrap over clusters is shown beside it.
"""

import argparse

import numpy as np

from stemloop.evals.paired_test import permutation_interval

KINDS = ("0/1", "skewed", "all or nothing", "rare collapse", "both collapse")
CLUSTERS = (3, 5, 8, 12, 17, 60)
GAINS = (0.1, 0.2, 0.4)


def differences(rng, kind, count, gain):
    """Candidate minus baseline on each task, whose expectation is `gain`, and its cluster."""
    sizes = np.ceil(rng.lognormal(1.3, 0.8, count)).astype(int)
    cluster = np.repeat(np.arange(count), sizes)
    ease = rng.uniform(0, 0.3, count)

    def scores(lift):
        if kind == "0/1":
            chance = ease + 0.3 * rng.beta(0.5, 0.5, count) + lift
            return (rng.random(len(cluster)) < chance[cluster]) * 1.0
        if kind == "skewed":
            luck = ease + rng.lognormal(-2.5, 1, count)
            return luck[cluster] + rng.lognormal(-2.5, 1, len(cluster)) + lift
        return (rng.random(count) < 0.3 + ease + lift)[cluster] * 1.0

    def collapses():
        return np.where(rng.random(count) < 0.1, -0.45, 0.05)

    if "collapse" in kind:
        # In "rare collapse" only the candidate collapses: the means are equal, the models are not.
        shift = collapses() - (collapses() if kind == "both collapse" else 0) + gain
        return shift[cluster] + rng.normal(0, 0.2, len(cluster)), cluster
    return scores(gain) - scores(0), cluster


def passes(values, cluster):
    found = permutation_interval(values, cluster.tolist())
    return bool(found and found[0] > 0)


def bootstrap_passes(rng, values, cluster):
    sums, sizes = np.bincount(cluster, values), np.bincount(cluster)
    drawn = rng.integers(0, len(sizes), (1000, len(sizes)))
    return np.quantile(sums[drawn].sum(1) / sizes[drawn].sum(1), 0.025) > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="with no gain; a quarter with one")
    trials = parser.parse_args().trials
    print("| outcomes | clusters | no gain | bootstrap, no gain |", *(f"+{g} |" for g in GAINS))
    print("|---" * (4 + len(GAINS)) + "|")
    for kind in KINDS:
        for count in CLUSTERS:
            rng = np.random.default_rng([KINDS.index(kind), count])
            equal = [differences(rng, kind, count, 0) for _ in range(trials)]
            rates = [[passes(*d) for d in equal], [bootstrap_passes(rng, *d) for d in equal]]
            for gain in GAINS:
                rates += [[passes(*differences(rng, kind, count, gain)) for _ in equal[::4]]]
            print(
                f"| {kind} | {count} |", *(f"{np.mean(rate):.1%} |" for rate in rates), flush=True
            )


if __name__ == "__main__":
    main()
