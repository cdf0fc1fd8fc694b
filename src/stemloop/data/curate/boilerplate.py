"""Finding the text that an application adds to every request: few-shot turns and templates.

Requests are compared without it, or they would all look alike.
"""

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

MIN_FEW_SHOT_USES = 3  # turns that lead to this many different requests are few-shot examples
MIN_TEMPLATE_USES = 20  # a passage in this many different messages, or in most, is a template
TEMPLATE_WORDS = 30  # the shortest template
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
    """A 64-bit hash that, unlike `hash`, is the same in every process."""
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"), seed)


def split_words(text: str) -> Words:
    if not text.isascii():
        text = _PUNCTUATION.sub(" ", text)
        text = unicodedata.normalize("NFKC", text)  # an accent has two spellings
    if text.isascii():
        return text.encode().translate(_BLANK).split()
    return " ".join(_WORD.findall(text.casefold())).encode().split()


def has_digit(word: bytes) -> bool:
    """Whether a word has a digit, as an amount, a date or an id does."""
    return not word.isalpha() and len(word.translate(None, b"0123456789")) < len(word)


def symbols(text: str) -> str:
    """The symbols that `split_words` drops. They tell 2 + 2 from 2 * 2."""
    if text.isascii():
        return text.encode().translate(None, _NO_SYMBOLS).decode()
    return "".join(_SYMBOL.findall(text))


def mask_numbers(text: Words) -> Words:
    return [word if word.isalpha() or not has_digit(word) else b"#" for word in text]


def _follow_ups(messages: Sequence[Json]) -> Iterator[tuple[int, int]]:
    """The index of each user message after a reply, and a hash of the turns before it."""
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
    """Hash the padded trigrams, so that word i is in trigrams i to i + 2."""
    padded = [b"", b"", *text, b"", b""]
    return map(xxh3_64_intdigest, map(b" ".join, zip(padded, padded[1:], padded[2:], strict=False)))


def _instruction_prefixes(text: str) -> Iterator[tuple[int, int]]:
    """For each of the first colons, where it ends and a hash of the text before it."""
    if ":" not in text and "\uff1a" not in text:
        return
    for colon in islice(_COLON.finditer(text), MAX_COLONS):
        yield colon.end(), text_hash(text[: colon.start()])


class Requests(NamedTuple):
    """What `Boilerplate` needs to know of a batch of conversations."""

    steps: "array[int]"  # pairs of hashes: what came before, and what the user said next
    texts: list[str]  # the different user messages, in order


def collect_requests(conversations: Iterable[Sequence[Json]]) -> Requests:
    """Summarize a batch for `Boilerplate.add`. This runs in the workers."""
    steps, texts = array("Q"), list[str]()
    for messages in conversations:
        for i, before in _follow_ups(messages):
            steps.extend((before, text_hash(messages[i]["content"])))
        texts += [message["content"] for message in messages if message["role"] == "user"]
    return Requests(steps, list(dict.fromkeys(texts)))


class Boilerplate:
    """Learns few-shot turns and prompt templates. `add` every batch in order, then `finalize`.

    After that it is small enough to send to the workers.
    """

    def __init__(self) -> None:
        self._steps = array("Q")
        self._sampled: set[int] = set()
        self._passages: Counter[int] = Counter()
        self._room = SAMPLE_WORDS
        self._seen: set[int] = set()
        self._instructions: Counter[int] = Counter()  # how many requests start with each
        self._branches: dict[int, int] = {}  # how many different requests follow each history
        self._template: dict[int, int] = {}  # how many messages hold each common trigram

    def add(self, batch: Requests) -> None:
        self._steps += batch.steps
        for text in batch.texts:
            if len(self._seen) < SAMPLE_REQUESTS and (key := text_hash(text)) not in self._seen:
                self._seen.add(key)
                self._instructions.update(key for _, key in _instruction_prefixes(text))
            if self._room > 0 and len(text) > 150 and (key := text_hash(text)) not in self._sampled:
                self._sampled.add(key)
                self._passages.update(trigrams := set(_trigrams(split_words(text)[:5000])))
                self._room -= len(trigrams)

    def finalize(self) -> None:
        steps = np.unique(np.array(self._steps, np.uint64).reshape(-1, 2), axis=0)
        before, counts = np.unique(steps[:, 0], return_counts=True)
        forks = counts > 1
        self._branches = dict(zip(before[forks].tolist(), counts[forks].tolist(), strict=True))
        needed = min(MIN_TEMPLATE_USES, max(MIN_FEW_SHOT_USES, len(self._seen) // 2 + 1))
        self._template = {key: n for key, n in self._passages.items() if n >= needed}
        self._instructions = Counter({k: n for k, n in self._instructions.items() if n >= needed})
        self._steps, self._passages = array("Q"), Counter()
        self._sampled, self._seen = set(), set()

    def shared_prefixes(self, messages: Sequence[Json]) -> tuple[int, int]:
        """How many leading messages are shared with many conversations, and with any other."""
        many = any_other = 0
        for i, before in _follow_ups(messages) if self._branches else ():
            if count := self._branches.get(before):
                many, any_other = i if count >= MIN_FEW_SHOT_USES else many, i
        return many, any_other

    def distinct_words(self, text: str) -> Words:
        """The words of a text without its template, unless almost nothing would be left."""
        whole = split_words(text.removeprefix(self.instruction(text)))
        if len(whole) <= TEMPLATE_WORDS or not self._template:
            return whole
        uses = list(map(self._template.get, _trigrams(whole), repeat(0)))
        if not (usual := median_low(uses)):
            return whole
        # What fills a template may be common too, but is far less so than the template.
        rest = [word for i, word in enumerate(whole) if max(uses[i : i + 3]) < usual / 2]
        return rest if 3 <= len(rest) <= len(whole) - TEMPLATE_WORDS else whole

    def instruction(self, text: str) -> str:
        """The common instruction that starts the text, such as "Translate into French: "."""
        prefixes = _instruction_prefixes(text) if self._instructions else ()
        uses = [(end, self._instructions[key]) for end, key in prefixes]
        # A popular question within a template is far less common than the template.
        for end in reversed([end for end, n in uses if n > uses[0][1] / 2]):
            if sum(not has_digit(word) for word in split_words(text[end:])) > 1:
                return text[:end]
        return ""

    def requests(self, messages: Sequence[Json], few_shot_end: int) -> dict[int, Words]:
        """The distinct words of each user message after the few-shot turns, by index."""
        indices = (i for i in range(few_shot_end, len(messages)) if messages[i]["role"] == "user")
        return {i: self.distinct_words(messages[i]["content"]) for i in indices}


def opening_request(requests: dict[int, Words]) -> int:
    """The index of the first request that is more than a greeting."""
    substantial = (i for i, text in requests.items() if not SMALL_TALK.issuperset(text))
    return next(substantial, min(requests))
