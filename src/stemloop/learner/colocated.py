"""A learner on a device that a sampler uses too."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stemloop.protocols import Learner, Loss, Weights
from stemloop.records import AdamParams, Datum, ForwardBackwardOutput


class Colocated:
    """Calls `make_room` before all that takes memory."""

    def __init__(self, learner: Learner, make_room: Callable[[], None]) -> None:
        self.learner, self.make_room = learner, make_room

    def forward_backward(
        self, data: Sequence[Datum], loss: Loss, temperature: float
    ) -> ForwardBackwardOutput:
        self.make_room()
        return self.learner.forward_backward(data, loss, temperature)

    def optim_step(self, adam: AdamParams) -> float:
        self.make_room()
        return self.learner.optim_step(adam)

    def logprobs(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardBackwardOutput:
        self.make_room()
        return self.learner.logprobs(data, temperature, reference)

    def snapshot(self) -> Weights:
        return self.learner.snapshot()

    def save(self, folder: Path, optimizer: bool) -> None:
        self.learner.save(folder, optimizer)

    def restore(self, folder: Path) -> None:
        self.make_room()
        self.learner.restore(folder)
