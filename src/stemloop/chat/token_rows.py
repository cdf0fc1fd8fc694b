"""SFT tokens and loss masks for a long conversation, tokenising each turn about once.

The result equals that of `Conversation`, which goes through the whole history for each turn. A row
(one training sequence) grows while each prompt extends the one before. When the template rewrites
an earlier turn, a new row starts with a copy of the history. If it does so at every turn, as
Qwen3's does, the rows are quadratic in size, but rendering and tokenising stay linear.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from stemloop.chat.template import ChatFormat
from stemloop.records import Json

WINDOW = 8  # the number of new prompts in each window
TAIL = 16  # characters or tokens to compare first, since all rows start alike


class NeedsWholeHistory(ValueError):
    """The fast path may be inexact for this template and conversation, so use the plain one."""


class Edit(NamedTuple):
    """The change from one prompt to the next: text removed from its end, and text then added."""

    removed: str
    added: str

    @classmethod
    def between(cls, old: str, new: str) -> "Edit":
        same = bisect_left(range(len(old)), True, key=lambda i: not new.startswith(old[: i + 1]))
        return cls(old[same:], new[same:])


class Prompts:
    """Yields an Edit for each message index in `replies`. `text()` is the current prompt.

    The template renders only a window: the system prompt and a few turns. The edit between two
    prompts in the window is then applied to the full text. That is correct only if the template
    looks no further back, which is checked in two ways. Neighbouring windows overlap by a turn and
    must agree on its edit. And after windows 2, 4, 8, ... and the last, the text must equal a full
    render. A failed check raises NeedsWholeHistory, so no result is final until the iteration ends.
    """

    def __init__(
        self, chat: ChatFormat, messages: list[Json], tools: list[Json], replies: Sequence[int]
    ) -> None:
        self.chat, self.messages, self.tools, self.replies = chat, messages, tools, replies
        self._pieces: list[str] = []
        roles = [message["role"] for message in messages]
        self._system = next(i for i, role in enumerate(roles) if role != "system")
        # For each index: the number of tool calls before it, and the last message of each role.
        self.calls = [0, *accumulate(len(m.get("tool_calls") or []) for m in messages)]
        self._last_user, self._last_reply = (
            [-1, *accumulate((i if other == role else -1 for i, other in enumerate(roles)), max)]
            for role in ("user", "assistant")
        )

    def text(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def __iter__(self) -> Iterator[Edit]:
        whole = [self.chat.text(self.messages[:end], self.tools) for end in self.replies[:WINDOW]]
        edits = [Edit.between(*pair) for pair in pairwise(["", *whole])]
        yield from map(self._apply, edits)
        for number, first in enumerate(range(WINDOW, len(self.replies), WINDOW), 2):
            ends, expected = self.replies[first - 2 : first + WINDOW], edits[-1]
            shared, *edits = (Edit.between(*pair) for pair in pairwise(self._window(ends)))
            if shared != expected:
                raise NeedsWholeHistory("two windows disagree")
            yield from map(self._apply, edits)
            due = number.bit_count() == 1 or ends[-1] == self.replies[-1]
            if due and self.text() != self.chat.text(self.messages[: ends[-1]], self.tools):
                raise NeedsWholeHistory("the windows disagree with the whole conversation")

    def _window(self, ends: Sequence[int]) -> list[str]:
        """The prompt for each of these replies, with most of the history before them left out."""
        step = self._last_reply[ends[0]]
        user = self._last_user[step]
        head, start = self.messages[: self._system], max(user, self._system)
        # In a long run of tool calls, the user's message and the last step are enough. A new
        # message from the user may rewrite the whole run, as when its reasoning is stripped.
        if user >= 0 and self._last_user[ends[-1]] == user:
            head, start = [*head, self.messages[user]], step
        return [
            self.chat.excerpt(head + self.messages[start:end], self.tools, self.calls[start])
            for end in ends
        ]

    def _apply(self, edit: Edit) -> Edit:
        if edit.removed:
            if not (text := self.text()).endswith(edit.removed):
                raise NeedsWholeHistory("the template rewrites text from before the window")
            self._pieces = [text.removesuffix(edit.removed)]
        self._pieces.append(edit.added)
        return edit


@dataclass
class TokenRow:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    mask: bytearray = field(default_factory=bytearray)
    text: str = ""  # set when the row ends

    def add(self, tokens: Sequence[int], in_loss: bool) -> None:
        self.tokens.extend(tokens)
        self.mask += bytes([in_loss]) * len(tokens)


class Reply(NamedTuple):
    """A reply to train on. In its row, `start` counts characters and `end` counts tokens."""

    text: str
    row: TokenRow
    start: int
    end: int


def tokenize_conversation(
    chat: ChatFormat, messages: list[Json], tools: list[Json], trained: Sequence[int]
) -> list[tuple[Sequence[int], bytes]]:
    """Rows of tokens, each with a mask that is 1 on the replies at the indexes in `trained`.

    Raises NeedsWholeHistory if the conversation must go through `Conversation` instead.
    """
    prompts, encoder = Prompts(chat, messages, tools, trained), PieceEncoder(chat)
    rows: list[TokenRow] = []
    replies: list[Reply] = []
    length = 0  # of the prompt, in characters
    for index, (removed, added) in zip(trained, prompts, strict=True):
        if replies and not removed and added.startswith(replies[-1].text):
            rows[-1].add(chat.encode(added[len(replies[-1].text) :], rows[-1].tokens), False)
        else:
            text = prompts.text()
            if replies:
                rows[-1].text = text[: length - len(removed)] + removed + replies[-1].text
            rows.append(_new_row(text, rows, replies, encoder))
        length += len(added) - len(removed)
        row = rows[-1]
        reply = chat.reply_text(messages[index], tools, row.tokens, prompts.calls[index])
        row.add(chat.encode(reply, row.tokens), True)
        replies.append(Reply(reply, row, length, len(row.tokens)))
    return [(row.tokens, bytes(row.mask)) for row in rows]


def _new_row(
    text: str, rows: list[TokenRow], replies: list[Reply], encoder: "PieceEncoder"
) -> TokenRow:
    """Start a row for a prompt, reusing the tokens up to its last reply that is unchanged."""
    row, kept = TokenRow(), 0
    likely = [reply for reply in replies if text.startswith(reply.text, reply.start)]
    for reply in sorted(likely, key=lambda reply: reply.start + len(reply.text))[::-1]:
        if text.startswith(reply.row.text[: reply.start]):
            row.add(reply.row.tokens[: reply.end], False)
            kept = reply.start + len(reply.text)
            break
    row.add(encoder.encode(text[kept:], row.tokens), False)
    if any(_is_prefix(text, old.text) or _is_prefix(row.tokens, old.tokens) for old in rows):
        raise NeedsWholeHistory("a prompt returns to an earlier row")
    return row


def _is_prefix(a: Sequence[object], b: Sequence[object]) -> bool:
    """Whether either starts with the other."""
    end = min(len(a), len(b))
    tail = slice(max(end - TAIL, 0), end)
    return a[tail] == b[tail] and a[:end] == b[:end]


class PieceEncoder:
    """Tokenises long, similar texts by caching the tokens of each message.

    A tokenizer first splits text at its added tokens, so it is safe to cut at those that end a
    message. Each cut is checked once.
    """

    def __init__(self, chat: ChatFormat) -> None:
        added = chat.tokenizer.added_tokens_decoder
        stops = [re.escape(added[token].content) for token in chat.stop if token in added]
        self.chat, self._cuts = chat, re.compile(f"(?={'|'.join(stops) or '(?!)'})")
        self._encode_next = cache(self._encode_after)

    def encode(self, text: str, after: Sequence[int]) -> Sequence[int]:
        """The same as `ChatFormat.encode`."""
        pieces = [piece for piece in self._cuts.split(text) if piece] or [""]
        tokens = array("i", self.chat.encode(pieces[0], after))
        for pair in pairwise(pieces):
            tokens += self._encode_next(*pair)
        return tokens

    def _encode_after(self, before: str, piece: str) -> "array[int]":
        head, both = self.chat.encode(before), self.chat.encode(before + piece)
        if both[: len(head)] != head:
            raise NeedsWholeHistory("a token spans the end of a message")
        return array("i", both[len(head) :])
