"""Selecting the rows and turns to learn, by a series of filters over their features."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from stemloop.data.curate import dedup
from stemloop.data.curate.config import CurateConfig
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
from stemloop.formats.verdicts import BAD_REASONS
from stemloop.records import Json

# Gives each of the wanted rows a score from 0 to 1, or the reason that it has none.
JudgeRows = Callable[[dedup.Mask], Iterator[tuple[int, float | str]]]

MIN_STOCK_PHRASE_USES = 5  # a follow-up to this many different openings is a stock phrase
DETAILS = {
    "bad_copy": "the same reply to the same history was rated bad elsewhere",
    "weight": "another log of this response is marked as not to be learned",
    "unrated": "no feedback or grade",
    "diversity": "not among those that are least alike",
}


class RowSelection:
    """Runs the filters. A row is dropped if it has no turn left to learn, or is a duplicate."""

    def __init__(
        self, features: FeatureStore, config: CurateConfig, judge: JudgeRows | None
    ) -> None:
        self.features, self.config = features, config
        self.rows, self.turns = features.rows, features.turns  # turns are masked in place
        self.kept = np.ones(len(self.rows), bool)
        self.replaced = np.zeros(len(self.rows), bool)  # by a later row with the same id
        self.excluded = np.zeros(len(self.rows), bool)
        self.reasons = np.zeros(len(self.rows), np.uint8)
        self.judged: dict[int, float] = {}
        self.funnel: list[Json] = []
        self._kept_copy = np.zeros(len(self.rows), np.int32)
        self._details: dict[int, str] = {}

        self._run_filter("readable", self._drop_faults, *UNREADABLE)
        self._run_filter("structure", self._drop_faults, *BROKEN, *SCHEMA_FAULTS)
        self._run_filter("duplicates", self._drop_duplicates)
        self._run_filter("feedback", self._apply_feedback)
        self._run_filter("grader", self._drop_faults, *GRADED)
        if config.exclude:
            self._run_filter("evaluation set", self._drop_near_eval)
        if judge:
            self._run_filter("judge", self._apply_judge, judge)
        if config.unrated == "drop":
            self._run_filter("unrated", self._mask, ~self.turns["approved"], "unrated")
        self._run_filter("near duplicates", self._drop_near_duplicates)
        if config.limit:
            self._run_filter("diversity", self._keep_diverse, config.limit)

    @property
    def learned(self) -> dedup.Mask:
        """For each turn, whether SFT learns it."""
        return self.kept[self.turns["row"]] & (self.turns["mask"] == 0)  # type: ignore[no-any-return]

    @property
    def usable(self) -> dedup.Mask:
        """The rows whose good turns may be references or preference pairs, duplicates included."""
        sound = self.rows["fault"] == 0
        return sound & has_reason(self.reasons, "", *COPIES) & ~self.replaced & ~self.excluded  # type: ignore[no-any-return]

    @property
    def prompts(self) -> dedup.Mask:
        """The rows that may give a task. A bad reply still leaves a good prompt."""
        unfit = has_reason(self.rows["fault"], "no_label", "redaction")
        obsolete = unfit | has_reason(self.reasons, "diversity")
        return self.rows["has_request"] & ~obsolete & ~self.replaced  # type: ignore[no-any-return]

    def detail(self, row: int) -> str | None:
        """Why a row was dropped, or None if the row carries its own explanation."""
        if (reason := REASONS[self.reasons[row]]) not in COPIES:
            is_own = self.reasons[row] == self.rows["fault"][row]
            return self._details.get(row) or (None if is_own else DETAILS.get(reason))
        how = "the same as" if reason == "duplicate" else "nearly the same as"
        place = self.features.names(self._kept_copy[row]).place
        return f"{'replaced by' if self.replaced[row] else how} {place}"

    def best_first(self, wanted: dedup.Mask) -> dedup.Ints:
        """Sort rows: corrections first, then by evidence, by quality, and by position."""
        rows = self.rows
        keys = [rows["correction"], rows["evidence"], rows["fault"] == 0, rows["quality"]]
        keys += [rows["labelled"], rows["fields"]]
        order = np.lexsort([-key.astype(np.float32) for key in reversed(keys)])
        return order[wanted[order]]

    def _run_filter(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        before = int(self.kept.sum())
        work(*arguments)
        left = int(self.kept.sum())
        self.funnel.append({"step": name, "dropped": before - left, "left": left})

    def _drop(self, rows: dedup.Ints, reason: str, originals: dedup.Ints | None = None) -> None:
        if originals is not None:
            self._kept_copy[rows] = originals
        self.reasons[rows[self.kept[rows]]] = CODES[reason]
        self.kept[rows] = False

    def _drop_faults(self, *reasons: str) -> None:
        faulty = self.kept & has_reason(self.rows["fault"], *reasons)
        self.reasons[faulty], self.kept[faulty] = self.rows["fault"][faulty], False

    def _drop_duplicates(self) -> None:
        rows, turns = self.rows, self.turns
        # A row that is written again under its id is an update: a changed rating replaces the old.
        named = np.flatnonzero(rows["id"] != 0)[::-1]
        # The latest correction wins over any later version. Otherwise the most evidence wins.
        others = ~rows["is_update"][named]
        evidence = [-rows[name][named] * others for name in ("fields", "evidence")]
        old, new = dedup.exact_duplicates(named[np.lexsort([*evidence, others])], rows["id"])
        self.replaced[old] = True
        self._drop(old, "duplicate", new)
        sources = np.arange(len(rows)) - rows["rows_back"]
        obsolete = np.flatnonzero(self.replaced[sources] & ~self.replaced)  # their corrections
        self.replaced[obsolete] = True
        self._drop(obsolete, "duplicate", self._kept_copy[sources[obsolete]])

        copies, originals = dedup.exact_duplicates(self.best_first(self.kept), rows["content"])
        self._drop(copies, "duplicate", originals)
        # The copy that is kept inherits the approvals of the others.
        involved = np.flatnonzero(dedup.index_mask(len(rows), copies, originals)[turns["row"]])
        keys = turns["content"][involved] ^ rows["content"][turns["row"][involved]]
        is_bad = has_reason(turns["mask"][involved], *BAD_REASONS)
        good = np.isin(keys, keys[turns["approved"][involved]]) & ~np.isin(keys, keys[is_bad])
        turns["approved"][involved[good]] = True

    def _apply_feedback(self) -> None:
        self._drop_faults(*RATED)
        turns = self.turns
        bad = has_reason(turns["mask"], *BAD_REASONS) & ~self.replaced[turns["row"]]
        # A turn's own bad rating beats an approval that a copy only inherits from its row.
        rated_bad = np.unique(turns["content"][bad & ~turns["shared"]])
        turns["approved"] &= ~(turns["shared"] & dedup.is_in(turns["content"], rated_bad))
        if turns["withheld"].any():  # a "do not learn" flag holds for every log of its response
            calls = self.rows["call"][turns["row"]]
            keys = calls ^ turns["content"]
            flagged = np.unique(keys[turns["withheld"] & (calls != 0)])
            self._mask(dedup.is_in(keys, flagged), "weight")
        known = np.unique(turns["content"][bad])
        self._mask(dedup.is_in(turns["content"], known) & ~turns["approved"], "bad_copy")

    def _mask(self, which: dedup.Mask, reason: str) -> None:
        turns = self.turns
        turns["mask"][which & (turns["mask"] == 0)] = CODES[reason]
        worthwhile = turns["row"][(turns["mask"] == 0) & ~turns["canned"]]
        emptied = ~dedup.index_mask(len(self.rows), worthwhile) & (self.rows["fault"] == 0)
        self._drop(np.flatnonzero(emptied), reason)

    def _drop_near_eval(self) -> None:
        again, hashes = self.features.near_eval_follow_ups, self.rows["split_hash"]
        openings = Counter(where for where, _ in {(w, hashes[i]) for i, w in again.items()})
        near = {i: where for i, where in again.items() if openings[where] < MIN_STOCK_PHRASE_USES}
        near |= self.features.near_eval
        self.excluded[list(near)] = True
        self._details |= {i: f"like {where}" for i, where in near.items() if self.kept[i]}
        self._drop(np.flatnonzero(self.excluded), "near_eval")

    def _apply_judge(self, judge: JudgeRows) -> None:
        minimum, passed = self.config.judge.min_score, np.zeros(len(self.rows), bool)
        for i, verdict in judge(self.kept.copy()):
            if isinstance(verdict, str):
                self._details[i] = verdict
                self._drop(np.array([i]), "ungraded")
                continue
            self.judged[i], passed[i] = verdict, verdict >= minimum
            if verdict < minimum:
                self._details[i] = f"the verdict is {verdict:g}, below {minimum:g}"
                self._drop(np.array([i]), "judge")
        self.turns["approved"] |= passed[self.turns["row"]] & (self.turns["mask"] == 0)

    def _drop_near_duplicates(self) -> None:
        sides = [self.features.requests.of, self.features.replies.of]
        order, threshold = self.best_first(self.kept), self.config.duplicate_similarity
        rows, originals = dedup.near_duplicates(order, self.rows["near_key"], sides, threshold)
        self._drop(rows, "near_duplicate", originals)

    def _keep_diverse(self, limit: int) -> None:
        """Keep the rows that the fewest better rows resemble, so that every topic is covered."""
        rows = self.best_first(self.kept)
        crowding = np.zeros(len(rows), np.int64)
        for band in self.features.openings.of(rows).view(np.uint16).T:
            order, first = dedup.group_equal(band)
            crowding[order] += np.arange(len(rows)) - first
        self._drop(rows[np.argsort(crowding, kind="stable")[limit:]], "diversity")
