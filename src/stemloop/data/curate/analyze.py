"""The second pass: each batch of chats is checked, redacted and measured, by itself."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stemloop.chat.json_text import dumps
from stemloop.data.curate.boilerplate import Boilerplate, Words
from stemloop.data.curate.chat import BAD_REASONS, Chat, correction_chats
from stemloop.data.curate.config import CurateConfig
from stemloop.data.curate.decontaminate import EvalSets
from stemloop.data.curate.features import (
    CODES,
    ROW_FEATURES,
    TURN_FEATURES,
    BatchFeatures,
    RowNames,
)
from stemloop.data.curate.filters import apply_ratings, check_structure, configured_min_scores
from stemloop.data.curate.fingerprints import (
    DuplicateKeys,
    Fingerprints,
    message_content,
    row_name,
    stable_digest,
    value_hash,
)
from stemloop.data.curate.minhash import NUM_HASHES, minhash_signatures
from stemloop.data.curate.pii.redact import Redacted, RedactionRules, redact
from stemloop.data.curate.read_input import CorrectionKey, correction_key
from stemloop.data.curate.spool import pack_chat, unpack_chats
from stemloop.data.curate.tasks import ChatTasks, find_labels
from stemloop.formats.parsed_chat import message_meta
from stemloop.formats.verdicts import MinScores, replies_without_own_rating
from stemloop.records import Json

TableRow = tuple[Any, ...]  # of a ledger's table

# Each task repeats its history, so a conversation's tasks grow with the square of its length.
MAX_FOLLOW_UP_BYTES = 2**26
_TURN_NAME = re.compile(r"/turn-\d+\+*$")


@dataclass(frozen=True)
class Analyzer:
    """`rules` are those of redaction, if it is on."""

    boilerplate: Boilerplate
    rules: RedactionRules | None
    exclusion: EvalSets | None
    wrong_replies: dict[CorrectionKey, Json]
    config: CurateConfig

    @cached_property
    def floors(self) -> MinScores:
        return configured_min_scores(self.config)

    def checked(self, batch: bytes) -> list[Chat]:
        chats = unpack_chats(batch)
        # A batch that an environment has graded was checked before that.
        for chat in (chat for chat in chats if chat.messages and not chat.cut):
            if (key := correction_key(chat)) and key in self.wrong_replies:
                message_meta(chat.messages[-1])["rejected"] = self.wrong_replies[key]
            check_structure(chat, self.boilerplate.stems(chat.messages))
        return chats

    def __call__(self, batch: bytes) -> BatchFeatures:
        """Each step takes the whole batch, which is faster than taking each chat through all."""
        given = self.checked(batch)
        results = [self._redacted(chat) for chat in given]
        every = [own for pair in zip(given, results, strict=True) for own in self._rated(*pair)]
        given, results = [chat for chat, _ in every], [result for _, result in every]
        chats = [result.chat for result in results]
        for result in results:
            result.chat.name = row_name(result)
        names = list(map(_names, given, chats))
        requests = [self._requests(result.masked) for result in results]
        asking = [i for i, own in enumerate(requests) if own]

        prints = [Fingerprints(results[i], requests[i], self.boilerplate) for i in asking]
        compared = [own.conversation() for own in prints]
        rows = np.zeros(len(chats), ROW_FEATURES)
        rows[asking] = [
            (
                0,
                0,
                0,
                *keys[:2],
                *_group_keys(given[i], names[i], own, keys),
                *self._evidence(chats[i]),
            )
            for i, own, keys in zip(asking, prints, compared, strict=True)
        ]
        rows["fault"] = [CODES[chat.reason] for chat in chats]
        rows["host"] = [chat.host for chat in given]
        rows["name"] = [value_hash(own.id) for own in names]
        signatures = np.zeros((3, len(chats), NUM_HASHES), np.uint8)
        signatures[0, asking] = minhash_signatures([own.topic for own in prints])
        signatures[1, asking] = minhash_signatures([own.asked for own in compared])
        signatures[2, asking] = minhash_signatures([own.replied for own in compared])
        lines, pairs = list(map(pack_chat, chats)), zip(asking, prints, strict=True)
        turns = [turn for i, own in pairs for turn in self._turns(i, own, len(lines[i]))]
        return BatchFeatures(
            b"".join(lines),
            rows,
            np.array(turns, TURN_FEATURES),
            signatures,
            list(map(dumps, names)),
            *self._excluded(given, results, requests),
            [own.id for own in names if _TURN_NAME.search(own.id)],
            Counter(kind for result in results for kind in result.kinds),
        )

    def _redacted(self, chat: Chat) -> Redacted:
        result = redact(chat, self.rules) if self.rules else Redacted(chat, chat)
        if not (self.config.originals and chat.may_use_tools):
            result.chat.originals = []
        return result

    def _rated(self, chat: Chat, result: Redacted) -> Iterator[tuple[Chat, Redacted]]:
        """The chat and then each of its corrections, as given and redacted.

        Those are made from the redacted chat, since a later turn may be all that shows a value in
        their history to be private.
        """
        apply_ratings(result.chat, self.floors)
        yield chat, result
        if not (corrections := correction_chats(result.chat)):
            return
        views = zip(
            correction_chats(chat), corrections, correction_chats(result.masked), strict=True
        )
        for given, clean, masked in views:
            if result.chat.reason == "redaction":
                clean.fail("redaction", result.chat.detail)
            check_structure(clean, self.boilerplate.stems(given.messages))
            apply_ratings(clean, self.floors)
            places = {name: getattr(clean, name) for name in ("stem", "fork", "cut", "replies")}
            yield replace(given, **places), Redacted(clean, replace(masked, **places))

    def _excluded(
        self, given: list[Chat], results: list[Redacted], requests: list[dict[int, Words]]
    ) -> tuple[dict[int, str], dict[int, str]]:
        if not self.exclusion:
            return {}, {}
        views = [(i, result.masked, requests[i]) for i, result in enumerate(results)]
        if self.rules:  # an evaluation set may hold a value that only its trace shows as private
            views += [(i, chat, self._requests(chat)) for i, chat in enumerate(given)]
        return self.exclusion.near(views)

    def _requests(self, chat: Chat) -> dict[int, Words]:
        return self.boilerplate.requests(chat.messages, chat.stem) if chat.cut else {}

    def _evidence(self, chat: Chat) -> TableRow:
        """What decides which of several copies stands for all."""
        scores, infos = [chat.scores], [chat.info]
        for own in chat.turn_notes:
            scores.append(own.get("scores", {}))
            infos.append(own.get("info", {}))
        names = {name for own in scores for name, value in own.items() if value is not None}
        filters = len(names & {"feedback", *self.floors}) + (chat.passed is not None)
        rated = len(chat.approved) + sum(map(chat.masks.count, BAD_REASONS))
        grades = [chat.reward, *[own.get("feedback") for own in scores]]
        quality = max(min(sum(filter(None, grades)), 1e30), -1e30)
        fields, labelled = sum(map(len, scores + infos)), any(map(find_labels, infos))
        return (
            filters + rated,
            quality,
            fields,
            labelled,
            chat.is_correction,
            _is_correction_update(chat),
            True,
        )

    def _turns(self, row: int, prints: Fingerprints, size: int) -> list[TableRow]:
        chat, end = prints.clean, len(prints.said)
        tasks, approved = ChatTasks(prints.chat, self.config.follow_ups), set(chat.approved)
        places = chat.replies + [chat.cut] * (chat.cut == end)
        no_task = _task_exclusions(chat, tasks, places, prints.sizes)
        shared, turns = _without_own_rating(chat), []
        withholds = bool(chat.replies) and chat.messages[chat.replies[-1]].get("weight") == 0
        for at in places:
            own, labels = prints.chat.notes(at), tasks.labels(at)
            mask = chat.masks[at] if at < end else "no_reply"
            content = prints.prefixes[at + 1] if at < end else 0
            keys = content, *prints.task(at, labels or ([] if mask else prints.said[at][2]))
            rejected = "rejected" in own and message_content(own["rejected"])
            pair = (
                value_hash(rejected) % 2**32 | 1 if rejected and rejected != prints.said[at] else 0
            )
            later = prints.sizes[-1] - prints.sizes[min(at + 1, end)]
            state = pair, max(size - later, 0), CODES[mask], CODES[no_task[at]]
            kind = at in approved, no_task[at] == "stock", at == chat.cut
            known = bool(labels), tasks.has_own_label(at), "correction" in own
            withheld = withholds and at < end and chat.messages[at].get("weight") == 0
            turns.append((row, at, *keys, *state, *kind, *known, at in shared, withheld))
        return turns


def _names(given: Chat, chat: Chat) -> RowNames:
    # A name that was redacted would be that of many clusters, and a hash would betray it.
    cluster = given.cluster if given.cluster == chat.cluster else None
    return RowNames(chat.where.rpartition(", ")[2], chat.name, cluster)


def _ids(chat: Chat, prints: Fingerprints, content: int) -> TableRow:
    """A correction that curate made has none: it is replaced along with its conversation."""
    call = (chat.replies and chat.notes(chat.replies[-1]).get("id")) or chat.id
    if chat.host or not call:
        return 0, 0
    # A later version of a correction has the same history, but another reply.
    same = prints.prefixes[-2] if chat.is_correction else content
    return value_hash([call, same]), value_hash(call)


def _is_correction_update(chat: Chat) -> bool:
    """`serve` records a correction that was withdrawn as the score `correct`."""
    served = "route" in chat.meta
    return chat.is_correction or any(
        "correction" in own or (served and "correct" in own.get("scores", ()))
        for own in chat.turn_notes
    )


def _without_own_rating(chat: Chat) -> set[int]:
    is_rated = chat.scores or chat.passed is not None
    return replies_without_own_rating(chat.messages, chat.first_reply) if is_rated else set()


def _group_keys(chat: Chat, names: RowNames, prints: Fingerprints, keys: DuplicateKeys) -> TableRow:
    kin = (chat.cluster, chat.task_id, chat.meta.get("session"))
    ticket = int.from_bytes(stable_digest(names.cluster or b" ".join(prints.topic).decode()))
    groups = [value_hash(name) if name else 0 for name in kin]
    return *_ids(chat, prints, keys.content), *groups, ticket, bool(names.cluster)


def _task_exclusions(
    chat: Chat, tasks: ChatTasks, places: list[int], sizes: list[int]
) -> dict[int, str]:
    """For each turn, why it is no task. Past the limit, those with no label are the first to go."""
    if chat.host:  # the task is that of the reply which it corrects
        return dict.fromkeys(places, "elsewhere")
    found = {at: "stock" if chat.is_stock(at) else tasks.why_not(at) for at in places}
    if sizes[-1] * len(places) > (room := MAX_FOLLOW_UP_BYTES):
        approved = set(chat.approved)
        for at in sorted(places, key=lambda at: (not tasks.has_own_label(at), at not in approved)):
            if not found[at] and at != chat.cut and (room := room - sizes[at]) < 0:
                found[at] = "too_long"
    return found
