"""Finding exact and near duplicates among rows or turns."""

from collections.abc import Callable, Sequence

import numpy as np

from stemloop.data.curate.minhash import (
    Ints,
    Mask,
    Signatures,
    are_similar,
    candidate_pairs,
    group_equal,
)

MAX_ROUNDS = 6


def index_mask(count: int, *indices: Ints) -> Mask:
    mask = np.zeros(count, bool)
    for some in indices:
        mask[some] = True
    return mask


def is_in(keys: Ints, known: Ints) -> Mask:
    """`np.isin` for sorted `known`, in a fraction of its memory."""
    if not len(known):
        return np.zeros(len(keys), bool)
    return known.take(np.searchsorted(known, keys), mode="clip") == keys  # type: ignore[no-any-return]


def _with_repeated_keys(items: Ints, keys: Ints) -> Ints:
    """The items whose key is not unique. Most are unique, so this saves memory."""
    ranked = keys[items]
    ranked.sort()
    ranked = ranked[1:][ranked[1:] == ranked[:-1]]
    return items[is_in(keys[items], ranked)]


def exact_duplicates(items: Ints, keys: Ints) -> tuple[Ints, Ints]:
    """The items with the same key as an earlier item, and for each, the first with that key."""
    items = _with_repeated_keys(items, keys)
    order, first = group_equal(keys[items])
    later = first < np.arange(len(items))
    return items[order[later]], items[order[first[later]]]


def near_duplicates(
    items: Ints, keys: Ints, sides: Sequence[Callable[[Ints], Signatures]], threshold: float
) -> tuple[Ints, Ints]:
    """The items that are near duplicates of an earlier item, and for each, that item.

    Two items match if their keys are equal and every function in `sides` gives similar signatures.
    """
    copies, originals = [items[:0]], [items[:0]]
    for _ in range(MAX_ROUNDS if threshold < 1 else 0):
        items = _with_repeated_keys(items, keys)
        earliest = _earliest_similar([side(items) for side in sides], keys[items], threshold)
        stays = earliest == np.arange(len(items))
        # An item that is like a removed one waits a round, so that a chain is not removed whole.
        goes = ~stays & stays[earliest]
        copies.append(items[goes])
        originals.append(items[earliest[goes]])
        if (stays | goes).all():
            break
        items = items[~goes]
    return np.concatenate(copies), np.concatenate(originals)


def _earliest_similar(sides: Sequence[Signatures], keys: Ints, threshold: float) -> Ints:
    """For each item, the earliest that it is found similar to, which may be itself."""
    earliest = np.arange(len(keys))
    for later, earlier in candidate_pairs(sides[0], keys):
        hits = earlier < earliest[later]
        for side in sides:
            hits[hits] = are_similar(side, later[hits], side, earlier[hits], threshold)
        earliest[later[hits]] = earlier[hits]
    return earliest
