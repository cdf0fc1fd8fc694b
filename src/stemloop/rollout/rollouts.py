"""`Rollouts`: the interface through which training and evaluation play and score episodes."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

from stemloop.envs.rewards import Pair
from stemloop.records import Json, Task, Trace
from stemloop.rollout.metrics import best_constant, spread_metrics, summarise
from stemloop.rollout.scheduler import EpisodeContext, Scheduler
from stemloop.rollout.scorer import Scorer

T = TypeVar("T")
Progress = Callable[[str], None]


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8])


@dataclass(frozen=True)
class EpisodeSpec:
    """An episode to play. With the run's seed, these fields decide all of its random draws."""

    task: Task
    temperature: float
    group: str
    index: int = 0  # in its group
    sample: int = 0  # which of an evaluation's samples of the task it is
    record_costs: bool = False  # whether to put token counts and latency into `meta`


class Player(Protocol):
    """Plays the assistant: a `ModelPlayer`, an `EndpointPlayer` or an `AgentPlayer`."""

    @property
    def max_new_tokens(self) -> int: ...

    async def play(self, spec: EpisodeSpec, context: EpisodeContext) -> Trace: ...


class PendingEpisode(NamedTuple):
    spec: EpisodeSpec
    trace: Future[Trace]


class Rollouts:
    """Plays episodes concurrently, and scores them. Waiting for one episode advances them all.

    `disaggregated` means that the sampler and the learner run in separate processes.
    """

    def __init__(
        self, player: Player, scheduler: Scheduler, scorer: Scorer, disaggregated: bool = False
    ) -> None:
        self._player, self._scheduler, self._scorer = player, scheduler, scorer
        self._disaggregated = disaggregated
        self.max_new_tokens = player.max_new_tokens
        self.has_rewards = bool(scorer.env.rewards)

    def start(
        self, tasks: Sequence[Task], n: int, temperature: float, label: str
    ) -> list[PendingEpisode]:
        """Queue a group of `n` episodes for each task. Each `label` gives different samples."""
        repeats: Counter[str] = Counter()  # a small data set can put a task into a batch twice
        pending = []
        for task in tasks:
            group = f"{label}/{task.id}/{repeats[task.id]}"
            repeats[task.id] += 1
            pending += [self._start(EpisodeSpec(task, temperature, group, i)) for i in range(n)]
        return pending

    def finish(self, pending: Sequence[PendingEpisode]) -> list[Pair]:
        """Wait for the episodes, and return each one's task and unscored trace."""
        traces = self._scheduler.finish([episode.trace for episode in pending])
        return [(episode.spec.task, t) for episode, t in zip(pending, traces, strict=True)]

    def score(self, pairs: Sequence[Pair], steps_done: int = 0) -> list[Trace]:
        """Give each trace its reward. A local sampler keeps working meanwhile."""
        on_idle = self._scheduler.step if self._scheduler.sampler else None
        return self._scorer.score(pairs, steps_done, on_idle)

    def check(self) -> None:
        """Raise if no episode has ever finished, or a reward has never worked."""
        self._scorer.check()

    def run_update(self, update: Callable[[], T]) -> T:
        """Call `update`. If the sampler is disaggregated, unfinished episodes go on meanwhile."""
        if self._disaggregated and self._scheduler.is_busy:
            return self._scheduler.run_concurrently(update)
        return update()

    def drain(self) -> None:
        """Finish the replies in flight, so that their tools can run during the update."""
        self._scheduler.drain()

    def state(self) -> Json:
        """What a checkpoint stores, and `resume` reads."""
        return {"failure_reward": self._scorer.failure_reward}

    def resume(self, state: Json) -> None:
        self._scorer.failure_reward = state.get("failure_reward", 0.0)

    def play_evaluation(
        self,
        samples: Sequence[tuple[Task, int]],
        temperature: float,
        progress: Progress,
        record_costs: bool = False,
    ) -> Iterator[dict[int, Trace]]:
        """The evaluation loop: play one episode for each (task, sample number).

        Yields unscored traces as they end, each under its index in `samples`.
        """
        indices: dict[Future[Trace], int] = {}
        ended: deque[Future[Trace]] = deque()
        for i, (task, sample) in enumerate(samples):
            group = f"eval {sample}/{task.id}/0" if sample else f"eval/{task.id}/0"
            episode = self._start(EpisodeSpec(task, temperature, group, 0, sample, record_costs))
            indices[episode.trace] = i
            episode.trace.add_done_callback(ended.append)
        done, shown = 0, -1
        while done < len(samples):
            if (twentieths := done * 20 // len(samples)) > shown:
                shown = twentieths
                progress(f"evaluating: {done} of {len(samples)} episodes done")
            self._scheduler.run_until(lambda: ended)
            batch = [ended.popleft() for _ in range(len(ended))]
            done += len(batch)
            yield {indices[trace]: trace.result() for trace in batch}

    def evaluate(
        self, tasks: Sequence[Task], temperature: float, progress: Progress, step: int
    ) -> tuple[Json, list[Trace]]:
        """Return the metrics and the traces of one episode of each held-out task."""
        batches = self.play_evaluation([(task, 0) for task in tasks], temperature, progress)
        played = {i: trace for batch in batches for i, trace in batch.items()}
        before = self.state()
        traces = self.score([(task, played[i]) for i, task in enumerate(tasks)], step)
        self.check()
        clusters = [trace.cluster or f"task {trace.task_id}" for trace in traces]
        metrics = summarise(traces) | spread_metrics(traces, clusters) | self.state()
        self.resume(before)  # a resumed run skips this evaluation, and must log the same rewards
        return metrics | {"best_constant": best_constant(self._scorer.env, tasks)}, traces

    def _start(self, spec: EpisodeSpec) -> PendingEpisode:
        async def play(context: EpisodeContext) -> Trace:
            trace = replace(await self._player.play(spec, context), group_id=spec.group)
            return _with_costs(trace, context.sample_seconds) if spec.record_costs else trace

        return PendingEpisode(spec, self._scheduler.start(play))


def _with_costs(trace: Trace, seconds: float) -> Trace:
    if not trace.turns:  # an endpoint has already reported its costs
        return trace
    usage = {
        "prompt_tokens": sum(len(turn.prompt) for turn in trace.turns),
        "completion_tokens": sum(len(turn.tokens) for turn in trace.turns),
    }
    return replace(trace, meta=trace.meta | {"usage": usage, "seconds": round(seconds, 4)})
