"""Cut the prefix tree of a batch into packs, each small enough for one forward pass.

In sorted order, each sequence adds to the tree only what follows its common prefix with the one
before it. So sorting lays the tree out depth first, and no node objects are needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

Tokens = Sequence[int]


@dataclass(frozen=True)
class Pack:
    """Part of a tree, below a context of `depth` tokens that earlier packs hold.

    Nodes are in depth-first order: node i sees node j when `j <= i < subtree_end[j]`, and sees
    the whole context. `paths` maps each sequence that passes through to its nodes here, and
    `ends` lists the sequences that stop here. A stem is a single chain that later packs continue.
    """

    depth: int
    is_stem: bool
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    subtree_end: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    ends: list[int] = field(default_factory=list)


def split(sequences: Sequence[Tokens], budget: int) -> Iterator[Pack]:
    """Packs that hold each distinct prefix once, every stem before the packs below it.

    A pack has at most `budget` nodes, unless it is one chain that is longer by itself. A pack's
    context is made of the latest stems that start above its depth. No sequence may be empty.
    """
    order = sorted(range(len(sequences)), key=lambda i: tuple(sequences[i]))
    rows = [sequences[i] for i in order]
    shared = [0, *(common(a, b) for a, b in pairwise(rows))]

    def size(span: range, depth: int) -> int:
        return len(rows[span[0]]) - depth + sum(len(rows[i]) - shared[i] for i in span[1:])

    def pack(span: range, depth: int, stop: int | None = None) -> Pack:
        members = [(order[i], rows[i], max(shared[i], depth)) for i in span]
        return _lay_out(members, depth, stop)

    todo = [(range(len(rows)), 0)] if rows else []
    while todo:
        span, depth = todo.pop()
        fork = min((shared[i] for i in span[1:]), default=len(rows[span[0]]))
        if size(span, depth) <= budget or fork == len(rows[span[-1]]):
            yield pack(span, depth)
        elif fork > depth:
            yield pack(span, depth, stop=fork)
            longer = next(i for i in span if len(rows[i]) > fork)
            todo.append((range(longer, span.stop), fork))
        else:
            cuts = [span.start, *(i for i in span[1:] if shared[i] == depth), span.stop]
            branches = [range(a, b) for a, b in pairwise(cuts)]
            bins = _fill(branches, [size(branch, depth) for branch in branches], budget)
            todo.extend((part, depth) for part in reversed(bins))


def common(a: Tokens, b: Tokens) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def _fill(branches: list[range], sizes: list[int], budget: int) -> list[range]:
    """Join neighbouring branches while they fit the budget."""
    bins: list[range] = []
    used = 0
    for branch, size in zip(branches, sizes, strict=True):
        if bins and used + size <= budget:
            bins[-1] = range(bins[-1].start, branch.stop)
            used += size
        else:
            bins.append(branch)
            used = size
    return bins


def _lay_out(members: list[tuple[int, Tokens, int]], depth: int, stop: int | None) -> Pack:
    """Members are (index, tokens, length already laid out), in sorted order."""
    pack = Pack(depth, is_stem=stop is not None)
    path: list[int] = []
    for index, tokens, known in members:
        end = len(tokens) if stop is None else stop
        known = min(known, end)
        for node in path[known - depth :]:
            pack.subtree_end[node] = len(pack.tokens)
        fresh = range(len(pack.tokens), len(pack.tokens) + end - known)
        if fresh:
            path = [*path[: known - depth], *fresh]
        pack.tokens.extend(tokens[known:end])
        pack.positions.extend(range(known, end))
        pack.subtree_end.extend(0 for _ in fresh)
        pack.paths[index] = path
        if end == len(tokens):
            pack.ends.append(index)
    for node in path:
        pack.subtree_end[node] = len(pack.tokens)
    return pack
