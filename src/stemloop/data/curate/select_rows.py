"""Which rows and turns are learned. Each step sees what the last one left."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from stemloop.data.curate.chat import BAD_REASONS
from stemloop.data.curate.config import CurateConfig
from stemloop.data.curate.dedup import exact_duplicates, index_mask, is_in, near_duplicates
from stemloop.data.curate.features import (
    BROKEN,
    CODES,
    COPIES,
    GRADED,
    RATED,
    REASONS,
    SCHEMA_FAULTS,
    UNREADABLE,
    FeatureStore,
    has_reason,
)
from stemloop.data.curate.minhash import Ints, Mask, group_equal
from stemloop.records import Json

# The verdict on each of some rows, from 0 to 1, or why there is none.
JudgeRows = Callable[[Mask], Iterator[tuple[int, float | str]]]

MIN_STOCK_PHRASE_USES = (
    5  # different openings that lead to one follow-up, such as "Yes, please go ahead"
)
DETAILS = {
    "bad_copy": "the same reply to the same history was rated bad elsewhere",
    "weight": "another log of this response is marked as not to be learned",
    "unrated": "no feedback or grade",
    "diversity": "not among those that are least alike",
}


class RowSelection:
    """A row is dropped when it has no turn left to learn, or when another stands for it."""

    def __init__(self, ledger: FeatureStore, config: CurateConfig, judge: JudgeRows | None) -> None:
        self.ledger, self.config = ledger, config
        self.rows, self.turns = ledger.rows, ledger.turns  # the turns' masks are updated in place
        self.kept = np.ones(len(self.rows), bool)
        self.replaced = np.zeros(len(self.rows), bool)  # by a later row with the same id
        self.excluded = np.zeros(len(self.rows), bool)
        self.reasons = np.zeros(len(self.rows), np.uint8)
        self.judged: dict[int, float] = {}
        self.funnel: list[Json] = []
        self._twins = np.zeros(len(self.rows), np.int32)
        self._details: dict[int, str] = {}

        self._step("readable", self._faulty, *UNREADABLE)
        self._step("structure", self._faulty, *BROKEN, *SCHEMA_FAULTS)
        self._step("duplicates", self._duplicates)
        self._step("feedback", self._feedback)
        self._step("grader", self._faulty, *GRADED)
        if config.exclude:
            self._step("evaluation set", self._near_eval)
        if judge:
            self._step("judge", self._judge, judge)
        if config.unrated == "drop":
            self._step("unrated", self._mask_unrated, np.ones(len(self.turns), bool), "unrated")
        self._step("near duplicates", self._near_duplicates)
        if config.limit:
            self._step("diversity", self._surplus, config.limit)

    @property
    def learned(self) -> Mask:
        """By turn."""
        return self.kept[self.turns["row"]] & (self.turns["mask"] == 0)  # type: ignore[no-any-return]

    @property
    def usable(self) -> Mask:
        """The rows whose good turns may be references and pairs, though a copy is learned."""
        sound = self.rows["fault"] == 0
        return sound & has_reason(self.reasons, "", *COPIES) & ~self.replaced & ~self.excluded  # type: ignore[no-any-return]

    @property
    def prompts(self) -> Mask:
        """The rows that may give a task. A bad reply still leaves a good prompt."""
        void = has_reason(self.reasons, "diversity") | has_reason(
            self.rows["fault"], "no_label", "redaction"
        )
        return self.rows["asks"] & ~void & ~self.replaced  # type: ignore[no-any-return]

    def detail(self, row: int) -> str | None:
        """Why a row was dropped, unless it says so itself."""
        if (reason := REASONS[self.reasons[row]]) not in COPIES:
            is_own = self.reasons[row] == self.rows["fault"][row]
            return self._details.get(row) or (None if is_own else DETAILS.get(reason))
        how = "the same as" if reason == "duplicate" else "nearly the same as"
        place = self.ledger.names(self._twins[row]).place
        return f"{'replaced by' if self.replaced[row] else how} {place}"

    def best_first(self, wanted: Mask) -> Ints:
        """Corrections first, then the most evidence, then the best, then the earliest."""
        rows = self.rows
        keys = [rows["correction"], rows["verdicts"], rows["fault"] == 0, rows["quality"]]
        keys += [rows["labelled"], rows["fields"]]
        order = np.lexsort([-key.astype(np.float32) for key in reversed(keys)])
        return order[wanted[order]]

    def _step(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        before = int(self.kept.sum())
        work(*arguments)
        left = int(self.kept.sum())
        self.funnel.append({"step": name, "dropped": before - left, "left": left})

    def _drop(self, rows: Ints, reason: str, twins: Ints | None = None) -> None:
        if twins is not None:
            self._twins[rows] = twins
        self.reasons[rows[self.kept[rows]]] = CODES[reason]
        self.kept[rows] = False

    def _faulty(self, *reasons: str) -> None:
        faulty = self.kept & has_reason(self.rows["fault"], *reasons)
        self.reasons[faulty], self.kept[faulty] = self.rows["fault"][faulty], False

    def _duplicates(self) -> None:
        rows, turns = self.rows, self.turns
        # A row that is written again under its id is an update: a changed rating replaces the old.
        named = np.flatnonzero(rows["id"] != 0)[::-1]
        # The last correction stands, whatever follows it. Otherwise the most evidence does.
        others = ~rows["overrules"][named]
        evidence = [-rows[name][named] * others for name in ("fields", "verdicts")]
        old, new = exact_duplicates(named[np.lexsort([*evidence, others])], rows["id"])
        self.replaced[old] = True
        self._drop(old, "duplicate", new)
        hosts = np.arange(len(rows)) - rows["host"]
        void = np.flatnonzero(self.replaced[hosts] & ~self.replaced)  # its corrections go with it
        self.replaced[void] = True
        self._drop(void, "duplicate", self._twins[hosts[void]])

        copies, twins = exact_duplicates(self.best_first(self.kept), rows["content"])
        self._drop(copies, "duplicate", twins)
        # The copy that stays takes over the approvals of the others.
        own = np.flatnonzero(index_mask(len(rows), copies, twins)[turns["row"]])
        keys = turns["content"][own] ^ rows["content"][turns["row"][own]]
        is_bad = has_reason(turns["mask"][own], *BAD_REASONS)
        good = np.isin(keys, keys[turns["approved"][own]]) & ~np.isin(keys, keys[is_bad])
        turns["approved"][own[good]] = True

    def _feedback(self) -> None:
        self._faulty(*RATED)
        turns = self.turns
        bad = has_reason(turns["mask"], *BAD_REASONS) & ~self.replaced[turns["row"]]
        # A turn's own bad rating beats an approval that its copy only shares with a whole row.
        own = np.unique(turns["content"][bad & ~turns["shared"]])
        turns["approved"] &= ~(turns["shared"] & is_in(turns["content"], own))
        self._mask_withheld()
        known = np.unique(turns["content"][bad])
        self._mask_unrated(is_in(turns["content"], known), "bad_copy")

    def _mask_withheld(self) -> None:
        """A "do not learn" flag holds for every log of that response."""
        turns = self.turns
        if turns["withheld"].any():
            calls = self.rows["call"][turns["row"]]
            keys = calls ^ turns["content"]
            self._mask(is_in(keys, np.unique(keys[turns["withheld"] & (calls != 0)])), "weight")

    def _mask_unrated(self, which: Mask, reason: str) -> None:
        self._mask(which & ~self.turns["approved"], reason)

    def _mask(self, which: Mask, reason: str) -> None:
        turns = self.turns
        turns["mask"][which & (turns["mask"] == 0)] = CODES[reason]
        worthwhile = turns["row"][(turns["mask"] == 0) & ~turns["stock"]]
        emptied = ~index_mask(len(self.rows), worthwhile) & (self.rows["fault"] == 0)
        self._drop(np.flatnonzero(emptied), reason)

    def _near_eval(self) -> None:
        again, tickets = self.ledger.asks_again, self.rows["ticket"]
        openings = Counter(where for where, _ in {(w, tickets[i]) for i, w in again.items()})
        near = {i: where for i, where in again.items() if openings[where] < MIN_STOCK_PHRASE_USES}
        near |= self.ledger.near_eval
        self.excluded[list(near)] = True
        self._details |= {i: f"like {where}" for i, where in near.items() if self.kept[i]}
        self._drop(np.flatnonzero(self.excluded), "near_eval")

    def _judge(self, judge: JudgeRows) -> None:
        floor, passed = self.config.judge.min_score, np.zeros(len(self.rows), bool)
        for i, verdict in judge(self.kept.copy()):
            if isinstance(verdict, str):
                self._details[i] = verdict
                self._drop(np.array([i]), "ungraded")
                continue
            self.judged[i], passed[i] = verdict, verdict >= floor
            if verdict < floor:
                self._details[i] = f"the verdict is {verdict:g}, below {floor:g}"
                self._drop(np.array([i]), "judge")
        self.turns["approved"] |= passed[self.turns["row"]] & (self.turns["mask"] == 0)

    def _near_duplicates(self) -> None:
        sides, order = [self.ledger.requests.of, self.ledger.replies.of], self.best_first(self.kept)
        rows, twins = near_duplicates(
            order, self.rows["facts"], sides, self.config.duplicate_similarity
        )
        self._drop(rows, "near_duplicate", twins)

    def _surplus(self, limit: int) -> None:
        """Keep the rows that the fewest better ones resemble, so every topic gets its turn."""
        rows = self.best_first(self.kept)
        crowding = np.zeros(len(rows), np.int64)
        for band in self.ledger.openings.of(rows).view(np.uint16).T:
            order, first = group_equal(band)
            crowding[order] += np.arange(len(rows)) - first
        self._drop(rows[np.argsort(crowding, kind="stable")[limit:]], "diversity")
