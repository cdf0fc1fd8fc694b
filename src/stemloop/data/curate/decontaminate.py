"""Decontamination: finding the traces that are similar to a prompt in an evaluation set."""

from collections.abc import Sequence
from contextlib import suppress

from stemloop.chat.json_text import dumps
from stemloop.data.curate.boilerplate import (
    Boilerplate,
    Words,
    mask_numbers,
    opening_request,
    split_words,
)
from stemloop.data.curate.chat import Chat, read_chats
from stemloop.data.curate.dedup import LshIndex, Signatures, minhash_signatures
from stemloop.data.curate.pii.redact import RedactionRules, redact
from stemloop.data.curate.spool import MAX_ROW_BYTES
from stemloop.envs.env import PROMPT_FIELDS, read_prompt
from stemloop.envs.mcq.env import read_choices
from stemloop.errors import InputError
from stemloop.formats.json_stream import Record
from stemloop.formats.readers import read_rows

View = tuple[int, Chat, dict[int, Words]]  # a row's number, its chat, and its requests

MIN_REQUEST_WORDS = 6  # a shorter follow-up means nothing outside its own conversation


def read_eval_set(source: str) -> list[Chat]:
    """Read an evaluation set. An unreadable row is an error, since it would go unprotected."""
    chats = []
    for row in read_rows(source):
        chat = read_chats(Record(row.where, row.fields))[0]
        if not chat.messages:
            with row.locate_errors():
                chat = Chat(row.where, read_prompt(row))
        if not any(message["role"] == "user" for message in chat.messages):
            raise InputError(f"{row.where}: it has no user message to compare traces with")
        if len(dumps(chat.messages)) > MAX_ROW_BYTES:
            raise InputError(f"{row.where}: more than {MAX_ROW_BYTES // 2**20} MB, the limit")
        chats.append(chat)
        # A short question is recognized by its options, which a trace would show after it.
        with suppress(ValueError):
            question = row.get(*PROMPT_FIELDS)
            if isinstance(question, str) and (choices := read_choices(row)):
                lines = [f"{chr(65 + i)}. {choice}" for i, choice in enumerate(choices)]
                content = "\n".join([question, *lines])
                chats.append(Chat(row.where, [{"role": "user", "content": content}]))
    return chats


class EvalSets:
    """An index of the evaluation sets' first requests and follow-ups."""

    def __init__(
        self,
        chats: Sequence[Chat],
        boilerplate: Boilerplate,
        threshold: float,
        rules: RedactionRules | None,
    ) -> None:
        self.clusters = {chat.cluster: chat.where for chat in reversed(chats) if chat.cluster}
        self.exact: dict[bytes, str] = {}
        openings, follow_ups = [], []
        for chat in chats:
            few_shot_end, _ = boilerplate.shared_prefixes(chat.messages)
            # A masked prompt is the same whether it had real values or surrogates.
            for view in (chat, redact(chat, rules).masked) if rules else (chat,):
                if not (requests := boilerplate.requests(view.messages, few_shot_end)):
                    raise InputError(f"{chat.where}: can't compare it with traces: {view.detail}")
                first = opening_request(requests)
                self.exact[b" ".join(requests[first])] = chat.where
                openings.append((requests[first], chat.where))
                follow_ups += [
                    (text, f"{chat.where}, message {i + 1}")
                    for i, text in requests.items()
                    if i > first and len(text) >= MIN_REQUEST_WORDS
                ]
        self.openings = _PromptIndex(openings, threshold)
        self.follow_ups = _PromptIndex(follow_ups, threshold)

    def near(self, views: Sequence[View]) -> tuple[dict[int, str], dict[int, str]]:
        """For each row that matches an evaluation set, the place of the match.

        The second result has the rows where only a follow-up matches a follow-up, which may be a
        stock phrase.
        """
        near, later = dict[int, str](), dict[int, str]()
        owners, texts = [], []
        for n, chat, requests in views:
            where = self.clusters.get(chat.cluster or "")
            if where := where or self._in_few_shot(chat, min(requests, default=0)):
                near.setdefault(n, where)
            first = opening_request(requests) if requests else 0
            for i, text in requests.items():
                if len(text) >= MIN_REQUEST_WORDS or i == first:
                    owners.append((n, i == first))
                    texts.append((text, split_words(chat.messages[i]["content"])))
        signatures = minhash_signatures([mask_numbers(text) for text, _ in texts])
        found = (prompts.find(texts, signatures) for prompts in (self.openings, self.follow_ups))
        for (n, is_first), like_opening, like_follow_up in zip(owners, *found, strict=True):
            if where := like_opening or like_follow_up:
                (near if like_opening or is_first else later).setdefault(n, where)
        return near, later

    def _in_few_shot(self, chat: Chat, end: int) -> str | None:
        """A popular question with a canned answer looks like a few-shot turn, but is learned."""
        learned = chat.messages[max(chat.first_reply - 1, 0) : end]
        texts = (b" ".join(split_words(m["content"])) for m in learned if m["role"] == "user")
        return next(filter(None, map(self.exact.get, texts)), None)


class _PromptIndex:
    """Finds prompts that are similar to a request, or quoted in it."""

    def __init__(self, prompts: Sequence[tuple[Words, str]], threshold: float) -> None:
        self.threshold = threshold
        self.quotes: dict[tuple[bytes, ...], dict[int, dict[bytes, str]]] = {}
        unique: dict[tuple[bytes, ...], str] = {}
        for text, where in prompts:
            unique.setdefault(tuple(mask_numbers(text)), where)
            if len(text) >= MIN_REQUEST_WORDS:
                by_length = self.quotes.setdefault(tuple(text[:MIN_REQUEST_WORDS]), {})
                by_length.setdefault(len(text), {}).setdefault(b" ".join(text), where)
        self.places = list(unique.values())
        self.references = LshIndex(minhash_signatures([list(text) for text in unique]))

    def find(
        self, texts: Sequence[tuple[Words, Words]], signatures: Signatures
    ) -> list[str | None]:
        """Each text comes with and without its template, as a question can look like one."""
        if not self.places:
            return [None] * len(texts)
        hits = self.references.near(signatures, self.threshold).tolist()
        return [
            self._find_quoted(distinct)
            or (self._find_quoted(whole) if whole != distinct else None)
            or (self.places[hit] if hit >= 0 else None)
            for (distinct, whole), hit in zip(texts, hits, strict=True)
        ]

    def _find_quoted(self, text: Words) -> str | None:
        """The place of a prompt that appears word for word in `text`."""
        for at, head in enumerate(zip(*(text[i:] for i in range(MIN_REQUEST_WORDS)), strict=False)):
            if head in self.quotes:
                for length, prompts in self.quotes[head].items():
                    if where := prompts.get(b" ".join(text[at : at + length])):
                        return where
        return None
