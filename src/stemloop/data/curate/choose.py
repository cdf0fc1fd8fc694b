"""Which rows are kept, as conversations and as tasks. Each step sees what the last one left."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stemloop.data.curate.ledger import Ledger
from stemloop.data.curate.minhash import Ints, Mask, Signatures, alike, candidates, runs
from stemloop.records import Json

# The verdict on each of some rows, from 0 to 1, or why there is none.
Judge = Callable[[Mask], Iterator[tuple[int, float | str]]]

BROKEN = ("error", "truncated", "no_prompt", "no_reply", "empty_reply", "refusal", "redaction")
BROKEN_CALLS = ("bad_call", "unknown_tool", "dangling_call", "orphan_result")
NO_TASK = ("duplicate", "near_duplicate", "diversity", "no_label", "redaction")
ROUNDS = 6


class Choice:
    def __init__(self, ledger: Ledger, judge: Judge | None) -> None:
        self.ledger, self.config = ledger, ledger.config
        self.kept = np.ones(len(ledger.rows), bool)
        self.reasons = [""] * len(ledger.rows)
        self.details: dict[int, str] = {}
        self.judged: dict[int, float] = {}
        self.funnel: list[Json] = []
        self.rated = ledger.rows["verdicts"] > 0

        self._step("readable", self._faulty("unreadable", "too_large"))
        self._step("structure", self._faulty(*BROKEN, *BROKEN_CALLS))
        # Before the ratings: a copy that was rated bad takes its unrated copies with it.
        self._step("duplicates", self._duplicates())
        self._step("feedback", self._faulty("feedback", "score"))
        self._step("grader", self._faulty("grader", "no_label", "ungraded"))
        if ledger.exclusion:
            near = ledger.excluded.items()
            self._step("evaluation set", ((i, "near_eval", f"like {where}") for i, where in near))
        if judge:
            self._step("judge", self._judge(judge))
        if self.config.unrated == "drop":
            unrated = np.flatnonzero(~self.rated).tolist()
            self._step("unrated", ((i, "unrated", "no feedback or grade") for i in unrated))
        self._step("near duplicates", self._near_duplicates())
        if self.config.limit:
            self._step("diversity", self._surplus(self.config.limit))
        self.trusted = self.kept & (self.rated | (self.config.unrated == "trust"))
        self.tasks, self.tasks_dropped = self._tasks()

    def _step(self, name: str, drops: Iterator[tuple[int, str, str]]) -> None:
        before = int(self.kept.sum())
        for i, reason, detail in drops:
            if self.kept[i]:
                self.kept[i], self.reasons[i] = False, reason
                if detail:
                    self.details[i] = detail
        left = int(self.kept.sum())
        self.funnel.append({"step": name, "dropped": before - left, "left": left})

    def _faulty(self, *reasons: str) -> Iterator[tuple[int, str, str]]:
        return ((i, fault, "") for i, fault in enumerate(self.ledger.faults) if fault in reasons)

    def _best_first(self, among: Mask, *first: Mask) -> Ints:
        """Most evidence first, then the best, then the earliest."""
        rows, sound = self.ledger.rows, np.array([not fault for fault in self.ledger.faults])
        keys = [*first, rows["verdicts"], sound, rows["quality"], rows["labelled"], rows["fields"]]
        order = np.lexsort([-key.astype(np.float32) for key in reversed(keys)])
        return order[among[order]]

    def _duplicates(self) -> Iterator[tuple[int, str, str]]:
        rows = self.ledger.rows
        # A row that is written again under its id is an update: a changed rating replaces the old.
        named = np.flatnonzero(self.kept & (rows["id"] != 0))[::-1]
        named = named[np.lexsort([-rows["fields"][named], -rows["verdicts"][named]])]
        for i, twin in zip(*_equal(named, rows["content"] ^ rows["id"]), strict=True):
            yield i, "duplicate", f"replaced by {self.ledger.places[twin]}"
        copies = _equal(self._best_first(self.kept), rows["content"])
        for i, twin in zip(*copies, strict=True):
            yield i, "duplicate", f"the same as {self.ledger.places[twin]}"

    def _near_duplicates(self) -> Iterator[tuple[int, str, str]]:
        ledger, threshold = self.ledger, self.config.duplicate_similarity
        sides = [ledger.requests, ledger.replies]
        for i, twin in _near(self._best_first(self.kept), ledger.rows["facts"], sides, threshold):
            yield i, "near_duplicate", f"nearly the same as {ledger.places[twin]}"

    def _judge(self, judge: Judge) -> Iterator[tuple[int, str, str]]:
        floor = self.config.judge.min_score
        for i, verdict in judge(self.kept.copy()):
            if isinstance(verdict, str):
                yield i, "ungraded", verdict
                continue
            self.judged[i], self.rated[i] = verdict, True
            if verdict < floor:
                yield i, "judge", f"the verdict is {verdict:g}, below {floor:g}"

    def _surplus(self, limit: int) -> Iterator[tuple[int, str, str]]:
        """Keep the rows that the fewest better ones resemble, so every topic gets its turn."""
        rows = self._best_first(self.kept)
        crowding = np.zeros(len(rows), np.int64)
        for band in self.ledger.openings[rows].view(np.uint16).T:
            order, first = runs(band)
            crowding[order] += np.arange(len(rows)) - first
        for i in rows[np.argsort(crowding, kind="stable")[limit:]]:
            yield i, "diversity", f"not among the {limit} that are least alike"

    def _tasks(self) -> tuple[Mask, Counter[str]]:
        """A bad reply still leaves a good prompt."""
        ledger, rows = self.ledger, self.ledger.rows
        pairs = zip(self.reasons, ledger.faults, strict=True)
        tasks = rows["asks"] & np.array([a not in NO_TASK and b not in NO_TASK for a, b in pairs])
        dropped = Counter(near_eval=int(tasks[list(ledger.excluded)].sum()))
        tasks[list(ledger.excluded)] = False
        order = self._best_first(tasks, rows["labelled"], self.trusted, self.kept)
        copies, _ = _equal(order, rows["prompt"])
        tasks[copies] = False
        threshold = self.config.duplicate_similarity
        near = _near(order[tasks[order]], rows["prompt_facts"], [ledger.openings], threshold)
        tasks[[i for i, _ in near]] = False
        dropped.update(duplicate=len(copies), near_duplicate=len(near))
        return tasks, +dropped


def _equal(rows: Ints, keys: Ints) -> tuple[Ints, Ints]:
    """Those of `rows` that have the key of an earlier one, and the first that had it."""
    order, first = runs(keys[rows])
    later = first < np.arange(len(rows))
    return rows[order[later]], rows[order[first[later]]]


def _near(
    rows: Ints, keys: Ints, sides: Sequence[Signatures], threshold: float
) -> list[tuple[int, int]]:
    """Those of `rows` that are like an earlier one on every side, each with its twin."""
    found: list[tuple[int, int]] = []
    for _ in range(ROUNDS if threshold < 1 else 0):
        rows = rows[np.isin(rows, np.concatenate(_equal(rows, keys)))]  # most keys are unique
        earliest = np.arange(len(rows))
        for later, earlier in candidates(sides[0][rows], keys[rows]):
            hits = earlier < earliest[later]
            for side in sides:
                hits[hits] = alike(side, rows[later[hits]], side, rows[earlier[hits]], threshold)
            earliest[later[hits]] = earlier[hits]
        stays = earliest == np.arange(len(rows))
        # A row that is like one that goes waits for the next round, so that no chain is lost whole.
        goes = ~stays & stays[earliest]
        found += zip(rows[goes].tolist(), rows[earliest[goes]].tolist(), strict=True)
        if (stays | goes).all():
            break
        rows = rows[~goes]
    return found
