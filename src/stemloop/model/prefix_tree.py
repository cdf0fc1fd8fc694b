"""The prefix tree of a batch, in which a prefix that several sequences share is computed once.

The sequences ABCD, ABCE and ABF have 11 tokens, but their tree has only 6 nodes. The model gets
these as one packed sequence, in depth-first order:

    A - B - C - D        node          0  1  2  3  4  5
        |   |            tokens        A  B  C  D  E  F
        |   +-- E        positions     0  1  2  3  3  2
        +-- F            subtree_end   6  6  5  4  5  6

Node i attends to node j if `j <= i < subtree_end[j]`: that is, to itself and its ancestors. Sorting
the sequences gives this order, since each then adds only what follows its common prefix with the
one before. So no node objects are needed.

A tree that exceeds the token budget is split into micro-batches. With a budget of 4, this one
becomes the shared prefix AB, and then CDEF, which attends to the keys and values of AB.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

Tokens = Sequence[int]


@dataclass(frozen=True)
class MicroBatch:
    """The part of a prefix tree that one forward pass computes."""

    prefix_length: int  # tokens above it in the tree, which earlier micro-batches computed
    is_shared_prefix: bool  # it is a single chain, and later micro-batches continue it
    tokens: list[int] = field(default_factory=list)  # [nodes]
    positions: list[int] = field(default_factory=list)  # [nodes]: depth in the whole tree
    subtree_end: list[int] = field(default_factory=list)  # [nodes]: last descendant + 1
    paths: dict[int, list[int]] = field(default_factory=dict)  # sequence index -> its nodes here
    ends: list[int] = field(default_factory=list)  # indices of the sequences that end here


def split_tree(sequences: Sequence[Tokens], budget: int) -> Iterator[MicroBatch]:
    """Split the prefix tree of non-empty sequences into micro-batches of at most `budget` nodes.

    The order is depth first: a shared prefix comes before all the micro-batches that continue it.
    A long chain is cut into equal parts, each of which is the prefix of the next. A prefix of a
    few tokens is not worth a pass of its own, so each micro-batch below it has a copy.
    """
    short = budget // 32
    order = sorted(range(len(sequences)), key=lambda i: tuple(sequences[i]))
    rows = [sequences[i] for i in order]
    overlap = [0, *(common_prefix_length(a, b) for a, b in pairwise(rows))]  # with the row before

    def count_nodes(span: range, depth: int) -> int:
        return len(rows[span[0]]) - depth + sum(len(rows[i]) - overlap[i] for i in span[1:])

    def pack(span: range, depth: int, stop: int | None = None) -> MicroBatch:
        own = [(order[i], rows[i], depth if i == span.start else overlap[i]) for i in span]
        return _pack(own, depth, stop)

    # Each item is a subtree: a span of rows, whose first `depth` tokens are already computed.
    todo = [(range(len(rows)), 0)] if rows else []
    while todo:
        span, depth = todo.pop()
        fork = min((overlap[i] for i in span[1:]), default=len(rows[span[0]]))
        if count_nodes(span, depth) <= budget:
            yield pack(span, depth)
        elif fork > depth + short:  # too large: compute its shared prefix first
            stop = depth + (fork - depth) // math.ceil((fork - depth) / budget)
            yield pack(span, depth, stop)
            first_longer = next(i for i in span if len(rows[i]) > stop)
            todo.append((range(first_longer, span.stop), stop))
        else:  # too large, and it branches right here: split it between branches
            starts = [span.start, *(i for i in span[1:] if overlap[i] <= depth + short), span.stop]
            branches = [range(a, b) for a, b in pairwise(starts)]
            sizes = [(count_nodes(own, depth), overlap[own.start] - depth) for own in branches]
            groups = _group(branches, sizes, budget)
            todo.extend((group, depth) for group in reversed(groups))


def common_prefix_length(a: Tokens, b: Tokens) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def _group(branches: list[range], sizes: list[tuple[int, int]], budget: int) -> list[range]:
    """Join neighbouring branches that fit. A size is the nodes, and those shared with the last."""
    groups: list[range] = []
    used = 0
    for branch, (size, shared) in zip(branches, sizes, strict=True):
        if groups and used + size - shared <= budget:
            groups[-1] = range(groups[-1].start, branch.stop)
            used += size - shared
        else:
            groups.append(branch)
            used = size
    return groups


def _pack(rows: list[tuple[int, Tokens, int]], depth: int, stop: int | None) -> MicroBatch:
    """Pack `tokens[depth:stop]` of sorted rows, each (index, tokens, tokens already packed)."""
    batch = MicroBatch(depth, is_shared_prefix=stop is not None)
    path: list[int] = []
    for index, tokens, packed in rows:
        end = len(tokens) if stop is None else stop
        packed = min(packed, end)
        for node in path[packed - depth :]:  # this row branches off above these nodes
            batch.subtree_end[node] = len(batch.tokens)
        new_nodes = range(len(batch.tokens), len(batch.tokens) + end - packed)
        if new_nodes:
            path = [*path[: packed - depth], *new_nodes]
        batch.tokens.extend(tokens[packed:end])
        batch.positions.extend(range(packed, end))
        batch.subtree_end.extend(0 for _ in new_nodes)
        batch.paths[index] = path
        if end == len(tokens):
            batch.ends.append(index)
    for node in path:
        batch.subtree_end[node] = len(batch.tokens)
    return batch
