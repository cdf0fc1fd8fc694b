"""Running tools and rewards in Ray actors. The model's side of an episode stays in the driver."""

import asyncio
import itertools
import logging
import queue
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from stemloop.backends.ray.env_files import EnvBundle
from stemloop.backends.ray.placement_groups import Placement
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.envs.rewards import Grade, Pair
from stemloop.errors import StemloopError, first_line
from stemloop.records import Task, Trace
from stemloop.rollout.env_runner import EnvRunner
from stemloop.rollout.episode import (
    AgentReply,
    EpisodeError,
    EpisodeFailure,
    Limit,
    Respond,
    initial_trace,
    mark_error,
)
from stemloop.utils.timeouts import OnIdle, start_loop_thread, wait_all
from stemloop.workers.errors import WorkerFailure, capture_errors, unwrap

log = logging.getLogger("stemloop")

MAX_ATTEMPTS = 3  # for one episode or reward call, which may be what kills its worker

Reply = AgentReply | Limit | EpisodeError


class EpisodeState(NamedTuple):
    trace: Trace
    ended: bool


class _WorkerEpisode:
    """An episode in a worker. It pauses whenever it needs the model's reply."""

    reply: Future[Reply]  # set it to resume a paused episode

    def __init__(self, runner: EnvRunner, task: Task, loop: asyncio.AbstractEventLoop) -> None:
        self._pauses = queue.SimpleQueue[Trace | None]()
        self._play = asyncio.run_coroutine_threadsafe(runner.play(task, self._respond), loop)
        self._play.add_done_callback(lambda _: self._pauses.put(None))

    def next_state(self) -> EpisodeState:
        """Block until the episode pauses or ends."""
        trace = self._pauses.get()
        return EpisodeState(trace or self._play.result(), ended=trace is None)

    async def _respond(self, trace: Trace) -> AgentReply | Limit:
        self.reply = Future()
        self._pauses.put(trace)
        if isinstance(reply := await asyncio.wrap_future(self.reply), EpisodeError):
            raise reply
        return reply


class EnvWorker:
    """The actor. It has its own copy of the environment.

    Its methods block, each in a thread of its own. Add no `async def` here: Ray would then run
    them all on one event loop, so one episode at a time.
    """

    def __init__(self, reference: bytes, steps: int) -> None:
        bundle = ray.get(cloudpickle.loads(reference))
        self._runner = capture_errors(lambda: EnvRunner(bundle.load(), bundle.config, steps))
        self._episodes: dict[int, _WorkerEpisode] = {}
        self._loop = asyncio.new_event_loop()
        start_loop_thread(self._loop)

    def ready(self) -> WorkerFailure | None:
        return self._runner if isinstance(self._runner, WorkerFailure) else None

    def advance(self, key: int, message: Task | Reply) -> EpisodeState | None:
        """Start or continue an episode. Returns None if it was lost with an earlier process."""
        if isinstance(message, Task):
            episode = _WorkerEpisode(unwrap(self._runner), message, self._loop)
        elif key in self._episodes:
            episode = self._episodes.pop(key)
            episode.reply.set_result(message)
        else:
            return None
        if not (state := episode.next_state()).ended:
            self._episodes[key] = episode
        return state

    def run_reward(self, name: str, pairs: list[Pair], step: int) -> list[Grade]:
        grades = unwrap(self._runner).run_reward(name, pairs, step)
        return [replace(grade, failure=_portable_error(grade.failure)) for grade in grades]


def _portable_error(error: BaseException | None) -> BaseException | None:
    """The driver may not be able to import the class of a user's exception."""
    if error is None or type(error) is TimeoutError or isinstance(error, StemloopError):
        return error
    stand_in: BaseException = type(type(error).__name__, (Exception,), {})(str(error))
    return stand_in


