import random

import pytest

from stemloop.model.prefix_tree import split


@pytest.mark.parametrize("seed", range(200))
def test_packs_hold_each_prefix_once_and_rebuild_every_sequence(seed):
    rng = random.Random(seed)
    rows = [rng.choices(range(3), k=rng.randint(1, 9)) for _ in range(rng.randint(1, 25))]
    budget = rng.choice([1, 2, 5, 12, 1000])
    stems, rebuilt, nodes = [], {}, 0
    for pack in split(rows, budget):
        stems = [stem for stem in stems if stem.depth < pack.depth]
        context = [token for stem in stems for token in stem.tokens]
        assert len(context) == pack.depth
        assert len(pack.tokens) <= budget or len(set(pack.positions)) == len(pack.tokens)
        for path in pack.paths.values():
            for k, i in enumerate(path):
                assert [j for j in range(i + 1) if i < pack.subtree_end[j]] == path[: k + 1]
                assert pack.positions[i] == pack.depth + k
        for index in pack.ends:
            assert index not in rebuilt
            rebuilt[index] = context + [pack.tokens[i] for i in pack.paths[index]]
        nodes += len(pack.tokens)
        stems += [pack] if pack.is_stem else []
    assert rebuilt == dict(enumerate(rows))
    assert nodes == len({tuple(row[:n]) for row in rows for n in range(1, len(row) + 1)})


def test_a_batch_that_fits_is_one_pack():
    (pack,) = split([[1, 2, 3], [1, 2, 4], [5]], budget=5)
    assert (pack.tokens, pack.subtree_end) == ([1, 2, 3, 4, 5], [4, 4, 3, 4, 5])


def test_a_tree_deeper_than_the_recursion_limit():
    rows = [[0] * n + [1] for n in range(1, 1100)]
    assert sum(len(pack.ends) for pack in split(rows, 4)) == len(rows)
