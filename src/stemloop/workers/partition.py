"""Spread the prefix tree of a batch over ranks."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from stemloop.model.prefix_tree import Tokens, common


def spread(sequences: Sequence[Tokens], ranks: int, sharing: bool = True) -> list[list[int]]:
    """Each rank's sequences, by index: neighbouring subtrees, with the largest share least.

    A share's size is its computed tokens, which include once the stem that it hangs from.
    """
    order = sorted(range(len(sequences)), key=lambda i: tuple(sequences[i]))
    rows = [sequences[i] for i in order]
    shared = [0, *(common(a, b) if sharing else 0 for a, b in pairwise(rows))]

    def cut(most: int) -> list[list[int]]:
        shares: list[list[int]] = []
        size = 0
        for index, row, known in zip(order, rows, shared, strict=False):
            size += len(row) - known
            if not shares or size > most:
                shares.append([])
                size = len(row)
            shares[-1].append(index)
        return shares

    sizes = range(max(map(len, rows), default=0), sum(map(len, rows)) + 1)
    shares = cut(sizes[bisect_left(sizes, True, key=lambda most: len(cut(most)) <= ranks)])
    return shares + [[] for _ in range(ranks - len(shares))]
