"""Which turns are written as tasks and as preference pairs, each once and on one side."""

from collections import Counter

import numpy as np

from stemloop.data.curate.dedup import exact_duplicates, index_mask, is_in, near_duplicates
from stemloop.data.curate.features import COPIES, count_reasons, has_reason
from stemloop.data.curate.minhash import Ints, Mask
from stemloop.data.curate.select_rows import RowSelection
from stemloop.data.curate.tasks import ORIGINS
from stemloop.formats.readers import MAX_FILE_BYTES

NONE, UNRATED, APPROVAL, CORRECTION = range(len(ORIGINS))
MAX_TASK_BYTES = int(0.9 * MAX_FILE_BYTES)  # sizes are estimates


class TaskSelection:
    """Its arrays are by turn."""

    def __init__(self, choice: RowSelection, test: Mask) -> None:
        """`test` says for each row whether it is held out."""
        self.choice, self.turns, self.row = choice, choice.turns, choice.turns["row"]
        self.good = choice.usable[self.row] & (self.turns["mask"] == 0)
        self.origins = self._origins()
        self.left_out: Counter[str] = Counter()
        self.named_after: dict[int, int] = {}  # a task that takes the id of another row's
        self.tasks = self._candidates()
        self._leave_out("near_eval", choice.excluded[self.row])
        self._leave_out("duplicate", self._also_trained_on(test[self.row]))
        self._remove_copies()
        if not choice.config.follow_ups:
            self._leave_out("file_limit", self._past_limit())
        self.pairs = self._pairs()

    def _origins(self) -> np.ndarray:
        turns, rows = self.turns, self.choice.rows
        origins = np.zeros(len(turns), np.int8)
        origins[self.good] = UNRATED
        origins[self.good & turns["approved"]] = APPROVAL
        corrections = np.flatnonzero(self.good & rows["correction"][self.row])
        origins[corrections] = CORRECTION
        # A corrected reply's task has the correction, if that passed the checks in its own row.
        hosts = self.row[corrections] - rows["host"][self.row[corrections]]
        wrong = np.flatnonzero(turns["corrected"])
        fixed = np.isin(self._places(self.row[wrong], wrong), self._places(hosts, corrections))
        origins[wrong[fixed]] = CORRECTION
        return origins

    def _places(self, rows: Ints, turns: Ints) -> Ints:
        return rows.astype(np.int64) << 32 | self.turns["at"][turns]  # type: ignore[no-any-return]

    def _candidates(self) -> Mask:
        choice, turns = self.choice, self.turns
        tasks = choice.prompts[self.row] & ~has_reason(turns["mask"], "no_label")
        # A copy may still have a label of its own, or end with another request.
        differs = turns["own_label"] | has_reason(turns["mask"], "no_reply")
        tasks &= differs | ~has_reason(choice.reasons, *COPIES)[self.row]
        told = tasks & ~has_reason(turns["no_task"], "stock", "elsewhere")
        self.left_out.update(count_reasons(turns["no_task"][told]))
        return tasks & (turns["no_task"] == 0)  # type: ignore[no-any-return]

    def _also_trained_on(self, test: Mask) -> Mask:
        """Conversations on both sides may open alike, as with a greeting or a popular question."""
        trained = self.turns["prompt"][~test & (self.tasks | self.choice.learned)]
        trained.sort()
        return test & is_in(self.turns["prompt"], trained)

    def _leave_out(self, reason: str, which: Mask) -> None:
        self.left_out[reason] += int((self.tasks & which).sum())
        self.tasks &= ~which

    def _remove_copies(self) -> None:
        choice, turns = self.choice, self.turns
        order = self._best_first(self.tasks)
        copies, twins = exact_duplicates(order, turns["prompt"])
        self._leave_out("duplicate", index_mask(len(turns), copies))
        # So that a conversation's id stays that of its main task, whichever copy is written.
        heirs = turns["main"][copies] & ~turns["main"][twins]
        for twin, copy in zip(twins[heirs].tolist(), copies[heirs].tolist(), strict=True):
            self.named_after.setdefault(twin, int(self.row[copy]))

        order = order[self.tasks[order]]
        sides = [lambda own: choice.ledger.openings.of(self.row[own])]
        copies, _ = near_duplicates(
            order, turns["facts"], sides, choice.config.duplicate_similarity
        )
        self._leave_out("near_duplicate", index_mask(len(turns), copies))

    def _past_limit(self) -> Mask:
        """Follow-ups must not make a file that `grpo` refuses. Approved ones are the last to go."""
        turns = self.turns
        optional = self.tasks & ~turns["main"] & ~turns["own_label"]
        optional[list(self.named_after)] = False
        room = MAX_TASK_BYTES - int(turns["size"][self.tasks & ~optional].sum())
        own = np.flatnonzero(optional)
        if turns["size"][own].sum() <= room:
            return index_mask(len(turns))
        own = own[np.lexsort([turns["prompt"][own], self.origins[own] != APPROVAL])]
        return index_mask(len(turns), own[np.cumsum(turns["size"][own], dtype=np.int64) > room])

    def _best_first(self, wanted: Mask) -> Ints:
        """A label first, then the better reference, then a main task, then by row."""
        choice, turns = self.choice, self.turns
        ranks = np.empty(len(choice.rows), np.int32)
        ranks[choice.best_first(np.ones(len(ranks), bool))] = np.arange(len(ranks))
        merit = turns["labelled"] * np.int8(len(ORIGINS)) + self.origins
        merit = merit * np.int8(2) + turns["main"]
        own = np.flatnonzero(wanted)
        return own[np.lexsort([ranks[self.row[own]], -merit[own]])]

    def _pairs(self) -> Mask:
        own = np.flatnonzero(self.good & (self.turns["rejected"] != 0))
        own = own[np.argsort(~self.choice.kept[self.row[own]], kind="stable")]
        keys = self.turns["content"][own] ^ self.turns["rejected"][own]
        return index_mask(len(self.turns), own[np.unique(keys, return_index=True)[1]])
