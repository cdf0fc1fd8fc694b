"""Evaluation sets, and what comes near them."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from stemloop.data.curate.chats import Chat, chat_of
from stemloop.data.curate.minhash import References, sign
from stemloop.data.curate.redact import Rules, redact
from stemloop.data.curate.spool import MAX_ROW_BYTES, encoded
from stemloop.data.curate.wording import Boilerplate, Words, masked, opening, words
from stemloop.envs.base import PROMPT_FIELDS, prompt_of
from stemloop.envs.mcq_rows import listed_choices
from stemloop.errors import InputError
from stemloop.store.rows import read_rows
from stemloop.store.stream import Record

LONG = 6  # words, from which a request means something outside its own conversation


def read_excluded(source: str) -> list[Chat]:
    """A row that can't be read is refused: it would go unprotected."""
    chats = []
    for row in read_rows(source):
        chat = chat_of(Record(row.where, row.fields))
        if not chat.messages:
            with row.blamed():
                chat = Chat(row.where, prompt_of(row))
        if not any(message["role"] == "user" for message in chat.messages):
            raise InputError(f"{row.where}: no user's message, so nothing to keep away from")
        if len(encoded(chat.messages)) > MAX_ROW_BYTES:
            raise InputError(f"{row.where}: more than {MAX_ROW_BYTES // 2**20} MB, the limit")
        chats.append(chat)
        # A short question is known by its options, which a trace would show after it.
        with suppress(ValueError):
            asked = row.get(*PROMPT_FIELDS)
            if isinstance(asked, str) and (choices := listed_choices(row)):
                lines = [f"{chr(65 + i)}. {choice}" for i, choice in enumerate(choices)]
                content = "\n".join([asked, *lines])
                chats.append(Chat(row.where, [{"role": "user", "content": content}]))
    return chats


class Exclusion:
    def __init__(
        self, chats: Sequence[Chat], boilerplate: Boilerplate, threshold: float, rules: Rules | None
    ) -> None:
        self.threshold = threshold
        self.clusters = {chat.cluster: chat.where for chat in reversed(chats) if chat.cluster}
        self.quotes: dict[tuple[bytes, ...], dict[int, dict[bytes, str]]] = {}
        self.exact: dict[bytes, str] = {}
        prompts: dict[tuple[bytes, ...], str] = {}
        for chat in chats:
            stem, _ = boilerplate.stems(chat.messages)
            # Masked, a prompt is the same with real values and with any stand-ins.
            for view in (chat, redact(chat, rules).masked) if rules else (chat,):
                if not (requests := boilerplate.requests(view.messages, stem)):
                    raise InputError(f"{chat.where}: can't compare it with traces: {view.detail}")
                text = requests[opening(requests)]
                prompts.setdefault(tuple(masked(text)), chat.where)
                if len(text) >= LONG:
                    by_length = self.quotes.setdefault(tuple(text[:LONG]), {})
                    by_length.setdefault(len(text), {})[b" ".join(text)] = chat.where
                self.exact[b" ".join(text)] = chat.where
        self.places = list(prompts.values())
        self.references = References(sign([list(text) for text in prompts]))

    def near(self, chats: Sequence[Chat], requests: Sequence[dict[int, Words]]) -> list[str | None]:
        """For each chat, where an evaluation set has something like one of its requests."""
        found = [self.clusters.get(chat.cluster or "") for chat in chats]
        owners, texts = [], []
        for n, own in enumerate(requests):
            found[n] = found[n] or self._in_stem(chats[n], min(own, default=0))
            for i, text in own.items():
                if len(text) >= LONG or i == opening(own):
                    whole = words(chats[n].messages[i]["content"])
                    found[n] = found[n] or self._quoted(text)
                    if whole != text:  # a popular question can pass for a template
                        found[n] = found[n] or self._quoted(whole)
                    owners.append(n)
                    texts.append(masked(text))
        hits = self.references.near(sign(texts), self.threshold)
        for hit in np.flatnonzero(hits >= 0):
            found[owners[hit]] = found[owners[hit]] or self.places[hits[hit]]
        return found

    def _in_stem(self, chat: Chat, end: int) -> str | None:
        """A popular question with a stock answer passes for a few-shot turn, yet is learned."""
        learned = chat.messages[max(chat.first_reply - 1, 0) : end]
        asked = (b" ".join(words(m["content"])) for m in learned if m["role"] == "user")
        return next(filter(None, map(self.exact.get, asked)), None)

    def _quoted(self, text: Words) -> str | None:
        """A prompt that stands word for word in a longer request."""
        for at, head in enumerate(zip(*(text[i:] for i in range(LONG)), strict=False)):
            if head in self.quotes:
                for length, prompts in self.quotes[head].items():
                    if where := prompts.get(b" ".join(text[at : at + length])):
                        return where
        return None
