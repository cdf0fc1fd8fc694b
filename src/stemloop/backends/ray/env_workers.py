"""Tools and rewards in Ray actors. The model's side of an episode stays in the driver."""

import itertools
import logging
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, cast

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from stemloop.backends.ray.env_files import Parcel
from stemloop.backends.ray.placement_groups import Placement
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.envs.rewards import Grade, Pair, make_reward_jobs
from stemloop.errors import StemloopError, first_line
from stemloop.records import Json, Task, Trace
from stemloop.rollout.episode import (
    Agent,
    AgentReply,
    EpisodeError,
    EpisodeFailure,
    crashed,
    opening,
)
from stemloop.rollout.scheduler import Steps
from stemloop.rollout.scorer import Scorer
from stemloop.workers.errors import capture_errors, unwrap

log = logging.getLogger("stemloop")

TRIES = 3  # for one episode or grade: it may be what kills its worker


class _Asked(Future[AgentReply | str]):
    """An episode's wait for the model."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace


def _ask(trace: Trace) -> Steps[AgentReply | str]:
    yield (asked := _Asked(trace))
    return asked.result()


class EnvWorker:
    def __init__(self, reference: bytes, steps: int) -> None:
        parcel = ray.get(cloudpickle.loads(reference))
        self.loaded = capture_errors(lambda: Scorer(parcel.opened(), parcel.config, steps))
        self.open: dict[int, tuple[Steps[Trace], _Asked]] = {}

    def ready(self) -> Json:
        return self.loaded if "failure" in self.loaded else {"result": None}

    def advance(
        self, key: int, news: Task | AgentReply | str | EpisodeError
    ) -> tuple[bool, Trace] | None:
        """Whether the episode has ended, and its trace. None if it died with an earlier process."""
        if isinstance(news, Task):
            steps = unwrap(self.loaded).play(news, _ask)
        elif key not in self.open:
            return None
        else:
            steps, asked = self.open.pop(key)
            asked.set_exception(news) if isinstance(news, EpisodeError) else asked.set_result(news)
        try:
            while not isinstance(awaited := next(steps), _Asked):
                wait([awaited])
        except StopIteration as end:
            return True, end.value
        self.open[key] = steps, awaited
        return False, awaited.trace

    def grade(self, name: str, pairs: list[Pair], step: int) -> list[Grade]:
        grades = unwrap(self.loaded).attempt(name, pairs, step)
        return [replace(grade, failure=_portable(grade.failure)) for grade in grades]


def _portable(error: BaseException | None) -> BaseException | None:
    """The driver may not have the class of a user's error."""
    if error is None or type(error) is TimeoutError or isinstance(error, StemloopError):
        return error
    stand_in: BaseException = type(type(error).__name__, (Exception,), {})(str(error))
    return stand_in


class RayScorer(Scorer):
    def __init__(
        self, env: Env, config: EnvConfig, steps: int, places: Sequence[Placement]
    ) -> None:
        super().__init__(env, config, steps)
        # As bytes, the reference keeps its object for good, for a worker that is started again.
        parcel, self._keys = cloudpickle.dumps(ray.put(Parcel.of(config, env))), itertools.count()
        self._last_try: Future[None] | None = None
        options = {"max_restarts": -1, "max_task_retries": TRIES}
        options["max_concurrency"] = config.max_episodes // len(places) + 2
        self.workers = [place.actor(EnvWorker, parcel, steps, **options) for place in places]
        try:
            for answer in ray.get([worker.ready.remote() for worker in self.workers]):
                unwrap(answer)
        except RayError as error:
            raise StemloopError(f"an env worker died as it began: {first_line(error)}") from error

    def play(self, task: Task, agent: Agent) -> Steps[Trace]:
        if not self.env.is_interactive:  # none of the user's code runs
            return (yield from super().play(task, agent))
        for _ in range(TRIES - 1):
            ended, trace = yield from self._play(task, agent)
            if ended:
                return trace
            log.warning("an env worker died; an episode of task %s starts again", task.id)
        # Last tries take turns, so that an episode is not blamed for a death that another caused.
        earlier, own = self._last_try, Future[None]()
        self._last_try = own
        try:
            if earlier:
                yield earlier
            ended, trace = yield from self._play(task, agent)
        finally:
            own.set_result(None)
        death = EpisodeFailure(f"its env worker, which died {TRIES} times")
        return trace if ended else crashed(trace, death, self.config)

    def _play(self, task: Task, agent: Agent) -> Steps[tuple[bool, Trace]]:
        """Whether the episode ended before its worker died, and its trace so far."""
        key = next(self._keys)
        worker = self.workers[key % len(self.workers)]
        trace = opening(task)
        news: Task | AgentReply | str | EpisodeError = task
        while True:
            yield (answer := worker.advance.remote(key, news).future())
            if answer.exception() or answer.result() is None:
                return False, news.added_to(trace) if isinstance(news, AgentReply) else trace
            ended, trace = cast(tuple[bool, Trace], answer.result())
            if ended:
                return True, trace
            try:
                news = yield from agent(trace)
            except EpisodeError as crash:
                news = crash

    def attempt(self, name: str, pairs: Sequence[Pair], step: int) -> list[Grade]:
        """A group goes whole to one worker, since a reward may grade it in one call."""
        groups: dict[object, list[int]] = {}
        for i, (task, trace) in enumerate(pairs):
            groups.setdefault((task.id, trace.group_id), []).append(i)
        count = min(len(self.workers), len(groups))
        shares = [[i for g in [*groups.values()][n::count] for i in g] for n in range(count)]
        answers: list[Future[Any]] = [
            worker.grade.remote(name, [pairs[i] for i in share], step).future()
            for worker, share in zip(self.workers, shares, strict=False)
        ]
        found: dict[int, Grade] = {}
        for answer in answers:
            while not answer.done():
                if not self.meanwhile():
                    wait([answer], 0.02)
        for share, answer in zip(shares, answers, strict=True):
            error = answer.exception()
            own = [pairs[i] for i in share]
            grades = self._after_death(name, own, step, error) if error else answer.result()
            found |= zip(share, grades, strict=True)
        return [found[i] for i in range(len(pairs))]

    def _after_death(
        self, name: str, pairs: Sequence[Pair], step: int, error: BaseException
    ) -> list[Grade]:
        """Make the calls one at a time, so that only the one that kills its worker fails."""
        calls = [
            own for _, own in make_reward_jobs(self.env.rewards[name], pairs, step, self.steps)
        ]
        if len(calls) == 1:
            death = RuntimeError(f"its env worker: {first_line(error)}")
            return [Grade(None, failure=death)] * len(pairs)
        found: dict[int, Grade] = {}
        for own in calls:
            found |= zip(own, self.attempt(name, [pairs[i] for i in own], step), strict=True)
        return [found[i] for i in range(len(pairs))]
