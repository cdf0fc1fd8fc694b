"""Examining chats a batch at a time, and the few numbers that memory keeps of each."""

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import Any

import numpy as np
import orjson

from stemloop.config.curation import CurateConfig
from stemloop.data.curate.chats import Chat
from stemloop.data.curate.checks import calls_in, check_ratings, check_structure, verdicts
from stemloop.data.curate.exclusion import Exclusion
from stemloop.data.curate.minhash import HASHES, sign
from stemloop.data.curate.redact import Redacted, Rules, originals_in, redact
from stemloop.data.curate.spool import encoded
from stemloop.data.curate.wording import (
    Boilerplate,
    Words,
    is_figure,
    masked,
    opening,
    symbols,
    words,
)
from stemloop.records import Json

Grader = Callable[[Sequence[Chat]], None]

SHORT = 80  # words, up to which every figure, symbol and negation in a request matters
TERSE = 8  # words, up to which all of a reply matters
NEGATIONS = frozenset(b"no not never cannot t".split())  # t is the end of "can't"
LABELS = ("expected_", "target_tool_name", "answer", "solution")
ROW = np.dtype(
    [
        ("content", "i8"),  # equal for exact duplicates
        ("facts", "i8"),  # what near duplicates must agree in: turns, calls and figures
        ("prompt", "i8"),  # the same two, for the task
        ("prompt_facts", "i8"),
        ("id", "i8"),  # or 0
        ("family", "i8"),  # its cluster, or 0
        ("task", "i8"),  # its task_id, or 0
        ("session", "i8"),  # its meta.session, or 0
        ("ticket", "u8"),  # decides the side of a cluster that it founds
        ("verdicts", "i2"),
        ("quality", "f4"),
        ("fields", "i4"),  # how many scores and labels of any name it has
        ("labelled", "?"),
        ("asks", "?"),  # whether it has a request at all
    ]
)


def digest(value: Any) -> bytes:
    return hashlib.blake2b(encoded(value), digest_size=8).digest()


def labels_in(info: Json) -> Json:
    """The fields that hold a right answer, by the names that the built-in environments use."""
    inner = info.get("metadata")
    fields = inner | info if isinstance(inner, dict) else info
    return {key: value for key, value in fields.items() if key.startswith(LABELS)}


def _key(value: Any) -> int:
    """For equality within this process, whatever the order of an object's keys."""
    try:
        return hash(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))
    except orjson.JSONEncodeError:
        return hash(encoded(value))


def _said(messages: Sequence[Json]) -> list[Any]:
    """Without the ids of calls, which differ each time."""
    return [
        (m["role"], m["content"].strip(), [call["function"] for call in m.get("tool_calls", ())])
        for m in messages
    ]


def _figures(text: Words) -> tuple[bytes, ...]:
    return tuple(filter(is_figure, filterfalse(bytes.isalpha, text)))


def _details(own: Words, text: str) -> tuple[Any, ...]:
    """What changes a short text's meaning, but hardly its wording."""
    if len(own) > SHORT:
        return ()
    return _figures(own), symbols(text), sum(map(NEGATIONS.__contains__, own))


def _context(said: Sequence[Any]) -> tuple[bytes, ...]:
    """A system prompt may hold the document that is asked about. Its clock doesn't count."""
    texts = (text.encode(errors="replace") for role, text, _ in said if role == "system")
    return tuple(text.translate(None, b"0123456789") for text in texts)


