"""Finding exact and near duplicates among millions of texts, with MinHash and LSH.

Similarity is the Jaccard similarity of two texts' words and word pairs, which MinHash estimates.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from stemloop.data.curate.boilerplate import Words

Signatures = NDArray[np.uint8]  # (texts, NUM_HASHES): one byte of each minimum
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

NUM_HASHES = 128
PAIRS_AT_ONCE = 2**15
MAX_BUCKET_CANDIDATES = 16  # how many texts of one bucket a query is compared with
MAX_ROUNDS = 6


def _mix(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    values = (values ^ (values >> 16)) * np.uint32(0x85EBCA6B)
    values = (values ^ (values >> 13)) * np.uint32(0xC2B2AE35)
    values ^= values >> 16
    return values


def minhash_signatures(texts: Sequence[Words]) -> Signatures:
    if not texts:
        return np.empty((0, NUM_HASHES), np.uint8)
    texts = [text or [b""] for text in texts]
    ends = np.cumsum([len(text) for text in texts])
    singles = _mix(np.fromiter(map(crc32, chain.from_iterable(texts)), np.uint32, ends[-1]) + 1)
    doubles = _mix(singles * np.uint32(3) + np.roll(singles, -1))
    doubles[ends - 1] = singles[ends - 1]  # the last word starts no pair
    shingles = np.stack([singles, doubles], axis=1).ravel()
    starts = 2 * np.concatenate([[0], ends[:-1]])
    shuffled, minima = np.empty_like(shingles), np.empty((NUM_HASHES, len(texts)), np.uint32)
    for row, factor in enumerate(_mix(np.arange(1, NUM_HASHES + 1, dtype=np.uint32)) | 1):
        np.multiply(shingles, factor, out=shuffled)
        minima[row] = np.minimum.reduceat(shuffled, starts)
    return np.ascontiguousarray(_mix(minima).astype(np.uint8).T)


def similarity(a: Signatures, b: Signatures) -> NDArray[np.float64]:
    """Estimate the Jaccard similarity row by row. Unrelated bytes agree once in 256 times."""
    agreed: NDArray[np.float64] = (a == b).sum(axis=1, dtype=np.uint8) / NUM_HASHES
    return (agreed - 1 / 256) / (1 - 1 / 256)


def are_similar(a: Signatures, rows: Ints, b: Signatures, others: Ints, threshold: float) -> Mask:
    found = np.zeros(len(rows), bool)
    for at in range(0, len(rows), PAIRS_AT_ONCE):
        part = slice(at, at + PAIRS_AT_ONCE)
        found[part] = similarity(a[rows[part]], b[others[part]]) >= threshold
    return found


def group_equal(keys: NDArray[np.integer]) -> tuple[Ints, Ints]:
    """A stable sort order of the keys, and for each sorted position, where its group starts."""
    order = np.argsort(keys, kind="stable")
    ranked, places = keys[order], np.arange(len(keys))
    return order, np.maximum.accumulate(np.where(ranked != np.roll(ranked, 1), places, 0))


def candidate_pairs(signatures: Signatures, groups: Ints) -> Iterator[tuple[Ints, Ints]]:
    """Yield arrays of (later, earlier) rows that are in the same group and share an LSH band.

    A row is paired only with the first of its bucket and the one before it. So a huge bucket takes
    linear time, and adding rows changes no earlier pair.
    """
    for band in signatures.view(np.uint32).T:
        order, first = group_equal(groups ^ band)
        later = np.flatnonzero(first < np.arange(len(order)))
        yield order[later], order[first[later]]
        later = later[first[later] < later - 1]
        yield order[later], order[later - 1]


class LshIndex:
    """A fixed set of signatures to search."""

    def __init__(self, signatures: Signatures) -> None:
        self.signatures = signatures
        bands = signatures.view(np.uint32).T
        self._orders = np.argsort(bands, axis=1, kind="stable")
        self._bands = np.take_along_axis(bands, self._orders, axis=1)

    def near(self, signatures: Signatures, threshold: float) -> Ints:
        """For each query, the index of a similar signature, or -1."""
        found = np.full(len(signatures), -1)
        bands = signatures.view(np.uint32).T
        for band, known, order in zip(bands, self._bands, self._orders, strict=True):
            first = np.searchsorted(known, band)
            last = np.searchsorted(known, band, "right")
            sizes = np.minimum(last - first, MAX_BUCKET_CANDIDATES) * (found < 0)
            rows, nth = np.nonzero(np.arange(MAX_BUCKET_CANDIDATES) < sizes[:, None])
            others = order[first[rows] + nth]
            hits = are_similar(signatures, rows, self.signatures, others, threshold)
            found[rows[hits]] = others[hits]
        return found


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
        # If A is like B and B like C, removing B must not remove C. So C waits for the next round.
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