class RayEnvRunner(EnvRunner):
    """Spreads episodes and reward calls over `EnvWorker`s, and retries those whose worker dies."""

    grace_seconds = 0.0  # a call to an actor is never that quick

    def __init__(
        self, env: Env, config: EnvConfig, steps: int, places: Sequence[Placement]
    ) -> None:
        super().__init__(env, config, steps)
        self._keys, self._last_attempt = itertools.count(), asyncio.Lock()
        self._under_way: set[asyncio.Event] = set()  # the other attempts; each is set at its end
        # A serialised reference keeps its object alive for good, for a worker that restarts.
        bundle = cloudpickle.dumps(ray.put(EnvBundle.of(config, env)))
        options = {"max_restarts": -1, "max_task_retries": MAX_ATTEMPTS}
        options["max_concurrency"] = config.max_episodes // len(places) + 2
        self._workers = [place.start_actor(EnvWorker, bundle, steps, **options) for place in places]
        try:
            for answer in ray.get([worker.ready.remote() for worker in self._workers]):
                unwrap(answer)
        except RayError as error:
            raise StemloopError(f"an env worker died as it began: {first_line(error)}") from error

    async def play(self, task: Task, respond: Respond) -> Trace:
        if not self.env.is_interactive:  # none of the user's code runs
            return await super().play(task, respond)
        for _ in range(MAX_ATTEMPTS - 1):
            async with self._last_attempt:
                self._under_way.add(over := asyncio.Event())
            try:
                trace, ended = await self._attempt(task, respond)
            finally:
                self._under_way.remove(over)
                over.set()
            if ended:
                return trace
            log.warning("an env worker died; an episode of task %s starts again", task.id)
        # A last attempt runs alone, so that no episode is blamed for a death that another caused.
        async with self._last_attempt:
            for other in list(self._under_way):
                await other.wait()
            trace, ended = await self._attempt(task, respond)
        death = EpisodeFailure(f"its env worker, which died {MAX_ATTEMPTS} times")
        return trace if ended else mark_error(task, trace, death, self.config)

    async def _attempt(self, task: Task, respond: Respond) -> EpisodeState:
        """Play until the episode ends or its worker dies."""
        key, trace = next(self._keys), initial_trace(task)
        worker = self._workers[key % len(self._workers)]
        message: Task | Reply = task
        while True:
            try:
                state: EpisodeState | None = await worker.advance.remote(key, message)
            except RayError:
                state = None
            if state is None:
                trace = message.append_to(trace) if isinstance(message, AgentReply) else trace
                return EpisodeState(trace, ended=False)
            if state.ended:
                return state
            try:
                message = await respond(trace := state.trace)
            except EpisodeError as error:
                message = error

    def run_reward(
        self, name: str, pairs: Sequence[Pair], step: int, on_idle: OnIdle | None = None
    ) -> list[Grade]:
        """Each group goes whole to one worker, since a reward may grade it in one call."""
        groups: dict[object, list[int]] = {}
        for i, (task, trace) in enumerate(pairs):
            groups.setdefault((task.id, trace.group_id), []).append(i)
        count = min(len(self._workers), len(groups))
        shards = [[i for g in [*groups.values()][n::count] for i in g] for n in range(count)]
        answers = [
            worker.run_reward.remote(name, [pairs[i] for i in shard], step).future()
            for worker, shard in zip(self._workers, shards, strict=False)
        ]
        wait_all(answers, on_idle)
        grades: dict[int, Grade] = {}
        for shard, answer in zip(shards, answers, strict=True):
            if not (error := answer.exception()):
                grades |= zip(shard, answer.result(), strict=True)
            elif len(calls := self.reward_groups(name, [pairs[i] for i in shard])) == 1:
                death = RuntimeError(f"its env worker: {first_line(error)}")
                grades |= dict.fromkeys(shard, Grade(None, failure=death))
            else:  # make the calls one at a time, so that only the one that kills its worker fails
                for indices in ([shard[i] for i in call] for call in calls):
                    retried = self.run_reward(name, [pairs[i] for i in indices], step, on_idle)
                    grades |= zip(indices, retried, strict=True)
        return [grades[i] for i in range(len(pairs))]
