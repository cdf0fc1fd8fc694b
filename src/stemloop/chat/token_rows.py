"""SFT tokens and loss masks for a long conversation, tokenising each turn about once.

The result equals that of `Conversation`, which goes through the whole history for each turn. A row
(one training sequence) grows while each prompt extends the one before. When the template rewrites
an earlier turn, a new row starts with a copy of the history. If it does so at every turn, as
Qwen3's does, the rows are quadratic in size, but rendering and tokenising stay linear.
"""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from stemloop.chat.template import ChatFormat
from stemloop.chat.windows import NeedsWholeHistory, Prompts
from stemloop.records import Json

TAIL = 16  # characters or tokens to compare first, since all rows start alike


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
        row, reply = rows[-1], chat.reply_text(messages[index], tools)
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
