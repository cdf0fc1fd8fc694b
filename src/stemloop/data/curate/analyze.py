"""Pass 2: checking, redacting and fingerprinting each batch of chats. This runs in the workers."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from stemloop.chat.json_text import dumps
from stemloop.data.curate import features
from stemloop.data.curate.boilerplate import Boilerplate, Words
from stemloop.data.curate.chat import Chat, correction_chats
from stemloop.data.curate.config import CurateConfig
from stemloop.data.curate.decontaminate import EvalSets
from stemloop.data.curate.dedup import NUM_HASHES, minhash_signatures
from stemloop.data.curate.filters import apply_ratings, check_structure, configured_min_scores
from stemloop.data.curate.fingerprints import (
    DuplicateKeys,
    Fingerprints,
    message_content,
    row_name,
    stable_digest,
    value_hash,
)
from stemloop.data.curate.pii.redact import Redacted, RedactionRules, redact
from stemloop.data.curate.read_input import CorrectionKey, correction_key
from stemloop.data.curate.spool import pack_chat, unpack_chats
from stemloop.data.curate.tasks import ChatTasks, find_labels
from stemloop.formats.parsed_chat import message_meta
from stemloop.formats.verdicts import BAD_REASONS, MinScores, replies_without_own_rating
from stemloop.records import Json

TableRow = tuple[Any, ...]  # a row of ROW_FEATURES or TURN_FEATURES, or some of its columns

# Each task repeats its history, so a conversation's tasks grow quadratically with its length.
MAX_FOLLOW_UP_BYTES = 2**26
_INDEX_FIELDS = ("few_shot_end", "shared_end", "prompt_end", "replies")
_TURN_NAME = re.compile(r"/turn-\d+\+*$")


@dataclass(frozen=True)
class Analyzer:
    """Turns a batch of chats into its features. `rules` is None if redaction is off."""

    boilerplate: Boilerplate
    rules: RedactionRules | None
    eval_sets: EvalSets | None
    wrong_replies: dict[CorrectionKey, Json]
    config: CurateConfig

    @cached_property
    def min_scores(self) -> MinScores:
        return configured_min_scores(self.config)

    def load(self, batch: bytes) -> list[Chat]:
        """Unpack a batch and check the structure of each chat."""
        chats = unpack_chats(batch)
        # A batch that an environment has graded has been checked already.
        for chat in (chat for chat in chats if chat.messages and not chat.prompt_end):
            if (key := correction_key(chat)) and key in self.wrong_replies:
                message_meta(chat.messages[-1])["rejected"] = self.wrong_replies[key]
            check_structure(chat, self.boilerplate.shared_prefixes(chat.messages))
        return chats

    def __call__(self, batch: bytes) -> features.BatchFeatures:
        """Each step runs over the whole batch, which is faster than going chat by chat."""
        raw = self.load(batch)
        results = [self._redact(chat) for chat in raw]
        expanded = list(chain.from_iterable(map(self._with_corrections, raw, results)))
        raw, results = [chat for chat, _ in expanded], [result for _, result in expanded]
        chats = [result.chat for result in results]
        for result in results:
            result.chat.name = row_name(result)
        names = list(map(_names, raw, chats))
        requests = [self._requests(result.masked) for result in results]
        asking = [i for i, one in enumerate(requests) if one]

        fingerprints = [Fingerprints(results[i], requests[i], self.boilerplate) for i in asking]
        compared = [one.conversation() for one in fingerprints]
        rows = np.zeros(len(chats), features.ROW_FEATURES)
        rows[asking] = [  # the first three columns are set below, for every row
            (0, 0, 0, *_key_columns(raw[i], names[i], one, keys), *self._evidence(chats[i]))
            for i, one, keys in zip(asking, fingerprints, compared, strict=True)
        ]
        rows["fault"] = [features.CODES[chat.reason] for chat in chats]
        rows["rows_back"] = [chat.rows_back for chat in raw]
        rows["name"] = [value_hash(one.id) for one in names]
        signatures = np.zeros((3, len(chats), NUM_HASHES), np.uint8)
        signatures[0, asking] = minhash_signatures([one.topic for one in fingerprints])
        signatures[1, asking] = minhash_signatures([one.request_words for one in compared])
        signatures[2, asking] = minhash_signatures([one.reply_words for one in compared])
        lines, pairs = list(map(pack_chat, chats)), zip(asking, fingerprints, strict=True)
        turns = [turn for i, one in pairs for turn in self._turns(i, one, len(lines[i]))]
        return features.BatchFeatures(
            b"".join(lines),
            rows,
            np.array(turns, features.TURN_FEATURES),
            signatures,
            list(map(dumps, names)),
            *self._near_eval(raw, results, requests),
            [one.id for one in names if _TURN_NAME.search(one.id)],
            Counter(kind for result in results for kind in result.kinds),
        )

    def _redact(self, chat: Chat) -> Redacted:
        result = redact(chat, self.rules) if self.rules else Redacted(chat, chat)
        if not (self.config.originals and chat.may_use_tools):
            result.chat.originals = []
        return result

    def _with_corrections(self, chat: Chat, result: Redacted) -> Iterator[tuple[Chat, Redacted]]:
        """Apply ratings, then yield the chat and each of its corrections, raw and redacted.

        Corrections are made from the redacted chat, since only a later turn may reveal that a value
        in their history is private.
        """
        apply_ratings(result.chat, self.min_scores)
        yield chat, result
        if not (corrections := correction_chats(result.chat)):
            return
        views = zip(corrections, *map(correction_chats, (chat, result.masked)), strict=True)
        for clean, raw, masked in views:
            if result.chat.reason == "redaction":
                clean.fail("redaction", result.chat.detail)
            check_structure(clean, self.boilerplate.shared_prefixes(raw.messages))
            apply_ratings(clean, self.min_scores)
            positions = {name: getattr(clean, name) for name in _INDEX_FIELDS}
            yield replace(raw, **positions), Redacted(clean, replace(masked, **positions))

    def _near_eval(
        self, raw: list[Chat], results: list[Redacted], requests: list[dict[int, Words]]
    ) -> tuple[dict[int, str], dict[int, str]]:
        if not self.eval_sets:
            return {}, {}
        views = [(i, result.masked, requests[i]) for i, result in enumerate(results)]
        if self.rules:  # an evaluation set may hold a value that only the trace shows to be private
            views += [(i, chat, self._requests(chat)) for i, chat in enumerate(raw)]
        return self.eval_sets.near(views)

    def _requests(self, chat: Chat) -> dict[int, Words]:
        if not chat.prompt_end:
            return {}
        return self.boilerplate.requests(chat.messages, chat.few_shot_end)

    def _evidence(self, chat: Chat) -> TableRow:
        """The columns from "evidence" on, which decide which of several duplicates is kept."""
        scores, infos = [chat.scores], [chat.info]
        for one in chat.message_metas:
            scores.append(one.get("scores", {}))
            infos.append(one.get("info", {}))
        names = {name for one in scores for name, value in one.items() if value is not None}
        filters = len(names & {"feedback", *self.min_scores}) + (chat.passed is not None)
        rated = len(chat.approved) + sum(map(chat.masks.count, BAD_REASONS))
        grades = [chat.reward, *[one.get("feedback") for one in scores]]
        quality = max(min(sum(filter(None, grades)), 1e30), -1e30)
        fields, labelled = sum(map(len, scores + infos)), any(map(find_labels, infos))
        is_update = _is_correction_update(chat)
        return filters + rated, quality, fields, labelled, chat.is_correction, is_update, True

    def _turns(self, row: int, fingerprints: Fingerprints, size: int) -> list[TableRow]:
        """The chat's rows of TURN_FEATURES. `size` is its bytes when packed."""
        chat, contents, end = fingerprints.clean, fingerprints.contents, len(fingerprints.contents)
        tasks, approved = ChatTasks(fingerprints.chat, self.config.follow_ups), set(chat.approved)
        indices = chat.replies + [chat.prompt_end] * (chat.prompt_end == end)
        no_task = _task_exclusions(chat, tasks, indices, fingerprints.sizes)
        is_rated, turns = chat.scores or chat.passed is not None, []
        shared = replies_without_own_rating(chat.messages, chat.first_reply) if is_rated else ()
        withholds = bool(chat.replies) and chat.messages[chat.replies[-1]].get("weight") == 0
        for at in indices:
            meta, labels = fingerprints.chat.meta_at(at), tasks.labels(at)
            mask = chat.masks[at] if at < end else "no_reply"
            content = fingerprints.prefixes[at + 1] if at < end else 0
            answer = labels or ([] if mask else contents[at][2])
            keys = content, *fingerprints.task(at, answer)
            rejected = "rejected" in meta and message_content(meta["rejected"])
            pair = value_hash(rejected) % 2**32 | 1 if rejected and rejected != contents[at] else 0
            later = fingerprints.sizes[-1] - fingerprints.sizes[min(at + 1, end)]
            state = pair, max(size - later, 0), features.CODES[mask], features.CODES[no_task[at]]
            kind = at in approved, no_task[at] == "canned", at == chat.prompt_end
            known = bool(labels), tasks.has_own_label(at), "correction" in meta
            withheld = withholds and at < end and chat.messages[at].get("weight") == 0
            turns.append((row, at, *keys, *state, *kind, *known, at in shared, withheld))
        return turns


