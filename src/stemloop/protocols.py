"""`Sampler` and `Learner`: the two interfaces that the training loops are written against.

Every backend implements both, whether the model is in this process, on FSDP ranks, on Ray or on
a server.
"""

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
    """The trained tensors by name. They are not copies, so the next update changes them."""

    version: int
    tensors: Mapping[str, "Tensor"]


class Loss(Protocol):
    """A loss function. learner/losses.py has the built-in ones."""

    @property
    def needs_entropy(self) -> bool:
        """Whether the learner has to compute `entropy`, which takes extra time."""

    def __call__(self, datum: Datum, logprobs: "Tensor", entropy: "Tensor") -> "Tensor":
        """The loss of one sequence, as a scalar. The learner sums these over the batch.

        `logprobs` and `entropy` have the shape [targets]: one value for each trained token.
        """


class Sampler(Protocol):
    """Generates replies. Submit prompts, then call `step` until their futures are done."""

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        """Queue a prompt. The reply has its own random stream, so batching doesn't change it."""

    def step(self) -> bool:
        """Do some queued work in this thread, such as one forward pass. False if there was none."""

    def load(self, weights: Weights) -> None:
        """Switch to new weights. Replies that are still being generated continue with them."""


class Learner(Protocol):
    """Holds the model that is trained, and its optimizer."""

    def forward_backward(
        self, data: Sequence[Datum], loss: Loss, temperature: float
    ) -> ForwardBackwardOutput:
        """Accumulate the gradient of the loss, summed over `data`."""

    def optim_step(self, adam: AdamParams) -> float:
        """Apply the accumulated gradient, unless it is not finite, and return its norm."""

    def logprobs(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardBackwardOutput:
        """A forward pass only. With `reference`, it uses the policy that training started from."""

    def snapshot(self) -> Weights:
        """The current weights, for `Sampler.load`."""

    def save(self, folder: Path, optimizer: bool) -> None:
        """Write the trained weights, and with `optimizer` its state too."""

    def restore(self, folder: Path) -> None:
        """Load what `save` wrote."""
