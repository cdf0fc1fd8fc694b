"""The loop that SFT and GRPO share: steps, evaluations, checkpoints and resuming."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from stemloop.protocols import Learner
from stemloop.records import AdamParams, Json, Trace
from stemloop.runs.run_dir import RunWriter
from stemloop.train.config import TrainConfig
from stemloop.train.interrupts import Interrupts
from stemloop.train.lr_schedule import adam_at

log = logging.getLogger("stemloop")

B = TypeVar("B")
Outcome = tuple[Json, Sequence[Trace]]
Progress = Callable[[str], None]


class Method(Protocol[B]):
    """What a step is."""

    learner: Learner

    def resume(self, step: int, state: Json) -> None: ...

    def collect(self, step: int) -> B:
        """The step's batch. May be interrupted."""

    def train(self, step: int, batch: B, adam: AdamParams) -> Outcome: ...

    def state(self) -> Json:
        """What `resume` needs to go on after the step just trained."""

    def evaluate(self, step: int, progress: Progress) -> Outcome | None: ...


@dataclass
class Trainer(Generic[B]):
    method: Method[B]
    config: TrainConfig
    steps: int
    writer: RunWriter
    report: Callable[[Json], None]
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
                if interrupts.consistent:
                    self._save()
                raise
            with self.writer.final_model() as folder:
                self.method.learner.save(folder, optimizer=False)

    def _train(self, step: int, interrupts: Interrupts) -> Json:
        start = time.perf_counter()
        self.progress(f"step {step} of {self.steps}: collecting")
        batch = self.method.collect(step)
        adam = adam_at(step, self.steps, self.config.peak_lr, self.config.optim)
        self.progress(f"step {step} of {self.steps}: training")
        with interrupts.held():
            figures, traces = self.method.train(step, batch, adam)
            row = {"step": step, "phase": "train", **figures, "lr": adam.lr}
            row["step_seconds"] = time.perf_counter() - start
            self.writer.record(row, traces)
            self.step, self.state = step, self.method.state()
        return row

    def _evaluate_and_save(self) -> None:
        config, step = self.config, self.step

        def due(every: int) -> bool:
            return step in (0, self.steps) or (every > 0 and step % every == 0)

        wanted = due(config.eval_every) and not self.writer.evaluated(step)
        if wanted and (outcome := self.method.evaluate(step, self.progress)):
            row = {"step": step, "phase": "eval", **outcome[0]}
            self.writer.record(row, outcome[1])
            if self.writer.is_best(row):
                self._save()
            self.report(row)
        if due(config.save_every):
            self._save()

    def _save(self) -> None:
        if self.step > self.writer.step:
            keep = self.config.keep_checkpoints
            with self.writer.checkpoint(self.step, self.state, keep) as folder:
                self.method.learner.save(folder, optimizer=True)

    def _resume(self) -> None:
        if self.writer.step:
            folder, self.state = self.writer.latest()
            self.step = self.state["step"]
            log.info("resuming %s after step %d", self.writer.path, self.step)
            self.method.learner.restore(folder)
        self.method.resume(self.step, self.state)
