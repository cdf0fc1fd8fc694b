"""The two interfaces that training is written against."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from stemloop.records import AdamParams, Datum, ForwardBackwardOutput, SamplingParams, Turn

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Weights:
    """The trained tensors by name, after `version` updates. Valid until the next update."""

    version: int
    tensors: Mapping[str, "Tensor"]


class Loss(Protocol):
    @property
    def needs_entropy(self) -> bool: ...

    def __call__(self, datum: Datum, logprobs: "Tensor", entropy: "Tensor") -> "Tensor":
        """One datum's share of the loss. Both tensors are [targets]; shares are summed."""


class Sampler(Protocol):
    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        """Queue one reply."""

    def step(self) -> bool:
        """Do a little of the queued work in this thread, and say whether there was any."""

    def load(self, weights: Weights) -> None:
        """Replies under way go on with these weights."""


class Learner(Protocol):
    def forward_backward(
        self, data: Sequence[Datum], loss: Loss, temperature: float
    ) -> ForwardBackwardOutput:
        """Add the gradient of the summed loss to what the next update will apply."""

    def optim_step(self, adam: AdamParams) -> float:
        """Apply the gradient and return its norm. One that is not finite is thrown away."""

    def logprobs(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardBackwardOutput:
        """Log-probs of the targets, under the current policy or the starting one."""

    def snapshot(self) -> Weights: ...

    def save(self, folder: Path, optimizer: bool) -> None: ...

    def restore(self, folder: Path) -> None: ...
