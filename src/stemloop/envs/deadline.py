"""Running users' functions under a time limit that really stops them."""

import asyncio
import ctypes
import inspect
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

ASYNC_AT_ONCE = 32


class _Overdue(BaseException):
    """Not an Exception, so that a grader's own `except Exception` can't turn it into a score."""


@dataclass(frozen=True)
class Job:
    call: Callable[[], Any]
    is_async: bool = False
    size: int = 1  # the limit is per reply, and a call may grade several


class Runner:
    """Gives each job's result, or the exception that it ended with.

    With no workers, plain functions run in turn in the main thread, where graders that use
    signals work, and where a timer can break into a regular expression or a huge power.
    """

    def __init__(self, seconds: float, workers: int) -> None:
        self.seconds, self.workers = seconds, workers
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        is_async = any(job.is_async for job in jobs)
        in_main = threading.current_thread() is threading.main_thread()
        if not is_async and not self.workers and in_main and hasattr(signal, "setitimer"):
            return [self._finish(job, _in_main_thread) for job in jobs]
        pool = ThreadPoolExecutor(ASYNC_AT_ONCE if is_async else max(self.workers, 1))
        if is_async:
            self._event_loop()
        try:
            return list(pool.map(partial(self._finish, how=_in_own_thread), jobs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _finish(self, job: Job, how: Callable[[Callable[[], Any], float], Any]) -> Any:
        seconds = self.seconds * job.size
        try:
            result = job.call() if job.is_async else how(job.call, seconds)
            if not inspect.iscoroutine(result):
                return result
            future = asyncio.run_coroutine_threadsafe(result, self._event_loop())
            try:
                return future.result(seconds)
            except TimeoutError:
                if future.cancel():
                    raise _Overdue from None
                raise
        except _Overdue:
            return TimeoutError(f"no result within reward_timeout ({self.seconds:g} s a reply)")
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return error

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """One loop for the whole job, since async clients are bound to the loop they first used."""
        if self._loop is None:
            loop = self._loop = asyncio.new_event_loop()

            def serve() -> None:
                loop.run_forever()
                loop.close()

            threading.Thread(target=serve, daemon=True).start()
        return self._loop


def _in_main_thread(call: Callable[[], Any], seconds: float) -> Any:
    running = True
    deadline = time.monotonic() + seconds

    def expire(*_: Any) -> None:
        if running and time.monotonic() >= deadline:
            raise _Overdue

    # The second timer counts processor time. It outlives a grader that resets the first.
    timers = {signal.ITIMER_REAL: signal.SIGALRM, signal.ITIMER_VIRTUAL: signal.SIGVTALRM}
    handlers = {number: signal.signal(number, expire) for number in timers.values()}
    earlier = {timer: signal.setitimer(timer, seconds, 0.1) for timer in timers}
    try:
        result = call()
    finally:
        running = False
        for timer, number in timers.items():
            signal.setitimer(timer, *earlier[timer])
            signal.signal(number, handlers[number])
    if time.monotonic() >= deadline:  # a bare `except:` may have swallowed the interruption
        raise _Overdue
    return result


def _in_own_thread(call: Callable[[], Any], seconds: float) -> Any:
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
    if outcome.done():
        return outcome.result()
    # Left alone, an endless loop would hold the interpreter for the rest of the run.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Overdue)
    )
    raise _Overdue
