"""Running users' functions under a time limit that really stops them."""

import asyncio
import ctypes
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from stemloop.errors import RetryableError

ASYNC_AT_ONCE = 32
BLOCKED = 1.0  # seconds of silence from the event loop
HELD_UP = "it timed out because other async code blocked the event loop"


class _Overdue(BaseException):
    """Not an Exception, so that a grader's own `except Exception` can't turn it into a score."""


@dataclass(frozen=True)
class RewardCall:
    call: Callable[[], Any]
    is_async: bool = False
    size: int = 1  # the limit is per reply, and a call may grade several


class EventLoop:
    """One loop for a whole job, since async clients are bound to the loop they first used."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._owners: WeakKeyDictionary[asyncio.Task[Any], object] = WeakKeyDictionary()
        self._blockers: list[tuple[float, object]] = []  # when the loop was found blocked, by what

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        async def outcome(turn: asyncio.Lock) -> Any:
            if task := asyncio.current_task():
                self._owners[task] = awaitable
            try:
                # One start to each round of the loop. Hundreds of clients made in a row would
                # leave the first ones' sockets unserved until they time out.
                async with turn:
                    await asyncio.sleep(0)
                return await awaitable
            except SystemExit as error:  # it would stop the loop
                raise RuntimeError("it called exit") from error
            except _Overdue:
                raise TimeoutError("it blocked the event loop; await, or use plain def") from None
            finally:
                if inspect.iscoroutine(awaitable):  # it may have been cancelled before its turn
                    awaitable.close()

        with self._lock:
            if self._loop is None:
                self._loop, self._turn = asyncio.new_event_loop(), asyncio.Lock()
                self._loop.set_task_factory(self._new_task)
                self._thread = threading.Thread(target=_serve, args=[self._loop], daemon=True)
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(outcome(self._turn), self._loop)

    def _new_task(self, loop: asyncio.AbstractEventLoop, code: Any, **options: Any) -> Any:
        """A task belongs to the same submitted call as the task that made it."""
        task, parent = asyncio.Task(code, loop=loop, **options), asyncio.current_task(loop)
        self._owners[task] = parent and self._owners.get(parent)
        return task

    def held_up(self, awaitable: object, since: float) -> bool:
        """Whether another call, and not this one, has blocked the loop since that time."""
        blockers = [owner for when, owner in self._blockers if when >= since]
        return bool(blockers) and not any(owner is awaitable for owner in blockers)

    def ping(self) -> threading.Event:
        """Set as soon as the loop is free."""
        answered = threading.Event()
        with suppress(RuntimeError):  # it has just been closed
            if loop := self._loop:
                loop.call_soon_threadsafe(answered.set)
                return answered
        answered.set()
        return answered

    def unblock(self) -> bool:
        """Call at a time-out. Async code that never awaits holds up every other async call.

        Says whether there was such code, and the others can now go on.
        """
        with self._lock:
            if (answered := self.ping()).wait(BLOCKED):
                return False
            running = asyncio.current_task(self._loop) if self._loop else None
            blocker = running and self._owners.get(running)
            interrupt(self._thread)
            if not (freed := answered.wait(BLOCKED)):  # stuck inside C, so it is left behind
                self.close()
            self._blockers.append((time.monotonic(), blocker))
            return freed

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit):  # from a task that user code started; its awaiter gets it too
            loop.run_forever()
            break
    if left := asyncio.all_tasks(loop):
        for task in left:
            task.cancel()
        loop.run_until_complete(asyncio.wait(left, timeout=1))
    loop.close()


class RewardRunner:
    """Gives each job's result, or the exception that it ended with.

    With no workers, plain functions run in turn in the main thread, where graders that use
    signals work, and where a timer can break into a regular expression or a huge power.
    """

    def __init__(self, seconds: float, workers: int, loop: EventLoop) -> None:
        self.seconds, self.workers, self.loop = seconds, workers, loop

    def run(self, jobs: Sequence[RewardCall], meanwhile: Callable[[], bool]) -> list[Any]:
        """`meanwhile` does other work while jobs run elsewhere, and says if it found any."""
        is_async = any(job.is_async for job in jobs)
        in_main = threading.current_thread() is threading.main_thread()
        if not is_async and not self.workers and in_main and hasattr(signal, "setitimer"):
            return [self._finish(job, _in_main_thread) for job in jobs]
        pool = ThreadPoolExecutor(ASYNC_AT_ONCE if is_async else max(self.workers, 1))
        try:
            futures = [pool.submit(self._finish, job, _in_own_thread) for job in jobs]
            for future in futures:
                while not future.done():
                    if not meanwhile():
                        wait([future], 0.02)
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _finish(self, job: RewardCall, how: Callable[[Callable[[], Any], float], Any]) -> Any:
        seconds = self.seconds * job.size
        try:
            result = job.call() if job.is_async else how(job.call, seconds)
            if not inspect.iscoroutine(result):
                return result
            began, future = time.monotonic(), self.loop.submit(result)
            try:
                return future.result(seconds)
            except TimeoutError:
                if future.cancel():
                    self.loop.unblock()
                    if self.loop.held_up(result, began):
                        return RetryableError(HELD_UP)
                    raise _Overdue from None
                raise
        except _Overdue:
            return TimeoutError(f"no result within reward_timeout ({self.seconds:g} s a reply)")
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return error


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
    interrupt(thread)
    raise _Overdue


def interrupt(thread: threading.Thread) -> None:
    """Left alone, an endless loop would hold the interpreter for the rest of the run."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Overdue)
    )
