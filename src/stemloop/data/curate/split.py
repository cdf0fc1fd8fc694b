"""Clustering paraphrases, and splitting the clusters into a training and a test set."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stemloop.data.curate.config import CurateConfig
from stemloop.data.curate.dedup import Ints, Mask, are_similar, candidate_pairs, group_equal
from stemloop.data.curate.features import FeatureStore


class Split:
    """`test` says for each row whether it is held out. A cluster is never divided.

    A cluster's split comes from a hash of its founder, the row that resembles no earlier one. If a
    row links two clusters they merge, and training wins, so that trained data never enters a test.
    """

    def __init__(self, features: FeatureStore, config: CurateConfig, wanted: Mask) -> None:
        self.features, rows = features, features.rows
        self.clusters = np.arange(len(rows))
        self._is_founder = np.ones(len(rows), bool)
        for keys in (rows["cluster"], rows["task"], rows["session"]):
            order, first = group_equal(keys)
            later = (first < np.arange(len(rows))) & (keys[order] != 0)
            self._join(order[later], order[first[later]])
        corrections = np.flatnonzero(rows["rows_back"])
        self._join(corrections, corrections - rows["rows_back"][corrections])
        self._join_paraphrases(np.flatnonzero(rows["has_request"]), config.paraphrase_similarity)

        hashes = np.zeros(len(rows))
        founders = self._is_founder
        np.maximum.at(hashes, self.clusters[founders], rows["split_hash"][founders] / 2**64)
        self.test = _held_out(hashes[self.clusters], wanted, config.holdout)
        first_rows = np.unique(self.clusters, return_index=True)[1]
        self._hashes = rows["split_hash"][first_rows]
        self._namers = np.full(len(first_rows), -1, np.int32)  # the first row that names each
        named = np.flatnonzero(rows["named"])
        clusters, first = np.unique(self.clusters[named], return_index=True)
        self._namers[clusters] = named[first]

    def names(self, rows: slice) -> list[str]:
        """Each row's cluster name: the first that the input gave it, or else a hash."""
        clusters = self.clusters[rows]
        pairs = zip(self._namers[clusters].tolist(), self._hashes[clusters].tolist(), strict=True)
        return [
            f"{split_hash:016x}" if namer < 0 else str(self.features.names(namer).cluster)
            for namer, split_hash in pairs
        ]

    def _join_paraphrases(self, rows: Ints, threshold: float) -> None:
        openings = self.features.openings.of(rows)
        for one, other in candidate_pairs(openings, np.zeros(len(rows), np.int64)):
            later, earlier = rows[one], rows[other]
            hits = (self.clusters[later] != self.clusters[earlier]) | self._is_founder[later]
            hits[hits] = are_similar(openings, one[hits], openings, other[hits], threshold)
            self._join(later[hits], earlier[hits])

    def _join(self, later: Ints, earlier: Ints) -> None:
        if len(later):
            self._is_founder[later] = False
            links = np.ones(len(later), bool), (self.clusters[later], self.clusters[earlier])
            graph = coo_array(links, shape=(len(self.clusters),) * 2)
            self.clusters = connected_components(graph, directed=False)[1][self.clusters]


def _held_out(hashes: np.ndarray, wanted: Mask, share: float) -> Mask:
    """With two clusters or more, each set gets at least one. A single cluster is for training."""
    test: Mask = hashes < share
    if share and wanted.any():
        test |= hashes == hashes[wanted].min()
        test &= hashes != hashes[wanted].max()
    return test
