"""The second pass: each batch of chats is checked, redacted and measured, by itself."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stemloop.config.curation import CurateConfig
from stemloop.data.curate.chats import BAD, Chat, corrections_of
from stemloop.data.curate.checks import calls_in, check_ratings, check_structure, floors_of
from stemloop.data.curate.exclusion import Exclusion
from stemloop.data.curate.fingerprints import Fingerprints, digest, key_of, name_of, said
from stemloop.data.curate.ledger import CODES, ROW, TURN, Examined, Names
from stemloop.data.curate.minhash import sign
from stemloop.data.curate.reading import Corrected, corrected_by
from stemloop.data.curate.redact import Redacted, Rules, redact
from stemloop.data.curate.spool import packed, unpacked
from stemloop.data.curate.tasks import Tasks, labels_in
from stemloop.data.curate.wording import Boilerplate, Words
from stemloop.formats.parts import notes
from stemloop.formats.turns import Floors
from stemloop.records import Json
from stemloop.store.json_text import dumps

Record = tuple[Any, ...]  # of a ledger's table

# Each task repeats its history, so a conversation's tasks grow with the square of its length.
MAX_FOLLOW_UP_BYTES = 2**26
_TURN_NAME = re.compile(r"/turn-\d+\+*$")


@dataclass(frozen=True)
class Examiner:
    """`rules` are those of redaction, if it is on."""

    boilerplate: Boilerplate
    rules: Rules | None
    exclusion: Exclusion | None
    wrong_replies: dict[Corrected, Json]
    config: CurateConfig

    @cached_property
    def floors(self) -> Floors:
        return floors_of(self.config)

    def checked(self, batch: bytes) -> list[Chat]:
        chats = unpacked(batch)
        # A batch that an environment has graded was checked before that.
        for chat in (chat for chat in chats if chat.messages and not chat.cut):
            if (key := corrected_by(chat)) and key in self.wrong_replies:
                notes(chat.messages[-1])["rejected"] = self.wrong_replies[key]
            check_structure(chat, self.boilerplate.stems(chat.messages))
        return chats

    def __call__(self, batch: bytes) -> Examined:
        views = [pair for chat in self.checked(batch) for pair in self._redacted(chat)]
        given, results = [chat for chat, _ in views], [result for _, result in views]
        requests = [self._requests(result.masked) for result in results]
        rows, turns, names = [], [], []
        texts: list[tuple[Words, Words, Words]] = []
        for i, (old, result, asked) in enumerate(zip(given, results, requests, strict=True)):
            chat = result.chat
            # A name that was redacted would be that of many clusters, and a hash would betray it.
            cluster = old.cluster if old.cluster == chat.cluster else None
            names.append(Names(chat.where.rpartition(", ")[2], name_of(chat), cluster))
            head = CODES[chat.reason], old.host, key_of(names[-1].id)
            if not asked:
                rows.append((*head, *[0] * (len(ROW.descr) - len(head))))
                texts.append(([], [], []))
                continue
            prints = Fingerprints(result, asked, self.boilerplate)
            content, facts, *words = prints.conversation()
            ticket = int.from_bytes(digest(cluster or b" ".join(prints.topic).decode()))
            keys = content, facts, *_kin(old), ticket
            rows.append((*head, *keys, *self._evidence(chat), bool(cluster), True))
            texts.append((prints.topic, words[0], words[1]))
            turns += self._turns(i, chat, prints)
        openings, asking, replying = (sign(side) for side in zip(*texts, strict=True))
        return Examined(
            packed(result.chat for result in results),
            np.array(rows, ROW),
            np.array(turns, TURN),
            openings,
            asking,
            replying,
            list(map(dumps, names)),
            *self._excluded(given, results, requests),
            [own.id for own in names if _TURN_NAME.search(own.id)],
            Counter(kind for result in results for kind in result.counts.elements()),
        )

    def _redacted(self, chat: Chat) -> Iterator[tuple[Chat, Redacted]]:
        """The chat and then each of its corrections, as given and redacted.

        Those are made from the redacted chat, since a later turn may be all that shows a value in
        their history to be private.
        """
        result = redact(chat, self.rules) if self.rules else Redacted(chat, chat, Counter())
        if not (self.config.originals and chat.may_use_tools):
            result.chat.originals = []
        check_ratings(result.chat, self.floors)
        yield chat, result
        if not (corrections := corrections_of(result.chat)):
            return
        views = zip(corrections_of(chat), corrections, corrections_of(result.masked), strict=True)
        for given, clean, masked in views:
            if result.chat.reason == "redaction":
                clean.fail("redaction", result.chat.detail)
            check_structure(clean, self.boilerplate.stems(given.messages))
            check_ratings(clean, self.floors)
            places = {name: getattr(clean, name) for name in ("stem", "fork", "cut", "replies")}
            yield replace(given, **places), Redacted(clean, replace(masked, **places), Counter())

    def _requests(self, chat: Chat) -> dict[int, Words]:
        return self.boilerplate.requests(chat.messages, chat.stem) if chat.cut else {}

    def _excluded(
        self, given: list[Chat], results: list[Redacted], requests: list[dict[int, Words]]
    ) -> tuple[dict[int, str], dict[int, str]]:
        if not self.exclusion:
            return {}, {}
        near, later = self.exclusion.near([result.masked for result in results], requests)
        if self.rules:  # an evaluation set may hold a value that only its trace shows as private
            as_given = self.exclusion.near(given, list(map(self._requests, given)))
            near, later = as_given[0] | near, as_given[1] | later
        return near, later

    def _evidence(self, chat: Chat) -> Record:
        """What decides which of several copies stands for all."""
        known = [chat.notes(at) for at in chat.replies]
        scores = [chat.scores, *(own["scores"] for own in known if own.get("scores"))]
        names = {name for own in scores for name, value in own.items() if value is not None}
        filters = len(names & {"feedback", *self.floors}) + (chat.passed is not None)
        rated = len(chat.approved) + sum(reason in BAD for reason in chat.masks)
        grades = [chat.reward, *(own.get("feedback") for own in scores)]
        quality = max(min(sum(filter(None, grades)), 1e30), -1e30)
        infos = [chat.info, *(chat.labels(at) for at in chat.replies)]
        fields = sum(map(len, scores + infos))
        return filters + rated, quality, fields, any(map(labels_in, infos)), chat.is_correction

    def _turns(self, row: int, chat: Chat, prints: Fingerprints) -> list[Record]:
        tasks, approved = Tasks(prints.chat, self.config.follow_ups), set(chat.approved)
        places = chat.replies + [chat.cut] * (chat.cut == len(chat.messages))
        no_task = _not_tasks(chat, tasks, places, prints.sizes)
        turns = []
        for at in places:
            replied, own = at < len(chat.messages), prints.chat.notes(at)
            mask = chat.masks[at] if replied else "no_reply"
            labels = labels_in(tasks.given(at))
            answer = labels or ([] if mask else list(calls_in(prints.chat.messages[at : at + 1])))
            rejected = own.get("rejected") and said(own["rejected"])
            paired = rejected and rejected != prints.said[at]
            keys = prints.prefixes[at + 1] if replied else 0, *prints.task(at, answer)
            state = key_of(rejected) % 2**32 | 1 if paired else 0, CODES[mask], CODES[no_task[at]]
            kind = at in approved, chat.is_stock(at), at == chat.cut
            known = bool(labels), tasks.has_own_label(at), "correction" in own
            turns.append((row, at, *keys, *state, *kind, *known))
        return turns


def _kin(chat: Chat) -> Record:
    """A correction that was made from its conversation is replaced only along with that."""
    names = (not chat.host and chat.id, chat.cluster, chat.task_id, chat.meta.get("session"))
    return tuple(key_of(name) if name else 0 for name in names)


def _not_tasks(chat: Chat, tasks: Tasks, places: list[int], sizes: list[int]) -> dict[int, str]:
    """For each turn, why it is no task. Past the limit, those with no label are the first to go."""
    if chat.host:  # the task is that of the reply which it corrects
        return dict.fromkeys(places, "elsewhere")
    found = {at: "stock" if chat.is_stock(at) else tasks.why_not(at) for at in places}
    if sum(sizes[at] for at in places) > (room := MAX_FOLLOW_UP_BYTES):
        approved = set(chat.approved)
        for at in sorted(places, key=lambda at: (not tasks.has_own_label(at), at not in approved)):
            if not found[at] and at != chat.cut and (room := room - sizes[at]) < 0:
                found[at] = "too_long"
    return found
