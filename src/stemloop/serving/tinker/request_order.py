"""Puts one model's requests in the order of their numbers."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

from stemloop.errors import InputError

T = TypeVar("T")

PATIENCE = 10.0  # seconds without a request, after which a missing number is passed over
MOST_AHEAD = 1024


class Turns(Generic[T]):
    """`run` gets the requests that became due together.

    The SDK sends a batch's first chunk last, and nothing more until that has been taken. So the
    requests that become due together are the chunks of one batch.
    """

    def __init__(self, run: Callable[[list[T]], None]) -> None:
        self._run, self._next = run, 1
        self._held: dict[int, T] = {}
        self._passed: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None

    def put(self, number: int, request: T) -> None:
        if number in self._passed:
            self._passed.remove(number)
            return self._run([request])
        if not self._next <= number < self._next + MOST_AHEAD:
            raise InputError(f"seq_id {number} is out of turn: the next is {self._next}")
        self._held[number] = request
        self._release()

    def seal(self) -> None:
        """From now on, a request that was passed over would be out of order."""
        self._passed.clear()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        due = []
        while self._next in self._held:
            due.append(self._held.pop(self._next))
            self._next += 1
        if due:
            self._run(due)
        if self._held:
            self._timer = asyncio.get_running_loop().call_later(PATIENCE, self._pass_over)

    def _pass_over(self) -> None:
        """A request that failed inside the SDK, or was too large, used a number and never came."""
        first = min(self._held)
        self._passed = set(range(self._next, first))
        self._next = first
        self._release()
