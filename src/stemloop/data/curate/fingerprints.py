"""The hashes and word lists by which conversations and tasks are compared."""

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

SHORT_REQUEST_WORDS = 80  # up to this length, every number, symbol and negation must match
SHORT_REPLY_WORDS = 8  # up to this length, the whole reply must match
NEGATIONS = frozenset(b"no not never cannot t".split())  # t is the end of "can't"


def stable_digest(value: Any) -> bytes:
    """The hash behind ids and the train/test split. It must never change."""
    return hashlib.blake2b(dumps(value), digest_size=8).digest()


def value_hash(value: Any) -> int:
    """A 63-bit hash of a JSON value, whatever the order of its keys."""
    return xxh3_64_intdigest(dumps(value, sort_keys=True)) >> 1


_tools_hash = cache_last(value_hash)


def _chain_hash(before: int, key: int) -> int:
    return hash((before, key))


def message_content(message: Json) -> MessageContent:
    """A message's role, text and tool calls, without the calls' ids, which vary."""
    calls = [call["function"] for call in message["tool_calls"]] if "tool_calls" in message else []
    return message["role"], message["content"].strip(), calls


class DuplicateKeys(NamedTuple):
    content: int  # equal for exact duplicates
    near_key: int  # must be equal for near duplicates
    request_words: Words
    reply_words: Words


class Fingerprints:
    """The hashes of one conversation, with its PII masked. They take time linear in its length."""

    def __init__(
        self, redacted: Redacted, requests: dict[int, Words], boilerplate: Boilerplate
    ) -> None:
        self.clean, self.chat, self.requests = redacted.chat, redacted.masked, requests
        self.contents = list(map(message_content, self.chat.messages))
        self.first = opening_request(requests)
        self.topic = mask_numbers(requests[self.first])
        request = self.contents[self.first][1]
        self.instruction = boilerplate.instruction(request)  # the same text may be put to two uses
        self.request = text_hash(" ".join(request.casefold().split()))
        words = requests[self.first]
        self._details = _details(words, request)
        self.details = value_hash([self.instruction, self._details or _numbers(words)])

        # By prefix length: its hash, its hash without the opening request, and its bytes. Python's
        # `hash` of integers, unlike that of text, is the same in every process.
        texts = [dumps(turn, sort_keys=True) for turn in self.contents]
        keys = [_tools_hash(self.chat.tools), *map(xxh3_64_intdigest, texts)]
        self.prefixes = list(accumulate(keys, _chain_hash))
        keys[self.first + 1] = 0
        self.contexts = list(accumulate(keys, _chain_hash))
        self.sizes = list(accumulate(map(len, texts), initial=0))
        self._people: frozenset[int] = frozenset()
        self._searched = 0

    def conversation(self) -> DuplicateKeys:
        """The keys of the conversation up to its last reply. What follows is not learned."""
        chat, shared_end = self.chat, self.chat.shared_end
        end = chat.replies[-1] + 1 if chat.replies else len(self.contents)
        turns = self.contents[shared_end:end]
        request_words = [w for i, ws in self.requests.items() if shared_end <= i < end for w in ws]
        request = " ".join([text for role, text, _ in turns if role == "user"])
        reply = " ".join([text for role, text, _ in turns if role == "assistant"])
        reply_words = split_words(reply)
        is_short = len(reply_words) <= SHORT_REPLY_WORDS
        reply_key = (*reply_words, symbols(reply)) if is_short else _numbers(reply_words)
        # Copies that each train a different turn are not duplicates.
        learned = chat.start, [i for i in chat.replies if chat.messages[i].get("weight") == 0]
        shared = [turn for turn in self.contents[:shared_end] if turn[0] != "system"]
        steps = [(role, calls) for role, _, calls in turns]
        opening = self.requests[self.first], self.contents[self.first][1]
        is_opening = (request_words, request) == opening
        details = self._details if is_opening else _details(request_words, request)
        system = _system_hashes(self.contents)
        must_match = [shared, steps, learned, system, self.instruction, details, reply_key]
        content = value_hash([self.prefixes[end], learned])
        return DuplicateKeys(content, value_hash(must_match), request_words, reply_words)

    def task(self, at: int, answer: Any) -> tuple[int, int]:
        """The exact and near-duplicate keys of the task at message `at`. Call in order of `at`."""
        # For a tool that looks customers up, the same request from two customers is two tasks.
        if len(self._people) < len(self.clean.originals):
            new = list(map(message_content, self.clean.messages[self._searched : at]))
            self._people |= {text_hash(old.lower()) for _, _, old in originals_in(new, self.clean)}
        self._searched, asks = at, self.first < at
        around = hash((self.contexts[at], self._people, asks))
        near_key = hash((around, self.details, value_hash(answer) if answer else 0))
        return hash((around, asks and self.request)), near_key


def _numbers(text: Words) -> tuple[bytes, ...]:
    return tuple(filter(has_digit, filterfalse(bytes.isalpha, text)))


def _details(words: Words, text: str) -> tuple[Any, ...]:
    """The parts of a short text that change its meaning but hardly its wording."""
    if len(words) > SHORT_REQUEST_WORDS:
        return ()
    return _numbers(words), symbols(text), sum(map(NEGATIONS.__contains__, words))


def _system_hashes(turns: Sequence[MessageContent]) -> list[int]:
    """A system prompt may hold the document in question. Digits are ignored, as in a clock."""
    return [h for role, text, _ in turns if role == "system" for h in _hash_without_digits(text)]


@TextCache
def _hash_without_digits(text: str) -> list[int]:
    return [xxh3_64_intdigest(text.encode().translate(None, b"0123456789"))]


def row_name(redacted: Redacted) -> str:
    """The basis of a row's id: its own, or a hash of the masked messages, which has no PII."""
    if name := redacted.chat.id or redacted.chat.task_id:
        return name
    messages = redacted.masked.messages
    plain = [strip_metadata(m) | ({"weight": 0} if m.get("weight") == 0 else {}) for m in messages]
    return stable_digest(plain).hex()
