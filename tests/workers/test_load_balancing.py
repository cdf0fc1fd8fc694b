import random

from stemloop.model.prefix_tree import split_tree
from stemloop.workers.load_balancing import partition_batch


def test_shares_are_even_in_computed_tokens():
    rng = random.Random(0)

    def some(low, high):
        return [rng.randrange(99) for _ in range(rng.randint(low, high))]

    for ranks in (1, 2, 3, 8, 200):
        stem = some(50, 50)
        rows = [p + some(1, 40) for p in [stem + some(5, 30) for _ in range(12)] for _ in range(8)]
        shares = partition_batch(rows, ranks)
        assert len(shares) == ranks and sorted(i for s in shares for i in s) == list(range(96))
        sizes = [sum(len(p.tokens) for p in split_tree([rows[i] for i in s], 64)) for s in shares]
        tree = sum(len(pack.tokens) for pack in split_tree(rows, 64))
        assert max(sizes) <= tree / ranks + 2 * 120
    assert partition_batch([], 2) == [[], []]
