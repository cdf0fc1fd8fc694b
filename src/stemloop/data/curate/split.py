"""Clusters of paraphrases, and the side of the split that each is on."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from stemloop.data.curate.ledger import Ledger
from stemloop.data.curate.minhash import Ints, Mask, alike, candidates, runs


class Split:
    """A cluster's side comes from a hash of its founder, the row that is like no earlier one.

    Later rows only join it. One that links two clusters merges them, and then training wins:
    what a model has learned from must never turn up in a test.
    """

    def __init__(self, ledger: Ledger, wanted: Mask) -> None:
        self.ledger, rows = ledger, ledger.rows
        self.clusters = np.arange(len(rows))
        self._founds = np.ones(len(rows), bool)
        for keys in (rows["family"], rows["task"], rows["session"]):
            order, first = runs(keys)
            later = (first < np.arange(len(rows))) & (keys[order] != 0)
            self._join(order[later], order[first[later]])
        self._join_paraphrases(np.flatnonzero(rows["asks"]))

        tickets = np.zeros(len(rows))
        np.maximum.at(tickets, self.clusters[self._founds], rows["ticket"][self._founds] / 2**64)
        self.test = _held_out(tickets[self.clusters], wanted, ledger.config.holdout)
        self._elders = np.unique(self.clusters, return_index=True)[1]
        given = zip(self.clusters.tolist()[::-1], ledger.names[::-1], strict=True)
        self._names = {cluster: name for cluster, name in given if name}

    def name(self, row: int) -> str:
        """The first name that the input gave to the cluster, or else one from its first row."""
        cluster = self.clusters[row]
        return (
            self._names.get(cluster) or f"{self.ledger.rows['ticket'][self._elders[cluster]]:016x}"
        )

    def _join_paraphrases(self, rows: Ints) -> None:
        openings, threshold = self.ledger.openings, self.ledger.config.paraphrase_similarity
        for pair in candidates(openings[rows], np.zeros(len(rows), np.int64)):
            later, earlier = rows[pair[0]], rows[pair[1]]
            hits = (self.clusters[later] != self.clusters[earlier]) | self._founds[later]
            hits[hits] = alike(openings, later[hits], openings, earlier[hits], threshold)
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
