"""A step of GRPO. Synchronous training is the case where no batch is started early."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from stemloop.envs.failures import apply_failure_reward
from stemloop.protocols import Learner
from stemloop.records import AdamParams, Datum, Json, Task
from stemloop.rollout.held_out import run_eval
from stemloop.rollout.metrics import group_shares, mean, spread, summarise
from stemloop.rollout.model_player import Episodes, Started
from stemloop.train.batches import Batch, is_zero_variance, to_data, turns_to_data, with_advantages
from stemloop.train.config import GrpoConfig
from stemloop.train.task_order import TaskOrder
from stemloop.train.trainer import Outcome, Progress
from stemloop.train.update import finite, update


class Grpo:
    """A batch belongs to its step from the start, so none is too stale, dropped or overtaken."""

    def __init__(
        self,
        config: GrpoConfig,
        learner: Learner,
        episodes: Episodes,
        tasks: Sequence[Task],
        held_out: Sequence[Task],
        teacher: Learner | None = None,
        disaggregated: bool = False,
    ) -> None:
        """`disaggregated` says that the sampler works in other processes than the learner."""
        self.teacher, self.disaggregated = teacher, disaggregated
        self.config, self.learner, self.episodes = config, learner, episodes
        self.order, self.held_out = TaskOrder(tasks, config.seed), held_out
        self.ahead: deque[tuple[list[int], Started]] = deque()  # by step: places and episodes

    def resume(self, step: int, state: Json) -> None:
        self.order.position, self.order.pending = state["position"], state.get("pending", [])
        self.episodes.scorer.floor = state.get("failure_reward", 0.0)
        self._sync(step)

    def state(self) -> Json:
        started = [place for places, _ in self.ahead for place in places]
        return {
            "position": self.order.position,
            "pending": started + self.order.pending,
            "failure_reward": self.episodes.scorer.floor,
        }

    def collect(self, step: int) -> Batch:
        config, batch = self.config, Batch()
        for due in range(
            step + len(self.ahead), min(step + config.max_staleness, config.steps) + 1
        ):
            self.ahead.append(self._start(config.prompts_per_step, f"{due}.0"))
        self._add(batch, self.ahead.popleft()[1], step)
        for attempt in range(1, 1 + config.algo.refill):
            if lacking := config.prompts_per_step - len(batch.chosen):
                self._add(batch, self._start(lacking, f"{step}.{attempt}")[1], step)
        if step == config.steps:
            self.episodes.scorer.check()
        start = time.perf_counter()
        self.episodes.driver.hand_over()
        batch.sample_seconds += time.perf_counter() - start
        return batch

    def train(self, step: int, batch: Batch, adam: AdamParams) -> Outcome:
        chosen = [trace for group in batch.chosen for trace in group]
        data, advantages = to_data(
            chosen, self.config.algo, self.episodes.lengths.reply, self.teacher is not None
        )
        traces = apply_failure_reward(with_advantages(batch, advantages))
        turns = [turn for trace in traces for turn in trace.turns]
        start = time.perf_counter()
        data = self._taught(data)
        learn = partial(update, self.learner, data, adam, self.config, probe=turns[:1])
        result = (
            self.episodes.driver.beside(learn) if self.disaggregated and self.ahead else learn()
        )
        self._sync(step)
        figures = {
            **summarise(traces),
            **spread(traces, [trace.group_id for trace in traces]),
            **group_shares(batch.sampled),
            **result,
            **self._distance(data),
            "entropy": mean(-logprob for turn in turns for logprob in turn.logprobs),
            "flat_groups": fmean(map(is_zero_variance, batch.sampled)),
            "staleness": max((step - 1 - turn.version for turn in turns), default=0),
            "sample_seconds": batch.sample_seconds,
            "score_seconds": batch.score_seconds,
            "update_seconds": time.perf_counter() - start,
        }
        return figures, traces

    def evaluate(self, step: int, progress: Progress) -> Outcome | None:
        if not self.held_out:
            return None
        # Only samples show the distance to a teacher. With no reward, nothing else is measured.
        rewarded, temperature = self.episodes.scorer.env.rewards, self.config.temperature
        figures, traces = run_eval(
            self.episodes, self.held_out, 0.0 if rewarded else temperature, progress, step
        )
        if self.teacher:
            drawn = traces
            if rewarded:
                started = self.episodes.start(self.held_out, 1, temperature, "eval")
                drawn = [trace for _, trace in self.episodes.finish(started)]
            figures |= self._distance(
                self._taught([d for t in drawn for d in turns_to_data(t.turns)])
            )
        self._sync(step)  # empties the cache, so that the next step does not depend on this
        return figures, traces

    def _taught(self, data: list[Datum]) -> list[Datum]:
        if self.teacher is None:
            return data
        found = self.teacher.logprobs(data, self.config.temperature).logprobs
        return [replace(d, teacher_logprobs=own) for d, own in zip(data, found, strict=True)]

    def _distance(self, data: list[Datum]) -> Json:
        """The reverse KL per token, as the sampled tokens estimate it."""
        pairs = (
            zip(d.sampler_logprobs or (), d.teacher_logprobs or (), strict=False) for d in data
        )
        gap = mean(own - taught for each in pairs for own, taught in each)
        return {"teacher_kl": gap and finite(gap)} if self.teacher else {}

    def _start(self, count: int, label: str) -> tuple[list[int], Started]:
        places, config = self.order.places(count), self.config
        tasks = [self.order.at(place) for place in places]
        return places, self.episodes.start(tasks, config.group_size, config.temperature, label)

    def _add(self, batch: Batch, started: Started, step: int) -> None:
        start, size = time.perf_counter(), self.config.group_size
        pairs = self.episodes.finish(started)
        sampled = time.perf_counter()
        traces = self.episodes.scorer.score(pairs, step - 1)
        batch.sample_seconds += sampled - start
        batch.score_seconds += time.perf_counter() - sampled
        groups = [traces[i : i + size] for i in range(0, len(traces), size)]
        batch.sampled += groups
        refills = self.config.algo.refill and not self.teacher  # with one, every group teaches
        batch.chosen += [g for g in groups if not (refills and is_zero_variance(g))]

    def _sync(self, step: int) -> None:
        """Versions count steps, the unit of `max_staleness`, however many updates a step makes."""
        self.episodes.sampler.load(replace(self.learner.snapshot(), version=step))