def _names(raw: Chat, chat: Chat) -> features.RowNames:
    # A redacted name could be shared by many clusters, and a hash of the original would leak it.
    cluster = raw.cluster if raw.cluster == chat.cluster else None
    return features.RowNames(chat.where.rpartition(", ")[2], chat.name, cluster)


def _key_columns(
    chat: Chat, names: features.RowNames, fingerprints: Fingerprints, keys: DuplicateKeys
) -> TableRow:
    """The columns from "content" to "named"."""
    ids = 0, 0  # a correction that curate made is replaced with its source
    call = (chat.replies and chat.meta_at(chat.replies[-1]).get("id")) or chat.id
    if call and not chat.rows_back:
        # A later version of a correction has the same history, but another reply.
        same = fingerprints.prefixes[-2] if chat.is_correction else keys.content
        ids = value_hash([call, same]), value_hash(call)
    groups = (chat.cluster, chat.task_id, chat.meta.get("session"))
    hashes = [value_hash(name) if name else 0 for name in groups]
    split_hash = stable_digest(names.cluster or b" ".join(fingerprints.topic).decode())
    return *keys[:2], *ids, *hashes, int.from_bytes(split_hash), bool(names.cluster)


def _is_correction_update(chat: Chat) -> bool:
    """Whether it gives or withdraws a correction. `serve` records the latter as `correct`."""
    served = "route" in chat.meta
    return chat.is_correction or any(
        "correction" in meta or (served and "correct" in meta.get("scores", ()))
        for meta in chat.message_metas
    )


def _task_exclusions(
    chat: Chat, tasks: ChatTasks, indices: list[int], sizes: list[int]
) -> dict[int, str]:
    """For each turn, why it is not a task, or "". Over the size limit, unlabelled ones go first."""
    if chat.rows_back:  # the task is that of the reply which it corrects
        return dict.fromkeys(indices, "elsewhere")
    reasons = {at: "canned" if chat.is_canned(at) else tasks.exclusion(at) for at in indices}
    if sizes[-1] * len(indices) > (room := MAX_FOLLOW_UP_BYTES):
        approved = set(chat.approved)
        for at in sorted(indices, key=lambda at: (not tasks.has_own_label(at), at not in approved)):
            if not reasons[at] and at != chat.prompt_end and (room := room - sizes[at]) < 0:
                reasons[at] = "too_long"
    return reasons
