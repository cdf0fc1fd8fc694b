"""The hashes and words by which conversations and their turns are compared."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate, filterfalse
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from stemloop.chat.json_text import dumps
from stemloop.chat.messages import strip_metadata
from stemloop.data.curate.boilerplate import (
    Boilerplate,
    Words,
    has_digit,
    mask_numbers,
    opening_request,
    split_words,
    symbols,
    text_hash,
)
from stemloop.data.curate.pii.redact import Redacted, originals_in
from stemloop.data.curate.text_cache import TextCache, cache_last
from stemloop.records import Json

MessageContent = tuple[str, str, list[Json]]

SHORT_REQUEST_WORDS = (
    80  # words, up to which every figure, symbol and negation in a request matters
)
SHORT_REPLY_WORDS = 8  # words, up to which all of a reply matters
NEGATIONS = frozenset(b"no not never cannot t".split())  # t is the end of "can't"


def stable_digest(value: Any) -> bytes:
    """For ids and for the split, so it must never change."""
    return hashlib.blake2b(dumps(value), digest_size=8).digest()


def value_hash(value: Any) -> int:
    """For equality, whatever the order of an object's keys. It fits a signed 64-bit integer."""
    return xxh3_64_intdigest(dumps(value, sort_keys=True)) >> 1


_tools_hash = cache_last(value_hash)


def message_content(message: Json) -> MessageContent:
    """Without the ids of calls, which differ each time."""
    calls = [call["function"] for call in message["tool_calls"]] if "tool_calls" in message else []
    return message["role"], message["content"].strip(), calls


class DuplicateKeys(NamedTuple):
    content: int  # the key of its duplicates
    facts: int  # what its near duplicates must agree in
    asked: Words
    replied: Words


class Fingerprints:
    """Of one conversation, with its private values masked. Takes time linear in its length."""

    def __init__(
        self, redacted: Redacted, requests: dict[int, Words], boilerplate: Boilerplate
    ) -> None:
        self.clean, self.chat, self.requests = redacted.chat, redacted.masked, requests
        self.said = list(map(message_content, self.chat.messages))
        self.first = opening_request(requests)
        self.topic = mask_numbers(requests[self.first])
        request = self.said[self.first][1]
        self.lead = boilerplate.lead(request)  # the same text may be put to two uses
        self.request = text_hash(" ".join(request.casefold().split()))
        own = requests[self.first]
        self._details = _details(own, request)
        self.details = value_hash([self.lead, self._details or _numbers(own)])

        # By the length of a prefix: its hash, that without the opening request, and its bytes.
        # Unlike that of a text, the `hash` of integers is the same in every process.
        texts = [dumps(turn, sort_keys=True) for turn in self.said]
        keys = [_tools_hash(self.chat.tools), *map(xxh3_64_intdigest, texts)]
        self.prefixes = list(accumulate(keys, _chain_hash))
        keys[self.first + 1] = 0
        self.contexts = list(accumulate(keys, _chain_hash))
        self.sizes = list(accumulate(map(len, texts), initial=0))
        self._people: frozenset[int] = frozenset()
        self._searched = 0

    def conversation(self) -> DuplicateKeys:
        """What follows the last reply is not learned, and so does not count."""
        chat, fork = self.chat, self.chat.fork
        end = chat.replies[-1] + 1 if chat.replies else len(self.said)
        own = self.said[fork:end]
        asked = [word for i, text in self.requests.items() if fork <= i < end for word in text]
        ask = " ".join([text for role, text, _ in own if role == "user"])
        reply = " ".join([text for role, text, _ in own if role == "assistant"])
        replied = split_words(reply)
        gist = (
            (*replied, symbols(reply)) if len(replied) <= SHORT_REPLY_WORDS else _numbers(replied)
        )
        # Copies that each teach another turn are no duplicates.
        taught = chat.start, [i for i in chat.replies if chat.messages[i].get("weight") == 0]
        shared = [turn for turn in self.said[:fork] if turn[0] != "system"]
        steps = [(role, calls) for role, _, calls in own]
        is_opening = (asked, ask) == (self.requests[self.first], self.said[self.first][1])
        details = self._details if is_opening else _details(asked, ask)
        facts = [shared, steps, taught, _system_hashes(self.said), self.lead, details, gist]
        return DuplicateKeys(
            value_hash([self.prefixes[end], taught]), value_hash(facts), asked, replied
        )

    def task(self, at: int, answer: Any) -> tuple[int, int]:
        """The same two keys for the task whose prompt has `at` messages. `at` must not fall."""
        # To a tool that looks them up, two customers who ask the same are two tasks.
        if len(self._people) < len(self.clean.originals):
            new = list(map(message_content, self.clean.messages[self._searched : at]))
            self._people |= {text_hash(old.lower()) for _, _, old in originals_in(new, self.clean)}
        self._searched, asks = at, self.first < at
        around = hash((self.contexts[at], self._people, asks))
        facts = hash((around, self.details, value_hash(answer) if answer else 0))
        return hash((around, asks and self.request)), facts


def _chain_hash(before: int, key: int) -> int:
    return hash((before, key))


def _numbers(text: Words) -> tuple[bytes, ...]:
    return tuple(filter(has_digit, filterfalse(bytes.isalpha, text)))


def _details(own: Words, text: str) -> tuple[Any, ...]:
    """What changes a short text's meaning, but hardly its wording."""
    if len(own) > SHORT_REQUEST_WORDS:
        return ()
    return _numbers(own), symbols(text), sum(map(NEGATIONS.__contains__, own))


def _system_hashes(turns: Sequence[MessageContent]) -> list[int]:
    """A system prompt may hold the document that is asked about. Its clock doesn't count."""
    return [
        key for role, text, _ in turns if role == "system" for key in _hash_without_digits(text)
    ]


@TextCache
def _hash_without_digits(text: str) -> list[int]:
    return [xxh3_64_intdigest(text.encode(errors="replace").translate(None, b"0123456789"))]


def row_name(redacted: Redacted) -> str:
    """What its id is made from. A hash is of the masked messages, so no stand-in changes it."""
    if name := redacted.chat.id or redacted.chat.task_id:
        return name
    messages = redacted.masked.messages
    return stable_digest(
        [strip_metadata(m) | ({"weight": 0} if m.get("weight") == 0 else {}) for m in messages]
    ).hex()
