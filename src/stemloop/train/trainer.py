"""The loop that SFT and GRPO share: data order, steps, evaluations, checkpoints and resuming."""

import logging
import math
import random
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from stemloop.protocols import Learner
from stemloop.records import AdamParams, Json, Trace
from stemloop.rollout.metrics import finite_or_none
from stemloop.rollout.rollouts import Progress, derive_seed
from stemloop.runs.run_dir import RunWriter
from stemloop.train.config import OptimConfig, TrainConfig

log = logging.getLogger("stemloop")

T = TypeVar("T")


class Splits(NamedTuple, Generic[T]):
    train: list[T]
    held_out: list[T]


class StepResult(NamedTuple):
    metrics: Json
    traces: Sequence[Trace] = ()


class Algorithm(Protocol):
    """What `Trainer` runs: `Grpo` or `Sft`."""

    learner: Learner

    def step(self, step: int, adam: AdamParams, defer_interrupts: Callable[[], None]) -> StepResult:
        """Train on one batch. Once it calls `defer_interrupts`, Ctrl-C waits for it to end."""

    def evaluate(self, step: int, progress: Progress) -> StepResult | None:
        """Measure on the held-out data, if there is any."""

    def state(self) -> Json:
        """What `resume` needs to go on after the last step."""

    def resume(self, step: int, state: Json) -> None: ...


@dataclass
class Trainer:
    algorithm: Algorithm
    config: TrainConfig
    steps: int
    writer: RunWriter
    report: Callable[[Json], None]  # gets each row of metrics
    progress: Progress
    step: int = 0
    state: Json = field(default_factory=lambda: {"position": 0})  # after the last whole step

    def run(self) -> None:
        self._resume()
        with Interrupts() as interrupts:
            try:
                self._evaluate_and_save()
                while self.step < self.steps:
                    self.report(self._train(self.step + 1, interrupts))
                    self._evaluate_and_save()
            except KeyboardInterrupt:
                if not interrupts.deferred:  # don't save weights that are partly updated
                    self._save()
                raise
            with self.writer.final_model() as folder:
                self.algorithm.learner.save(folder, optimizer=False)

    def _train(self, step: int, interrupts: "Interrupts") -> Json:
        def defer_interrupts() -> None:
            self.progress(f"step {step} of {self.steps}: training")
            interrupts.defer()

        start = time.perf_counter()
        self.progress(f"step {step} of {self.steps}: collecting")
        adam = adam_at(step, self.steps, self.config.peak_lr, self.config.optim)
        metrics, traces = self.algorithm.step(step, adam, defer_interrupts)
        row = {"step": step, "phase": "train", **metrics, "lr": adam.lr}
        row["step_seconds"] = time.perf_counter() - start
        self.writer.record(row, traces)
        self.step, self.state = step, self.algorithm.state()
        interrupts.allow()
        return row

    def _evaluate_and_save(self) -> None:
        config, step = self.config, self.step

        def is_due(every: int) -> bool:
            return step in (0, self.steps) or (every > 0 and step % every == 0)

        needs_eval = is_due(config.eval_every) and not self.writer.evaluated(step)
        if needs_eval and (result := self.algorithm.evaluate(step, self.progress)):
            row = {"step": step, "phase": "eval", **result.metrics}
            self.writer.record(row, result.traces)
            if self.writer.is_best(row):
                self._save()
            self.report(row)
        if is_due(config.save_every):
            self._save()

    def _save(self) -> None:
        if self.step > self.writer.step:
            keep = self.config.keep_checkpoints
            with self.writer.checkpoint(self.step, self.state, keep) as folder:
                self.algorithm.learner.save(folder, optimizer=True)

    def _resume(self) -> None:
        if self.writer.step:
            folder, self.state = self.writer.latest()
            self.step = self.state["step"]
            log.info("resuming %s after step %d", self.writer.path, self.step)
            self.algorithm.learner.restore(folder)
        self.algorithm.resume(self.step, self.state)


def adam_at(step: int, steps: int, peak_lr: float, optim: OptimConfig) -> AdamParams:
    """Adam's settings, with the scheduled learning rate. Steps count from 1; no rate is 0."""
    if step <= optim.warmup_steps:
        factor = step / optim.warmup_steps
    else:
        done = (step - 1 - optim.warmup_steps) / (steps - optim.warmup_steps)
        shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        factor = shapes[optim.schedule]
    betas = (optim.beta1, optim.beta2)
    return AdamParams(peak_lr * factor, betas, optim.eps, optim.weight_decay, optim.grad_clip)


def optim_step(learner: Learner, adam: AdamParams) -> float | None:
    """Apply the gradient, and return its norm, or None if the update was skipped."""
    if (norm := finite_or_none(learner.optim_step(adam))) is None:
        log.warning("a gradient was not finite, so its update was skipped")
    return norm


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


class Interrupts:
    """Raises `Interrupted` on Ctrl-C or SIGTERM. After `defer`, the first one waits for `allow`."""

    def __init__(self) -> None:
        self.deferred = False
        self._pending: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def defer(self) -> None:
        self.deferred = True

    def allow(self) -> None:
        self.deferred = False
        if number := self._pending:
            self._pending = None
            raise Interrupted(number)

    def _on_signal(self, number: int, _: object) -> None:
        if not self.deferred or self._pending:
            raise Interrupted(number)
        self._pending = number
        log.warning("stopping after this update; interrupt again to stop now")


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