class Ledger:
    def __init__(
        self,
        count: int,
        config: CurateConfig,
        boilerplate: Boilerplate,
        exclusion: Exclusion | None,
        grader: Grader | None,
        rules: Rules | None,
    ) -> None:
        """`rules` are those of redaction, if it is on."""
        self.config, self.boilerplate, self.rules = config, boilerplate, rules
        self.exclusion, self.grader = exclusion, grader
        self.rows = np.zeros(count, ROW)
        self.openings, self.requests, self.replies = np.zeros((3, count, HASHES), np.uint8)
        self.faults: list[str] = []
        self.places: list[str] = []
        self.names: list[str | None] = []  # of clusters
        self.excluded: dict[int, str] = {}
        self.redactions: Counter[str] = Counter()

    def add(self, chats: list[Chat]) -> list[Chat]:
        """Check, grade and redact the next chats."""
        at = slice(len(self.faults), len(self.faults) + len(chats))
        stems = [self._check(chat) for chat in chats]
        if self.grader:
            self.grader(chats)
        given, results = chats, [self._rated(chat) for chat in chats]
        chats, views = [own.chat for own in results], [own.masked for own in results]
        starts, forks = zip(*stems, strict=True)
        requests = list(map(self._requests, views, starts))
        measured = map(self._measure, given, results, forks, requests)
        rows, *texts = zip(*measured, strict=True)
        self.rows[at] = list(rows)
        self.openings[at], self.requests[at], self.replies[at] = map(sign, texts)
        if self.exclusion:
            near = self.exclusion.near(views, requests)
            if (
                self.rules
            ):  # an evaluation set may hold a value that only its trace shows as private
                as_given = self.exclusion.near(given, list(map(self._requests, given, starts)))
                near = [one or other for one, other in zip(near, as_given, strict=True)]
            self.excluded |= {i: where for i, where in enumerate(near, at.start) if where}
        self.faults += [sys.intern(chat.reason) for chat in chats]
        self.places += [chat.where.rpartition(", ")[2] for chat in chats]
        # A name that was redacted would be that of many clusters.
        self.names += [
            old.cluster if old.cluster == new.cluster else None
            for old, new in zip(given, chats, strict=True)
        ]
        return chats

    def _check(self, chat: Chat) -> tuple[int, int]:
        """Find where the model's own messages start, and where the task's prompt ends."""
        messages = chat.messages
        stem, fork = self.boilerplate.stems(messages)
        asked = [i for i in range(stem, len(messages)) if messages[i]["role"] == "user"]
        if not any(messages[i]["content"].strip() for i in asked):
            chat.fail("no_prompt", "no user asks anything")
            return 0, 0
        replies = [i for i, m in enumerate(messages) if m["role"] == "assistant"] + [len(messages)]
        own = next(i for i in replies if i > asked[0] and i >= (chat.start or 0))
        chat.cut = own if chat.start else next(i for i in replies if i > asked[-1])
        check_structure(chat, own)
        return stem, fork

    def _requests(self, chat: Chat, stem: int) -> dict[int, Words]:
        return self.boilerplate.requests(chat.messages, stem) if chat.cut else {}

    def _rated(self, chat: Chat) -> Redacted:
        result = redact(chat, self.rules) if self.rules else Redacted(chat, chat, Counter())
        self.redactions.update(result.counts)
        if not (self.config.originals and chat.may_use_tools):
            result.chat.originals = []
        check_ratings(result.chat, self.config)
        return result

    def _measure(
        self, given: Chat, redacted: Redacted, fork: int, requests: dict[int, Words]
    ) -> tuple[tuple[Any, ...], Words, Words, Words]:
        """Its row, and the words of its opening, its requests and its replies."""
        if not requests:
            return (0,) * len(ROW.descr), [], [], []
        clean, chat, _ = redacted
        said, tools = _said(chat.messages), _key(chat.tools)
        first = opening(requests)
        topic = masked(requests[first])
        asked = [word for i, text in requests.items() if i >= fork for word in text]
        ask, reply = (
            " ".join(text for role, text, _ in said[fork:] if role == side)
            for side in ("user", "assistant")
        )
        replied = words(reply)
        gist = (*replied, symbols(reply)) if len(replied) <= TERSE else _figures(replied)
        steps = [(role, calls) for role, _, calls in said[fork:]]
        facts = _key([[turn for turn in said[:fork] if turn[0] != "system"], steps, chat.start])

        labels = labels_in(chat.info)
        context = [turn for i, turn in enumerate(said[: chat.cut]) if i != first]
        # To a tool that looks them up, two customers who ask the same are two tasks.
        people = {old.lower() for _, _, old in originals_in(clean.messages[: chat.cut], clean)}
        around = hash((_key(context), tools, frozenset(people)))
        request = said[first][1] if first < chat.cut else ""
        lead = self.boilerplate.lead(said[first][1])  # the same text may be put to two uses
        details = lead, _details(requests[first], request) or _figures(requests[first])
        answer = [] if clean.reason else list(calls_in(chat.messages[chat.cut : chat.cut + 1]))
        grades = [x for x in (chat.scores.get("feedback"), chat.reward) if x is not None]
        name = given.cluster if given.cluster == clean.cluster else None  # a hash would betray it
        row = (
            hash((_key(said), tools, chat.start)),
            hash((facts, _context(said), lead, _details(asked, ask), gist)),
            hash((around, " ".join(request.casefold().split()))),
            hash((around, details, _key(labels or answer), bool(request))),
            hash(given.id) if given.id else 0,
            hash(given.cluster) if given.cluster else 0,
            hash(given.task_id) if given.task_id else 0,
            _key(session) if (session := given.meta.get("session")) else 0,
            int.from_bytes(digest(name or b" ".join(topic).decode())),
            verdicts(chat, self.config),
            max(min(sum(grades), 1e30), -1e30),
            len(chat.scores) + len(chat.info),
            bool(labels),
            True,
        )
        return row, topic, asked, replied
