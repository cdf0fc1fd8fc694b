"""Running many `async def` episodes at once, and batching their requests for the sampler.

Episodes run on an asyncio loop in a background thread. The sampler stays in the calling thread, so
Ctrl-C lands in plain code, and the caller may have a running event loop, as in a notebook.

The two threads take turns: `Scheduler.step` lets the episodes run until each one waits, submits
their requests in the episodes' order, and then steps the sampler. So the sampler gets the same
batches in every run, unless a tool or an agent takes longer than a short grace period.
"""

import asyncio
import itertools
import selectors
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from stemloop.protocols import Sampler
from stemloop.records import SamplingParams, Trace, Turn
from stemloop.utils.timeouts import run_in_thread, start_loop_thread

T = TypeVar("T")
Play = Callable[["EpisodeContext"], Awaitable[Trace]]


@dataclass
class EpisodeContext:
    """What an episode uses to ask for the model's replies. `number` is its starting order."""

    scheduler: "Scheduler"
    number: int
    sample_seconds: float = 0.0  # spent waiting for replies

    async def sample(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Turn:
        start, sampler = time.perf_counter(), self.scheduler.sampler
        assert sampler is not None
        submit = partial(sampler.submit, prompt, seed, params)
        turn = await self.scheduler.request(self.number, submit)
        self.sample_seconds += time.perf_counter() - start
        return turn

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function in the calling thread, where it may use signals and `asyncio.run`."""

        def submit() -> Future[T]:
            outcome = Future[T]()
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)
            return outcome

        return await self.scheduler.request(self.number, submit)


class _Waiter(NamedTuple):
    episode: int
    answer: asyncio.Future[Future[Any]]


_Request = tuple[_Waiter, Callable[[], Future[Any]]]


class _GraceSelector(selectors.DefaultSelector):
    """Sets `settled` once the loop has had nothing to do for `seconds`."""

    def __init__(self, settled: asyncio.Event, seconds: float) -> None:
        super().__init__()
        self.settled, self.seconds = settled, seconds

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if self.settled.is_set() or (timeout is not None and timeout <= self.seconds):
            return super().select(timeout)
        if not (events := super().select(self.seconds)):
            self.settled.set()
        return events


class Scheduler:
    """Plays up to `max_episodes` at once. Only a model's episodes need a `sampler`.

    The sampler waits `grace_seconds` for tools, so that episodes with quick ones stay in one batch.
    An exception that escapes an episode ends the job: the next `step` raises it.
    """

    def __init__(
        self, max_episodes: int, sampler: Sampler | None = None, grace_seconds: float = 0.0
    ) -> None:
        self.max_episodes, self.sampler = max_episodes, sampler
        self._numbers = itertools.count()
        self._queued: deque[tuple[Play, Future[Trace]]] = deque()
        self._running: dict[int, asyncio.Task[None]] = {}
        self._requests: list[_Request] = []  # not yet submitted
        self._in_flight: set[Future[Any]] = set()
        self._answers: deque[tuple[_Waiter, Future[Any]]] = deque()  # not yet delivered
        self._active: set[int] = set()  # resumed episodes that have not yet ended or asked again
        self._error: BaseException | None = None
        self._settled = asyncio.Event()  # the episodes are all waiting, or the grace period is over
        self._wake_caller = threading.Event()
        self._loop = asyncio.SelectorEventLoop(_GraceSelector(self._settled, grace_seconds))
        self._thread = start_loop_thread(self._loop)

    @property
    def is_busy(self) -> bool:
        return bool(self._queued or self._running)

    def start(self, play: Play) -> Future[Trace]:
        """Queue an episode. It begins at a later `step`, when there is room."""
        self._queued.append((play, outcome := Future[Trace]()))
        return outcome

    def step(self) -> bool:
        """Advance the episodes, then step the sampler. Returns whether there was anything to do."""
        advanced = bool(self._answers or self._requests or self._has_room() or self._error)
        while advanced:
            requests = asyncio.run_coroutine_threadsafe(self._advance(), self._loop).result()
            for waiter, submit in requests:
                self._in_flight.add(reply := submit())
                reply.add_done_callback(partial(self._on_answer, waiter))
            if self._error:
                raise self._error
            if not (self.sampler and self._has_room()):  # new episodes join the same batch
                break
        return bool(self.sampler and self.sampler.step()) or advanced

    def run_until(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self._wake_caller.clear()
            if not (self.step() or is_done()):
                self._wake_caller.wait()

    def finish(self, outcomes: Sequence[Future[T]]) -> list[T]:
        for outcome in outcomes:
            self.run_until(outcome.done)
        return [outcome.result() for outcome in outcomes]

    def drain(self) -> None:
        """Finish the replies in flight and deliver them, so that their tools can start."""
        self.step()
        replies = self._in_flight.copy()
        while not all(reply.done() for reply in replies) and self.step():
            pass
        self.step()

    def run_concurrently(self, function: Callable[[], T]) -> T:
        """Run `function` in another thread, while this one goes on with the episodes."""
        outcome, _ = run_in_thread(function)
        outcome.add_done_callback(lambda _: self._wake_caller.set())
        return self.finish([outcome])[0]

    def close(self) -> None:
        """Cancel the unfinished episodes, which stops their tools."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(5)
        # The sampler's futures refer back to us. Break that cycle, so its memory is freed at once.
        self.sampler, self._requests, self._error = None, [], None

    def _has_room(self) -> bool:
        return bool(self._queued) and len(self._running) < self.max_episodes

    def _on_answer(self, waiter: _Waiter, reply: Future[Any]) -> None:
        self._in_flight.discard(reply)
        self._answers.append((waiter, reply))
        self._wake_caller.set()

    # The rest runs on the event loop.

    async def request(self, episode: int, submit: Callable[[], Future[T]]) -> T:
        """Have the calling thread call `submit`, and wait for the result of its future."""
        answer: asyncio.Future[Future[T]] = self._loop.create_future()
        self._requests.append((_Waiter(episode, answer), submit))
        self._mark_waiting(episode)
        return (await answer).result()

    async def _advance(self) -> list[_Request]:
        """Deliver answers, admit new episodes, and return the requests that follow."""
        while self._answers:
            (episode, answer), reply = self._answers.popleft()
            if not answer.cancelled():
                answer.set_result(reply)
                self._active.add(episode)
        while self._has_room() and not self._error:
            self._active.add(number := next(self._numbers))
            self._running[number] = asyncio.create_task(self._run(number, *self._queued.popleft()))
        if self._active and self.sampler:
            self._settled.clear()
            await self._settled.wait()
        self._active.clear()
        requests, self._requests = self._requests, []
        return sorted(requests, key=lambda request: request[0].episode)

    async def _run(self, number: int, play: Play, outcome: Future[Trace]) -> None:
        try:
            outcome.set_result(await play(EpisodeContext(self, number)))
        except BaseException as error:  # a tool may even raise KeyboardInterrupt
            self._error = self._error or error
        del self._running[number]
        self._mark_waiting(number)

    def _mark_waiting(self, episode: int) -> None:
        self._active.discard(episode)
        if not self._active:
            self._settled.set()
        self._wake_caller.set()


def play_all(plays: Iterable[Play], max_episodes: int) -> list[Trace]:
    """Play episodes that need no sampler, and return their traces in order."""
    with closing(Scheduler(max_episodes)) as scheduler:
        return scheduler.finish([scheduler.start(play) for play in plays])
