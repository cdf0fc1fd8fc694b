"""Rendering each prompt of a long conversation without rendering its whole history.

The template renders only a window: the system prompt and a few turns. The edit between two prompts
in the window is then applied to the full text. That is correct only if the template looks no
further back, which is checked in two ways. Neighbouring windows overlap by a turn and must agree on
its edit. And after windows 2, 4, 8, ... and the last, the text must equal a full render.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from stemloop.chat.template import ChatFormat
from stemloop.records import Json

WINDOW = 8  # the number of new prompts in each window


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

    A later check may raise NeedsWholeHistory, so no result is final until the iteration ends.
    """

    def __init__(
        self, chat: ChatFormat, messages: list[Json], tools: list[Json], replies: Sequence[int]
    ) -> None:
        self.chat, self.messages, self.tools, self.replies = chat, messages, tools, replies
        self._pieces: list[str] = []
        roles = [message["role"] for message in messages]
        self._system = next(i for i, role in enumerate(roles) if role != "system")
        # For each index: the number of tool calls before it, and the last message of each role.
        self._calls = [0, *accumulate(len(m.get("tool_calls") or []) for m in messages)]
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
            self.chat.excerpt(head + self.messages[start:end], self.tools, self._calls[start])
            for end in ends
        ]

    def _apply(self, edit: Edit) -> Edit:
        if edit.removed:
            if not (text := self.text()).endswith(edit.removed):
                raise NeedsWholeHistory("the template rewrites text from before the window")
            self._pieces = [text.removesuffix(edit.removed)]
        self._pieces.append(edit.added)
        return edit
