"""The prompts of a long conversation, without rendering its whole history for each.

The template renders a window: the system prompt and a few turns. What changes in the window's text
from one prompt to the next is then changed in the whole text. That is right only if the template
does not look further back, so it is checked on the conversation itself, in two ways:

- Neighbouring windows share a turn, and must agree on what it changes.
- After windows 2, 4, 8, ... and the last one, the text must equal a render of the whole history.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from stemloop.chat.template import ChatFormat
from stemloop.records import Json

TURNS = 8  # new prompts in each window


class NeedsWholeHistory(ValueError):
    """The shortcut can't be shown to be exact for this template and conversation."""


class Edit(NamedTuple):
    """How a prompt's end differs from that of the prompt before."""

    removed: str
    added: str

    @classmethod
    def between(cls, old: str, new: str) -> "Edit":
        same = bisect_left(range(len(old)), True, key=lambda i: not new.startswith(old[: i + 1]))
        return cls(old[same:], new[same:])


class Prompts:
    """Iterating gives an edit for each index in `replies`, and `text()` the prompt so far.

    A failed check raises NeedsWholeHistory, so no result is final until the iteration has ended.
    """

    def __init__(
        self, chat: ChatFormat, messages: list[Json], tools: list[Json], replies: Sequence[int]
    ) -> None:
        self.chat, self.messages, self.tools, self.replies = chat, messages, tools, replies
        self._pieces: list[str] = []
        roles = [message["role"] for message in messages]
        self._system = next(i for i, role in enumerate(roles) if role != "system")
        # By index: how many calls come before it, and where the last message of each role is.
        self._calls = [0, *accumulate(len(m.get("tool_calls") or []) for m in messages)]
        self._last_user, self._last_reply = (
            [-1, *accumulate((i if own == role else -1 for i, own in enumerate(roles)), max)]
            for role in ("user", "assistant")
        )

    def text(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def __iter__(self) -> Iterator[Edit]:
        whole = [self.chat.text(self.messages[:end], self.tools) for end in self.replies[:TURNS]]
        edits = [Edit.between(*pair) for pair in pairwise(["", *whole])]
        yield from map(self._apply, edits)
        for number, first in enumerate(range(TURNS, len(self.replies), TURNS), 2):
            ends, expected = self.replies[first - 2 : first + TURNS], edits[-1]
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
