"""A `Learner` that shares its device with a sampler."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stemloop.protocols import Learner, Loss, Weights
from stemloop.records import AdamParams, Datum, ForwardBackwardOutput


class ColocatedLearner:
    """Wraps a learner, and frees the sampler's memory before each call that needs much."""

    def __init__(self, learner: Learner, free_sampler_memory: Callable[[], None]) -> None:
        self.learner, self.free_sampler_memory = learner, free_sampler_memory

    def forward_backward(
        self, data: Sequence[Datum], loss: Loss, temperature: float
    ) -> ForwardBackwardOutput:
        self.free_sampler_memory()
        return self.learner.forward_backward(data, loss, temperature)

    def optim_step(self, adam: AdamParams) -> float:
        self.free_sampler_memory()
        return self.learner.optim_step(adam)

    def logprobs(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardBackwardOutput:
        self.free_sampler_memory()
        return self.learner.logprobs(data, temperature, reference)

    def snapshot(self) -> Weights:
        return self.learner.snapshot()

    def save(self, folder: Path, optimizer: bool) -> None:
        self.learner.save(folder, optimizer)

    def restore(self, folder: Path) -> None:
        self.free_sampler_memory()
        self.learner.restore(folder)
