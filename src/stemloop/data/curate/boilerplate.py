"""The words that are a conversation's own, without those that an application adds to them all."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from statistics import median_low
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stemloop.records import Json

Words = list[bytes]

MIN_FEW_SHOT_USES = 3  # different requests after the same turns, which makes those turns few-shot
MIN_TEMPLATE_USES = (
    20  # different messages with the same passage, which make it a template (or most do)
)
TEMPLATE_WORDS = 30
SAMPLE_WORDS = 500_000
SAMPLE_REQUESTS = 20_000
MAX_COLONS = 20
SMALL_TALK = frozenset(
    b"hi hello hey there good morning afternoon evening i need some help please can you me "
    b"have a question".split()
)

_BLANK = bytes(c if chr(c).isalnum() else 32 for c in range(128)).lower() + bytes(128)
# Chinese, Japanese and Thai have no spaces, so each of their characters is a word.
SPACELESS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{SPACELESS}]|(?:[^\W_{SPACELESS}]|[\u0300-\u036f\u0900-\u0dff])+")
# Operators, currencies, emoji, and the digits of Arabic, Indic and East Asian text.
_SYMBOL = re.compile(
    "[-+*/^<>=%&|#$\xa3\xd7\xf7\u20a0-\u2bff\U0001f000-\U0001faff"
    "\u0660-\u0669\u06f0-\u06f9\u0966-\u096f\uff10-\uff19]"
)
_NO_SYMBOLS = bytes(c for c in range(128) if not _SYMBOL.match(chr(c)))
_PUNCTUATION = re.compile("[\u2010-\u2027]")  # curly quotes and dashes
_COLON = re.compile(r":\s|\uff1a")


def text_hash(text: str, seed: int = 0) -> int:
    """64 bits that, unlike `hash`, are the same in every process."""
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed)


def split_words(text: str) -> Words:
    if not text.isascii():
        text = _PUNCTUATION.sub(" ", text)
        text = unicodedata.normalize("NFKC", text)  # an accent has two spellings
    if text.isascii():
        return text.encode().translate(_BLANK).split()
    return " ".join(_WORD.findall(text.casefold())).encode().split()


def has_digit(word: bytes) -> bool:
    """An amount, a date or an id."""
    return not word.isalpha() and len(word.translate(None, b"0123456789")) < len(word)


def symbols(text: str) -> str:
    """What `words` leaves out, though 2 + 2 is not 2 * 2."""
    if text.isascii():
        return text.encode().translate(None, _NO_SYMBOLS).decode()
    return "".join(_SYMBOL.findall(text))


def mask_numbers(text: Words) -> Words:
    return [word if word.isalpha() or not has_digit(word) else b"#" for word in text]


def _follow_ups(messages: Sequence[Json]) -> Iterator[tuple[int, int]]:
    """Each user message that follows a reply, with a hash of all before it but system prompts."""
    roles = [message["role"] for message in messages]
    if "assistant" not in roles or "user" not in roles[(reply := roles.index("assistant")) :]:
        return
    before = 0
    for i, message in enumerate(messages):
        if roles[i] == "user" and i > reply:
            yield i, before
        if roles[i] != "system":
            before = text_hash(f"{len(message.get('tool_calls', ()))} {message['content']}", before)


def _trigrams(text: Words) -> Iterator[int]:
    """Word i is in the trigrams i to i + 2."""
    padded = [b"", b"", *text, b"", b""]
    return map(xxh3_64_intdigest, map(b" ".join, zip(padded, padded[1:], padded[2:], strict=False)))


def _instruction_prefixes(text: str) -> Iterator[tuple[int, int]]:
    """Where each of the first colons ends, with a hash of the text up to there."""
    if ":" not in text and "\uff1a" not in text:
        return
    for colon in islice(_COLON.finditer(text), MAX_COLONS):
        yield colon.end(), text_hash(text[: colon.start()])


class Requests(NamedTuple):
    """What `Boilerplate` needs to know of a batch of conversations."""

    steps: "array[int]"  # pairs of hashes: what came before, and what the user said next
    texts: list[str]  # the different user messages, in order


def collect_requests(conversations: Iterable[Sequence[Json]]) -> Requests:
    """Needs no state, so that any process may do it."""
    steps, texts = array("Q"), list[str]()
    for messages in conversations:
        for i, before in _follow_ups(messages):
            steps.extend((before, text_hash(messages[i]["content"])))
        texts += [message["content"] for message in messages if message["role"] == "user"]
    return Requests(steps, list(dict.fromkeys(texts)))


class Boilerplate:
    """Learns few-shot turns and prompt templates: `add` every batch in order, then `settle`.

    Once settled it is small, and may be sent to another process.
    """

    def __init__(self) -> None:
        self._steps = array("Q")
        self._sampled: set[int] = set()
        self._passages: Counter[int] = Counter()
        self._room = SAMPLE_WORDS
        self._asked: set[int] = set()
        self._leads: Counter[int] = Counter()  # how many different requests open with each
        self._forks: dict[int, int] = {}
        self._template: dict[int, int] = {}  # how many messages hold each common trigram

    def add(self, batch: Requests) -> None:
        self._steps += batch.steps
        for text in batch.texts:
            if len(self._asked) < SAMPLE_REQUESTS and (key := text_hash(text)) not in self._asked:
                self._asked.add(key)
                self._leads.update(lead for _, lead in _instruction_prefixes(text))
            if self._room > 0 and len(text) > 150 and (key := text_hash(text)) not in self._sampled:
                self._sampled.add(key)
                self._passages.update(trigrams := set(_trigrams(split_words(text)[:5000])))
                self._room -= len(trigrams)

    def settle(self) -> None:
        steps = np.unique(np.array(self._steps, np.uint64).reshape(-1, 2), axis=0)
        before, counts = np.unique(steps[:, 0], return_counts=True)
        forks = counts > 1
        self._forks = dict(zip(before[forks].tolist(), counts[forks].tolist(), strict=True))
        needed = min(MIN_TEMPLATE_USES, max(MIN_FEW_SHOT_USES, len(self._asked) // 2 + 1))
        self._template = {key: n for key, n in self._passages.items() if n >= needed}
        self._leads = Counter({lead: n for lead, n in self._leads.items() if n >= needed})
        self._steps, self._passages = array("Q"), Counter()
        self._sampled, self._asked = set(), set()

    def stems(self, messages: Sequence[Json]) -> tuple[int, int]:
        """How many of the first messages many conversations share, and how many any other does."""
        many = any_other = 0
        for i, before in _follow_ups(messages) if self._forks else ():
            if count := self._forks.get(before):
                many, any_other = i if count >= MIN_FEW_SHOT_USES else many, i
        return many, any_other

    def own_words(self, text: str) -> Words:
        """Without a template, unless next to nothing would be left."""
        whole = split_words(text.removeprefix(self.lead(text)))
        if len(whole) <= TEMPLATE_WORDS or not self._template:
            return whole
        uses = list(map(self._template.get, _trigrams(whole), repeat(0)))
        if not (usual := median_low(uses)):
            return whole
        # What fills a template may be common too, but is far less so than the template.
        own = [word for i, word in enumerate(whole) if max(uses[i : i + 3]) < usual / 2]
        return own if 3 <= len(own) <= len(whole) - TEMPLATE_WORDS else whole

    def lead(self, text: str) -> str:
        """A common instruction that opens the text, such as "Translate into French: "."""
        uses = (
            [(end, self._leads[lead]) for end, lead in _instruction_prefixes(text)]
            if self._leads
            else []
        )
        # A popular question within a template is far less common than the template.
        for end in reversed([end for end, n in uses if n > uses[0][1] / 2]):
            if sum(not has_digit(word) for word in split_words(text[end:])) > 1:
                return text[:end]
        return ""

    def requests(self, messages: Sequence[Json], stem: int) -> dict[int, Words]:
        """What the user said after the stem, by position."""
        asked = (i for i in range(stem, len(messages)) if messages[i]["role"] == "user")
        return {i: self.own_words(messages[i]["content"]) for i in asked}


def opening_request(requests: dict[int, Words]) -> int:
    """The position of the first request that is more than a greeting."""
    return next(
        (i for i, text in requests.items() if not SMALL_TALK.issuperset(text)), min(requests)
    )
