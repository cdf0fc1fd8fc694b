import random

import pytest

from stemloop.model.prefix_tree import split_tree


@pytest.mark.parametrize("seed", range(200))
def test_micro_batches_hold_each_prefix_once_and_rebuild_every_sequence(seed):
    rng = random.Random(seed)
    rows = [rng.choices(range(3), k=rng.randint(1, 9)) for _ in range(rng.randint(1, 25))]
    if (budget := rng.choice([1, 2, 5, 12, 40, 100, 1000])) in (40, 100):
        rows = [row + rng.choices(range(3), k=rng.choice([0, 30, 120])) for row in rows]
    prefixes, rebuilt, nodes = [], {}, 0
    for batch in (batches := list(split_tree(rows, budget))):
        prefixes = [prefix for prefix in prefixes if prefix.prefix_length < batch.prefix_length]
        context = [token for prefix in prefixes for token in prefix.tokens]
        assert len(context) == batch.prefix_length
        assert len(batch.tokens) <= budget
        for path in batch.paths.values():
            for k, i in enumerate(path):
                assert [j for j in range(i + 1) if i < batch.subtree_end[j]] == path[: k + 1]
                assert batch.positions[i] == batch.prefix_length + k
        for index in batch.ends:
            assert index not in rebuilt
            rebuilt[index] = context + [batch.tokens[i] for i in batch.paths[index]]
        nodes += len(batch.tokens)
        prefixes += [batch] if batch.is_shared_prefix else []
    assert rebuilt == dict(enumerate(rows))
    distinct = len({tuple(row[:n]) for row in rows for n in range(1, len(row) + 1)})
    assert distinct <= nodes <= distinct + (len(batches) - 1) * (budget // 32)


def test_a_prefix_of_a_few_tokens_gets_no_pass_of_its_own():
    rows = [[task] * 15 + [reply] * 180 for task in range(4) for reply in range(4, 12)]
    sizes = [len(batch.tokens) for batch in split_tree(rows, 1024)]
    assert len(sizes) == 7 and min(sizes[:-1]) > 900


def test_a_batch_that_fits_is_one_micro_batch():
    (batch,) = split_tree([[1, 2, 3], [1, 2, 4], [5]], budget=5)
    assert (batch.tokens, batch.subtree_end) == ([1, 2, 3, 4, 5], [4, 4, 3, 4, 5])


def test_a_tree_deeper_than_the_recursion_limit():
    rows = [[0] * n + [1] for n in range(1, 1100)]
    assert sum(len(batch.ends) for batch in split_tree(rows, 4)) == len(rows)


def test_the_example_in_the_modules_docstring():
    rows = [b"ABCD", b"ABCE", b"ABF"]
    (whole,) = split_tree(rows, budget=6)
    assert (bytes(whole.tokens), whole.positions) == (b"ABCDEF", [0, 1, 2, 3, 3, 2])
    assert whole.subtree_end == [6, 6, 5, 4, 5, 6]
    parts = [(bytes(batch.tokens), batch.is_shared_prefix) for batch in split_tree(rows, 4)]
    assert parts == [(b"AB", True), (b"CDEF", False)]
