"""Which tasks come next."""

import random
from collections.abc import Sequence
from typing import Generic, TypeVar

from stemloop.rollout.model_player import derive_seed

T = TypeVar("T")


class TaskOrder(Generic[T]):
    """Endless shuffled epochs, in which each task has a place.

    `pending` holds places that were given out before a resume, but never trained on.
    """

    def __init__(self, tasks: Sequence[T], seed: int, position: int = 0) -> None:
        self.tasks, self.seed, self.position = tasks, seed, position
        self.pending: list[int] = []
        self._epoch = -1
        self._order: list[T] = []

    def places(self, count: int) -> list[int]:
        again, self.pending = self.pending[:count], self.pending[count:]
        start, self.position = self.position, self.position + count - len(again)
        return [*again, *range(start, self.position)]

    def at(self, place: int) -> T:
        epoch, index = divmod(place, len(self.tasks))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(self.tasks)
            random.Random(derive_seed(self.seed, epoch)).shuffle(self._order)
        return self._order[index]

    def take(self, count: int) -> list[T]:
        return [self.at(place) for place in self.places(count)]
