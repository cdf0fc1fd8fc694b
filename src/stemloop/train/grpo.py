"""GRPO: sample a group of episodes for each task, and train towards the better ones in it.

`Grpo.step` is the whole algorithm. With `max_staleness` above 0, the batches of later steps start
early, and are sampled while this step trains. With 0, training is synchronous.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from stemloop.envs.failures import apply_failure_reward
from stemloop.learner.losses import PolicyLoss
from stemloop.protocols import Learner, Sampler
from stemloop.records import AdamParams, Datum, Json, Task, Trace, Turn
from stemloop.rollout.metrics import finite_or_none, group_shares, mean, spread_metrics, summarise
from stemloop.rollout.rollouts import PendingEpisode, Progress, Rollouts
from stemloop.train.advantages import is_zero_variance, to_data, trace_advantages, turns_to_data
from stemloop.train.config import GrpoConfig
from stemloop.train.trainer import Splits, StepResult, TaskOrder, optim_step

Logprobs = Sequence[Sequence[float]]  # [sequences][targets]


class PendingBatch(NamedTuple):
    positions: list[int]  # of its tasks, in the `TaskOrder`
    episodes: list[PendingEpisode]


@dataclass
class Grpo:
    config: GrpoConfig
    sampler: Sampler
    learner: Learner
    rollouts: Rollouts
    tasks: Splits[Task]
    teacher: Learner | None = None  # for on-policy distillation

    def __post_init__(self) -> None:
        self._order = TaskOrder(self.tasks.train, self.config.seed)
        self._started: deque[PendingBatch] = deque()  # for the coming steps, one each

    def step(self, step: int, adam: AdamParams, defer_interrupts: Callable[[], None]) -> StepResult:
        config, rollouts, timer = self.config, self.rollouts, Timer()
        sampled: list[list[Trace]] = []  # every group
        trained: list[list[Trace]] = []  # the groups that go into the loss

        # There is one round, unless `algo.refill` replaces the groups whose rewards are all equal.
        for refill in range(1 + config.algo.refill):
            # 1. Sample `group_size` episodes of each task.
            missing = config.prompts_per_step - len(trained)
            batch = self._start(missing, f"{step}.{refill}") if refill else self._next_batch(step)
            episodes = rollouts.finish(batch.episodes)
            timer.lap("sample_seconds")

            # 2. Score them.
            groups = _split(rollouts.score(episodes, steps_done=step - 1), config.group_size)
            sampled += groups
            trained += filter(self._is_trained, groups)
            timer.lap("score_seconds")
            if len(trained) == config.prompts_per_step:
                break
        if step == config.steps:
            rollouts.check()  # so that a run whose reward never worked does not finish
        rollouts.drain()  # in async GRPO, so that later batches' tools run during the update
        timer.lap("sample_seconds")

        # 3. Advantage: compare each episode's reward with the others in its group.
        defer_interrupts()
        traces, limit = [trace for group in trained for trace in group], rollouts.max_new_tokens
        advantages = trace_advantages(traces, config.algo, limit)
        data = to_data(traces, advantages, config.algo, limit, distil=self.teacher is not None)
        data = self._add_teacher_logprobs(data)  # only when distilling

        # 4. Update the policy.
        turns = [turn for group in sampled for trace in group for turn in trace.turns]
        update = rollouts.run_update(lambda: update_policy(self.learner, data, adam, config, turns))

        # 5. Sync the new weights to the sampler.
        self._sync(step)
        timer.lap("update_seconds")

        logged = _with_advantages(sampled, traces, advantages)
        metrics = _step_metrics(step, sampled, logged, update | self._teacher_metrics(data))
        return StepResult(metrics | timer.seconds, logged)

    def evaluate(self, step: int, progress: Progress) -> StepResult | None:
        rollouts, tasks, temperature = self.rollouts, self.tasks.held_out, self.config.temperature
        if not tasks:
            return None
        # Rewards are measured on greedy replies, but the KL to a teacher needs sampled ones.
        greedy = rollouts.has_rewards
        metrics, traces = rollouts.evaluate(tasks, 0.0 if greedy else temperature, progress, step)
        if self.teacher:
            samples = traces
            if greedy:
                pending = rollouts.start(tasks, 1, temperature, "eval")
                samples = [trace for _, trace in rollouts.finish(pending)]
            data = [datum for trace in samples for datum in turns_to_data(trace.turns)]
            metrics |= self._teacher_metrics(self._add_teacher_logprobs(data))
        self._sync(step)  # empties the KV cache, so that the next step does not depend on this
        return StepResult(metrics, traces)

    def state(self) -> Json:
        """Batches that have started but are not trained on are sampled again after a resume."""
        started = [position for batch in self._started for position in batch.positions]
        order = {"position": self._order.position, "pending": started + self._order.pending}
        return order | self.rollouts.state()

    def resume(self, step: int, state: Json) -> None:
        position, pending = state["position"], state.get("pending", [])
        self._order = TaskOrder(self.tasks.train, self.config.seed, position, pending)
        self.rollouts.resume(state)
        self._sync(step)

    def _next_batch(self, step: int) -> PendingBatch:
        """Start the batches up to `max_staleness` steps ahead, and return this step's.

        A batch belongs to its step from the start, so none gets too stale or has to be dropped.
        """
        last = min(step + self.config.max_staleness, self.config.steps)
        for due in range(step + len(self._started), last + 1):
            self._started.append(self._start(self.config.prompts_per_step, f"{due}.0"))
        return self._started.popleft()

    def _start(self, count: int, label: str) -> PendingBatch:
        positions, config = self._order.next_positions(count), self.config
        tasks = [self._order.at(position) for position in positions]
        episodes = self.rollouts.start(tasks, config.group_size, config.temperature, label)
        return PendingBatch(positions, episodes)

    def _is_trained(self, group: list[Trace]) -> bool:
        """`algo.refill` drops a group of equal rewards, unless a teacher gives it a gradient."""
        return not (self.config.algo.refill and not self.teacher and is_zero_variance(group))

    def _sync(self, step: int) -> None:
        """Give the sampler the learner's weights. Their version is the step, for `staleness`."""
        self.sampler.load(replace(self.learner.snapshot(), version=step))

    def _add_teacher_logprobs(self, data: list[Datum]) -> list[Datum]:
        if self.teacher is None:
            return data
        logprobs = self.teacher.logprobs(data, self.config.temperature).logprobs
        return [replace(d, teacher_logprobs=row) for d, row in zip(data, logprobs, strict=True)]

    def _teacher_metrics(self, data: list[Datum]) -> Json:
        """The reverse KL to the teacher per token, estimated from the sampled tokens."""
        rows = (zip(d.sampler_logprobs or (), d.teacher_logprobs or (), strict=False) for d in data)
        kl = mean(student - teacher for row in rows for student, teacher in row)
        return {"teacher_kl": finite_or_none(kl)} if self.teacher else {}


