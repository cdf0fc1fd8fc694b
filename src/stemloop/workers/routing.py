"""Which replica gets a prompt."""

from collections.abc import Sequence
from itertools import accumulate

REMEMBERED = 2**16  # prompts


class Router:
    """A group, and each later turn of its episodes, goes where its opening is already cached."""

    def __init__(self) -> None:
        self._homes: dict[int, int] = {}

    def pick(self, prompt: Sequence[int], loads: Sequence[int]) -> int:
        """A prompt that extends no earlier one goes to the replica with the least load."""
        marks = list(accumulate(prompt, lambda mark, token: hash((mark, token)), initial=0))
        known = (self._homes[mark] for mark in reversed(marks) if mark in self._homes)
        home = next(known, min(range(len(loads)), key=loads.__getitem__))
        self._homes.pop(marks[-1], None)
        self._homes[marks[-1]] = home
        if len(self._homes) > REMEMBERED:
            del self._homes[next(iter(self._homes))]
        return home
