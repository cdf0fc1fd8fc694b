"""Clusters of paraphrases, and the side of the split that each is on."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stemloop.data.curate.config import CurateConfig
from stemloop.data.curate.features import FeatureStore
from stemloop.data.curate.minhash import Ints, Mask, are_similar, candidate_pairs, group_equal


class Split:
    """A cluster's side comes from a hash of its founder, the row that is like no earlier one.

    Later rows only join it. One that links two clusters merges them, and then training wins:
    what a model has learned from must never turn up in a test.
    """

    def __init__(self, ledger: FeatureStore, config: CurateConfig, wanted: Mask) -> None:
        self.ledger, rows = ledger, ledger.rows
        self.clusters = np.arange(len(rows))
        self._founds = np.ones(len(rows), bool)
        for keys in (rows["family"], rows["task"], rows["session"]):
            order, first = group_equal(keys)
            later = (first < np.arange(len(rows))) & (keys[order] != 0)
            self._join(order[later], order[first[later]])
        corrections = np.flatnonzero(rows["host"])
        self._join(corrections, corrections - rows["host"][corrections])
        self._join_paraphrases(np.flatnonzero(rows["asks"]), config.paraphrase_similarity)

        tickets = np.zeros(len(rows))
        np.maximum.at(tickets, self.clusters[self._founds], rows["ticket"][self._founds] / 2**64)
        self.test = _held_out(tickets[self.clusters], wanted, config.holdout)
        elders = np.unique(self.clusters, return_index=True)[1]
        self._tickets = rows["ticket"][elders]
        self._namers = np.full(len(elders), -1, np.int32)  # the first row that names each
        named = np.flatnonzero(rows["named"])
        clusters, first = np.unique(self.clusters[named], return_index=True)
        self._namers[clusters] = named[first]

    def names(self, rows: slice) -> list[str]:
        """The first name that the input gave to each cluster, or else one from its first row."""
        own = self.clusters[rows]
        pairs = zip(self._namers[own].tolist(), self._tickets[own].tolist(), strict=True)
        return [
            f"{ticket:016x}" if namer < 0 else str(self.ledger.names(namer).cluster)
            for namer, ticket in pairs
        ]

    def _join_paraphrases(self, rows: Ints, threshold: float) -> None:
        openings = self.ledger.openings.of(rows)
        for one, other in candidate_pairs(openings, np.zeros(len(rows), np.int64)):
            later, earlier = rows[one], rows[other]
            hits = (self.clusters[later] != self.clusters[earlier]) | self._founds[later]
            hits[hits] = are_similar(openings, one[hits], openings, other[hits], threshold)
            self._join(later[hits], earlier[hits])

    def _join(self, later: Ints, earlier: Ints) -> None:
        if len(later):
            self._founds[later] = False
            links = np.ones(len(later), bool), (self.clusters[later], self.clusters[earlier])
            graph = coo_array(links, shape=(len(self.clusters),) * 2)
            self.clusters = connected_components(graph, directed=False)[1][self.clusters]


def _held_out(tickets: np.ndarray, wanted: Mask, share: float) -> Mask:
    """Of few clusters, each side gets at least one, and training comes first."""
    test: Mask = tickets < share
    if share and wanted.any():
        test |= tickets == tickets[wanted].min()
        test &= tickets != tickets[wanted].max()
    return test
