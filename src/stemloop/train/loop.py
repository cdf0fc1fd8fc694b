"""The GRPO loop."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from stemloop.algo.schedule import adam_at
from stemloop.config import GrpoConfig
from stemloop.evals.held_out import run_eval
from stemloop.evals.summary import summarise
from stemloop.protocols import Learner
from stemloop.records import Json, Task
from stemloop.rollout.episodes import Episodes
from stemloop.store.runs import RunWriter
from stemloop.train.batches import TaskOrder, collect, flat, to_data, with_advantages
from stemloop.train.interrupts import Interrupts
from stemloop.train.update import update

log = logging.getLogger("stemloop")


@dataclass
class Grpo:
    config: GrpoConfig
    learner: Learner
    episodes: Episodes
    order: TaskOrder
    held_out: Sequence[Task]
    writer: RunWriter
    report: Callable[[Json], None]
    progress: Callable[[str], None]
    step: int = 0
    position: int = 0  # in the task order, after the last whole step

    def run(self) -> None:
        self._resume()
        with Interrupts() as interrupts:
            try:
                self._evaluate_and_save()
                while self.step < self.config.steps:
                    self.report(self._train(self.step + 1, interrupts))
                    self._evaluate_and_save()
            except KeyboardInterrupt:
                if interrupts.consistent:
                    self._save()
                raise
            with self.writer.final_model() as folder:
                self.learner.save(folder, optimizer=False)

    def _train(self, step: int, interrupts: Interrupts) -> Json:
        config, start = self.config, time.perf_counter()
        self.progress(f"step {step} of {config.steps}: sampling")
        batch = collect(self.episodes, self.order, step, config)
        if step == config.steps:
            self.episodes.scorer.check()
        chosen = [trace for group in batch.chosen for trace in group]
        data, advantages = to_data(chosen, config.algo, self.episodes.max_new_tokens)
        traces = with_advantages(batch, advantages)
        turns = [turn for trace in traces for turn in trace.turns]
        staleness = self.learner.snapshot().version - min(turn.version for turn in turns)
        adam = adam_at(step, config.steps, config.peak_lr, config.optim)
        self.progress(f"step {step} of {config.steps}: training")
        with interrupts.held():
            training = time.perf_counter()
            result = update(self.learner, data, adam, config, probe=turns[0])
            self.episodes.sampler.load(self.learner.snapshot())
            end = time.perf_counter()
            row = {
                "step": step,
                "phase": "train",
                **summarise(traces),
                **result,
                "lr": adam.lr,
                "entropy": -fmean(logprob for turn in turns for logprob in turn.logprobs),
                "flat_groups": fmean(map(flat, batch.sampled)),
                "staleness": staleness,
                "sample_seconds": batch.sample_seconds,
                "score_seconds": batch.score_seconds,
                "update_seconds": end - training,
                "step_seconds": end - start,
            }
            self.writer.record(row, traces)
            self.step, self.position = step, self.order.position
        return row

    def _evaluate_and_save(self) -> None:
        config, step = self.config, self.step

        def due(every: int) -> bool:
            return step in (0, config.steps) or (every > 0 and step % every == 0)

        if self.held_out and due(config.eval_every) and not self.writer.evaluated(step):
            summary, traces = run_eval(self.episodes, self.held_out, 0.0, self.progress, step)
            row = {"step": step, "phase": "eval", **summary}
            self.writer.record(row, traces)
            if self.writer.is_best(row):
                self._save()
            self.report(row)
        if due(config.save_every):
            self._save()

    def _save(self) -> None:
        if self.step > self.writer.step:
            state = {"position": self.position}
            with self.writer.checkpoint(self.step, state, self.config.keep_checkpoints) as folder:
                self.learner.save(folder, optimizer=True)

    def _resume(self) -> None:
        if self.writer.step:
            folder, state = self.writer.latest()
            log.info("resuming %s after step %d", self.writer.path, state["step"])
            self.learner.restore(folder)
            self.step, self.position = state["step"], state["position"]
            self.order.position = self.position
        self.episodes.sampler.load(self.learner.snapshot())