class Timer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, name: str) -> None:
        """Add the time since the last lap to `seconds[name]`."""
        start, self._last = self._last, time.perf_counter()
        self.seconds[name] = self.seconds.get(name, 0.0) + self._last - start


def _split(traces: list[Trace], size: int) -> list[list[Trace]]:
    return [traces[i : i + size] for i in range(0, len(traces), size)]


def _with_advantages(
    groups: list[list[Trace]], trained: list[Trace], advantages: Sequence[float | None]
) -> list[Trace]:
    """Every sampled trace as it is logged: with its advantage, or None if it was not trained on."""
    by_id = dict(zip(map(id, trained), advantages, strict=True))
    traces = (trace for group in groups for trace in group)
    return apply_failure_reward(
        [replace(trace, meta=trace.meta | {"advantage": by_id.get(id(trace))}) for trace in traces]
    )


def _step_metrics(step: int, groups: list[list[Trace]], traces: list[Trace], update: Json) -> Json:
    turns = [turn for trace in traces for turn in trace.turns]
    return {
        **summarise(traces),
        **spread_metrics(traces, [trace.group_id for trace in traces]),
        **group_shares(groups),
        **update,
        "entropy": mean(-logprob for turn in turns for logprob in turn.logprobs),
        "flat_groups": fmean(map(is_zero_variance, groups)),
        "staleness": max((step - 1 - turn.version for turn in turns), default=0),
    }


def update_policy(
    learner: Learner, data: list[Datum], adam: AdamParams, config: GrpoConfig, turns: Sequence[Turn]
) -> Json:
    """Make `algo.updates` updates on `data`, and return their metrics.

    `logprob_gap` is the mean difference between the sampler's and the learner's log-probs. With no
    data, it is measured on the first of the sampled `turns`.
    """
    algo, temperature = config.algo, config.temperature
    if not data:
        logprobs = learner.logprobs(turns_to_data(turns[:1]), temperature).logprobs
        gap = _logprob_gap([turn.logprobs for turn in turns[:1]], logprobs)
        idle = {"loss": 0.0, "grad_norm": 0.0, "updates": 0, "flat_tokens": 0, "computed_tokens": 0}
        return {**idle, "logprob_gap": gap, "kl": None}
    reference = None
    if algo.kl:
        reference = learner.logprobs(data, temperature, reference=True).logprobs
        data = [replace(d, reference_logprobs=r) for d, r in zip(data, reference, strict=True)]
    outputs, norms = [], []
    for _ in range(algo.updates):
        outputs.append(learner.forward_backward(data, PolicyLoss(algo), temperature))
        norms.append(optim_step(learner, adam))
        # Later updates are clipped against the policy from before the first.
        data = [replace(d, old_logprobs=o) for d, o in zip(data, outputs[0].logprobs, strict=True)]
    first = outputs[0]
    return {
        "loss": finite_or_none(fmean(output.loss for output in outputs)),
        "grad_norm": mean(norms),
        "updates": sum(norm is not None for norm in norms),
        "flat_tokens": first.flat_tokens,
        "computed_tokens": first.computed_tokens,
        "logprob_gap": _logprob_gap([d.sampler_logprobs or [] for d in data], first.logprobs),
        "kl": _estimate_kl(reference, first.logprobs) if reference else None,
    }


def _logprob_gap(sampler: Logprobs, learner: Logprobs) -> float | None:
    return finite_or_none(mean(map(abs, _differences(sampler, learner))))


def _estimate_kl(reference: Logprobs, policy: Logprobs) -> float | None:
    """The k3 estimate of KL(policy || reference), per token."""
    log_ratios = _differences(reference, policy)
    return finite_or_none(fmean(math.expm1(min(d, 80)) - d for d in log_ratios))


def _differences(a: Logprobs, b: Logprobs) -> list[float]:
    return [x - y for xs, ys in zip(a, b, strict=True) for x, y in zip(xs, ys, strict=True)]
