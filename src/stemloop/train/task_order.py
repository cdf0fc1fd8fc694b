"""The order in which a run trains on its tasks."""

import random
from collections.abc import Sequence
from typing import Generic, TypeVar

from stemloop.rollout.rollouts import derive_seed

T = TypeVar("T")


class TaskOrder(Generic[T]):
    """An endless sequence of shuffled epochs. `position` counts the tasks handed out so far.

    `pending` holds positions that were handed out before a resume, but never trained on.
    """

    def __init__(
        self, tasks: Sequence[T], seed: int, position: int = 0, pending: Sequence[int] = ()
    ) -> None:
        self.tasks, self.seed, self.position, self.pending = tasks, seed, position, list(pending)
        self._epoch = -1
        self._shuffled: list[T] = []

    def next_positions(self, count: int) -> list[int]:
        again, self.pending = self.pending[:count], self.pending[count:]
        start, self.position = self.position, self.position + count - len(again)
        return [*again, *range(start, self.position)]

    def at(self, position: int) -> T:
        epoch, index = divmod(position, len(self.tasks))
        if epoch != self._epoch:
            self._epoch, self._shuffled = epoch, list(self.tasks)
            random.Random(derive_seed(self.seed, epoch)).shuffle(self._shuffled)
        return self._shuffled[index]

    def take(self, count: int) -> list[T]:
        return [self.at(position) for position in self.next_positions(count)]
