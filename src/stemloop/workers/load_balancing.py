"""Divide prompts and training batches among workers, keeping shared prefixes on one worker."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from stemloop.model.prefix_tree import Tokens, common_prefix_length

MAX_REMEMBERED_PROMPTS = 2**16


class Router:
    """Cache-aware routing: a prompt goes to the worker that got its longest earlier prefix."""

    def __init__(self) -> None:
        self._workers: dict[int, int] = {}  # by a prompt's hash, least recently used first

    def pick(self, prompt: Sequence[int], loads: Sequence[int]) -> int:
        """A prompt that extends no earlier one goes to the worker with the least load."""
        if len(loads) == 1:
            return 0
        hashes = list(accumulate(prompt, lambda prefix, token: hash((prefix, token)), initial=0))
        known = (self._workers[prefix] for prefix in reversed(hashes) if prefix in self._workers)
        worker = next(known, min(range(len(loads)), key=loads.__getitem__))
        self._workers.pop(hashes[-1], None)
        self._workers[hashes[-1]] = worker
        if len(self._workers) > MAX_REMEMBERED_PROMPTS:
            del self._workers[next(iter(self._workers))]
        return worker


def partition_batch(
    sequences: Sequence[Tokens], ranks: int, share_prefixes: bool = True
) -> list[list[int]]:
    """Return the indices of each rank's sequences, so that the busiest rank computes least.

    The sorted sequences are cut into consecutive parts. A part's size is the number of tokens in
    its prefix tree. A binary search finds the smallest size that needs at most `ranks` parts.
    """
    order = sorted(range(len(sequences)), key=lambda i: tuple(sequences[i]))
    rows = [sequences[i] for i in order]
    shared = [0, *(common_prefix_length(a, b) if share_prefixes else 0 for a, b in pairwise(rows))]

    def cut(max_size: int) -> list[list[int]]:
        parts: list[list[int]] = []
        size = 0
        for index, row, prefix_length in zip(order, rows, shared, strict=False):
            size += len(row) - prefix_length
            if not parts or size > max_size:
                parts.append([])
                size = len(row)
            parts[-1].append(index)
        return parts

    sizes = range(max(map(len, rows), default=0), sum(map(len, rows)) + 1)
    parts = cut(sizes[bisect_left(sizes, True, key=lambda size: len(cut(size)) <= ranks)])
    return parts + [[] for _ in range(ranks - len(parts))]
