"""Running many episodes at once from one thread, with users' code beside it."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import closing, suppress
from inspect import isawaitable
from typing import Any, TypeVar

from stemloop.errors import RetryableError
from stemloop.records import Trace
from stemloop.utils.timeouts import HELD_UP, EventLoop, interrupt

T = TypeVar("T")
Steps = Generator[Future[Any], None, T]  # yields what it waits for, and goes on once that is done
GRACE = 0.005  # seconds to wait for a quick tool, so that equal episodes stay one row


class Call(Future[Any]):
    """The outcome of a user's function."""

    awaiting: tuple[object, float] | None = None  # if it is async: its coroutine, and since when


def unless_done(future: Future[Any], seconds: float, act: Callable[[], object]) -> None:
    timer = threading.Timer(seconds, act)
    timer.daemon = True
    future.add_done_callback(lambda _: timer.cancel())
    timer.start()


class Worker:
    """One episode's own thread, so that what its code opens in one call works in the next."""

    def __init__(self, loop: EventLoop, seconds: float) -> None:
        self.loop, self.seconds = loop, seconds
        self.spent = 0.0  # seconds in all its calls
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Call] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, function: Callable[[], Any]) -> Call:
        """With no time limit."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()
        self._calls.put((function, call := Call()))
        return call

    def run(self, function: Callable[[], Any]) -> Steps[Any]:
        """The function's result. After a TimeoutError this worker is spent."""
        call = self.start(function)
        unless_done(call, self.seconds, lambda: self._time_out(call))
        try:
            yield call
        finally:
            self.expire(call)  # does nothing unless the episode is dropped while it waits
        return call.result()

    def close(self) -> None:
        self._calls.put(None)

    def _time_out(self, call: Call) -> None:
        self.loop.unblock()
        self.expire(call)

    def expire(self, call: Call) -> None:
        error: Exception = TimeoutError(f"no result within tool_timeout ({self.seconds:g} s)")
        if call.awaiting and self.loop.held_up(*call.awaiting):
            error = RetryableError(HELD_UP)
        with suppress(InvalidStateError):
            call.set_exception(error)
            if self._thread and self._thread.is_alive():
                interrupt(self._thread)

    def _serve(self) -> None:
        with suppress(BaseException):  # the interruption can land anywhere
            while job := self._calls.get():
                function, call = job
                began = time.perf_counter()
                try:
                    result = self._outcome(function, call)
                    self.spent += time.perf_counter() - began
                    call.set_result(result)
                except BaseException as error:
                    call.set_exception(error)

    def _outcome(self, function: Callable[[], Any], call: Call) -> Any:
        if not isawaitable(result := function()):
            return result
        call.awaiting = result, time.monotonic()
        running = self.loop.submit(result)
        call.add_done_callback(lambda _: running.cancel())
        return running.result()


class Driver:
    """Takes each episode as far as it can go, and in between does `work`: a step of sampling.

    `work` says whether it had anything to do.
    """

    def __init__(self, at_once: int, work: Callable[[], bool] = lambda: False) -> None:
        self.at_once, self.work = at_once, work
        self._queued: deque[tuple[Steps[Trace], Future[Trace]]] = deque()
        self._running: dict[Future[Trace], tuple[Steps[Trace], Future[Any]]] = {}

    def start(self, episode: Steps[Trace]) -> Future[Trace]:
        outcome: Future[Trace] = Future()
        self._queued.append((episode, outcome))
        return outcome

    def pump(self) -> bool:
        """Do what can be done now, and say whether there was anything."""
        moved = False
        while waits := self._advance():
            moved = True
            calls = {future for future in waits if isinstance(future, Call)}
            while calls and (done := wait(calls, GRACE, FIRST_COMPLETED).done):
                calls -= done
        return self.work() or moved

    def finish(self, outcomes: Sequence[Future[Trace]]) -> list[Trace]:
        for outcome in outcomes:
            while not outcome.done():
                if not self.pump():
                    wait([future for _, future in self._running.values()], None, FIRST_COMPLETED)
        return [outcome.result() for outcome in outcomes]

    def beside(self, work: Callable[[], T]) -> T:
        """Episodes go on in this thread while `work` runs in another."""
        with closing(Worker(EventLoop(), 0)) as worker:
            outcome = worker.start(work)
        while not outcome.done():
            if not self.pump():
                awaited = [future for _, future in self._running.values()]
                wait([outcome, *awaited], None, FIRST_COMPLETED)
        result: T = outcome.result()
        return result

    def hand_over(self) -> None:
        """Finish the replies that are due, so that their tools work while the caller is busy."""
        self.pump()
        due = [future for _, future in self._running.values() if not isinstance(future, Call)]
        while not all(future.done() for future in due) and self.pump():
            pass
        self.pump()

    def close(self) -> None:
        for episode, _ in self._running.values():
            episode.close()
        self._running.clear()
        self._queued.clear()

    def _advance(self) -> list[Future[Any]]:
        ready = [(e, outcome) for outcome, (e, future) in self._running.items() if future.done()]
        room = min(self.at_once - len(self._running), len(self._queued))
        ready += [self._queued.popleft() for _ in range(room)]
        waits: list[Future[Any]] = []
        for episode, outcome in ready:
            try:
                waits.append(next(episode))
                self._running[outcome] = episode, waits[-1]
            except StopIteration as end:
                self._running.pop(outcome, None)
                outcome.set_result(end.value)
                waits.append(outcome)
        return waits
