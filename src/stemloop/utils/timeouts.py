"""Running users' rewards, tools and agents under time limits that really stop them.

How a call is stopped depends on where it runs:
- In the main thread, a signal interrupts it, even inside a regular expression.
- In another thread, an exception is raised in that thread. Code that is stuck in C is left behind.
- Async code is cancelled. If it never awaits, the event loop's thread is interrupted.
"""

import asyncio
import ctypes
import inspect
import queue
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from stemloop.errors import RetryableError

T = TypeVar("T")
OnIdle = Callable[[], bool]  # does some other work during a wait, and says whether it found any

MAX_ASYNC_REWARDS = 32  # running at once
BLOCKED_SECONDS = 1.0  # an event loop that does not respond for this long counts as blocked
BLOCKED_BY_OTHERS = "it timed out because other async code blocked the event loop"


class _Overdue(BaseException):
    """Not an Exception, so that a reward's `except Exception` can't turn it into a score."""


class EventLoop:
    """The event loop for users' async code, in a background thread.

    A job has one, because async clients are bound to the loop that they first used.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._owners: WeakKeyDictionary[asyncio.Task[Any], object] = WeakKeyDictionary()
        self._blockers: list[tuple[float, object]] = []  # when the loop was found blocked, by what

    def submit(self, awaitable: Awaitable[Any]) -> Future[Any]:
        async def run(start_lock: asyncio.Lock) -> Any:
            if task := asyncio.current_task():
                self._owners[task] = awaitable
            try:
                # Start one call in each round of the loop. Hundreds of clients made in a row
                # would leave the first ones' sockets unserved until they time out.
                async with start_lock:
                    await asyncio.sleep(0)
                return await awaitable
            except SystemExit as error:  # it would stop the loop
                raise RuntimeError("it called exit") from error
            except _Overdue:
                raise TimeoutError("it blocked the event loop; await, or use plain def") from None
            finally:
                if inspect.iscoroutine(awaitable):  # it may have been cancelled before it started
                    awaitable.close()

        with self._lock:
            if self._loop is None:
                self._loop, self._start_lock = asyncio.new_event_loop(), asyncio.Lock()
                self._loop.set_task_factory(self._new_task)
                self._thread = start_loop_thread(self._loop)
            return asyncio.run_coroutine_threadsafe(run(self._start_lock), self._loop)

    def _new_task(self, loop: asyncio.AbstractEventLoop, code: Any, **options: Any) -> Any:
        """A task belongs to the same submitted call as the task that created it."""
        task, parent = asyncio.Task(code, loop=loop, **options), asyncio.current_task(loop)
        self._owners[task] = parent and self._owners.get(parent)
        return task

    def was_blocked_by_others(self, awaitable: object, since: float) -> bool:
        """Whether another call, and not this one, has blocked the loop since that time."""
        blockers = [owner for when, owner in self._blockers if when >= since]
        return bool(blockers) and not any(owner is awaitable for owner in blockers)

    def ping(self) -> threading.Event:
        """Return an event that is set as soon as the loop is free."""
        answered = threading.Event()
        with suppress(RuntimeError):  # it has just been closed
            if loop := self._loop:
                loop.call_soon_threadsafe(answered.set)
                return answered
        answered.set()
        return answered

    def unblock(self) -> bool:
        """Interrupt async code that never awaits, since it holds up every other async call.

        Call this at a timeout. Returns True if there was such code and the loop is now free.
        """
        with self._lock:
            if (answered := self.ping()).wait(BLOCKED_SECONDS):
                return False
            running = asyncio.current_task(self._loop) if self._loop else None
            blocker = running and self._owners.get(running)
            _interrupt(self._thread)
            if not (freed := answered.wait(BLOCKED_SECONDS)):  # stuck in C, so it is left behind
                self.close()
            self._blockers.append((time.monotonic(), blocker))
            return freed

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None


def start_loop_thread(loop: asyncio.AbstractEventLoop) -> threading.Thread:
    """Run `loop` in a new thread. Once it is stopped, its tasks are cancelled and it is closed."""

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task's: its awaiter gets it too
                loop.run_forever()
                break
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        loop.close()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    return thread


def run_in_thread(function: Callable[[], T]) -> tuple[Future[T], threading.Thread]:
    """Unlike an executor's thread, this one does not keep the program from exiting."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return outcome, thread


def wait_all(futures: Sequence[Future[Any]], on_idle: OnIdle | None) -> None:
    while on_idle and not all(future.done() for future in futures):
        if not on_idle():
            wait(futures, 0.02)
    wait(futures)


def set_when_done(future: Future[Any], event: asyncio.Event) -> None:
    """Set an event of the running loop when another thread completes `future`.

    `asyncio.wrap_future` would not do: it can't carry every exception that users' code raises.
    """
    loop = asyncio.get_running_loop()

    def notify(_: object) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(event.set)

    future.add_done_callback(notify)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class UserCall(Future[Any]):
    """The outcome of a function that runs in a `CallThread`."""

    coroutine: tuple[object, float] | None = None  # of an async function, and when it started


class CallThread:
    """A thread that runs users' functions one after another, and passes async ones on to `loop`.

    An episode keeps one for all its tools, so that what one call opens, such as a SQLite
    connection, works in the next. After a timeout, the thread takes no more calls.
    """

    def __init__(self, loop: EventLoop, timeout_message: str) -> None:
        self.loop, self.timeout_message = loop, timeout_message
        self.seconds_used = 0.0  # by all its calls
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], UserCall] | None]()
        self._thread: threading.Thread | None = None

    async def run(self, function: Callable[[], Any], seconds: float) -> UserCall:
        """Return the finished call. If it took too long, it holds a TimeoutError."""
        call, done = self.start(function), asyncio.Event()
        set_when_done(call, done)
        try:
            await wait_for_event(done, seconds)
            if not call.done():
                await asyncio.to_thread(self.loop.unblock)
        finally:
            self.stop(call)  # also if the episode is cancelled
        return call

    def start(self, function: Callable[[], Any]) -> UserCall:
        """Start a call with no time limit. The caller decides when to `stop` it."""
        if self._thread is None:
            _, self._thread = run_in_thread(self._serve)
        self._calls.put((function, call := UserCall()))
        return call

    def stop(self, call: UserCall) -> None:
        """Time the call out and interrupt its code, unless it has finished."""
        error: Exception = TimeoutError(self.timeout_message)
        if call.coroutine and self.loop.was_blocked_by_others(*call.coroutine):
            error = RetryableError(BLOCKED_BY_OTHERS)
        with suppress(InvalidStateError):
            call.set_exception(error)
            if self._thread and self._thread.is_alive():
                _interrupt(self._thread)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while item := self._calls.get():
            function, call = item
            start = time.perf_counter()
            try:
                result = self._call(function, call)
                self.seconds_used += time.perf_counter() - start
                call.set_result(result)
            except BaseException as error:
                call.set_exception(error)  # after a timeout this raises, which ends the thread

    def _call(self, function: Callable[[], Any], call: UserCall) -> Any:
        if not inspect.isawaitable(result := function()):
            return result
        call.coroutine = result, time.monotonic()
        running = self.loop.submit(result)
        call.add_done_callback(lambda _: running.cancel())
        return running.result()


@dataclass(frozen=True)
class RewardCall:
    call: Callable[[], Any]
    is_async: bool = False
    size: int = 1  # how many replies it grades: the time limit is per reply


@dataclass(frozen=True)
class RewardRunner:
    """Runs reward functions, allowing `seconds` for each reply.

    With no `workers`, plain functions run one at a time in the main thread. Graders that use
    signals work there, and a timer can interrupt a runaway regular expression or a huge power.
    """

    seconds: float
    workers: int
    loop: EventLoop

    def run(self, calls: Sequence[RewardCall], on_idle: OnIdle | None = None) -> list[Any]:
        """Return each call's result, or the exception that it raised."""
        is_async = any(call.is_async for call in calls)
        in_main = threading.current_thread() is threading.main_thread()
        if not is_async and not self.workers and in_main and hasattr(signal, "setitimer"):
            return [self._run_in_main_thread(reward) for reward in calls]
        pool = ThreadPoolExecutor(MAX_ASYNC_REWARDS if is_async else max(self.workers, 1))
        try:
            futures = [pool.submit(self._run_in_new_thread, reward) for reward in calls]
            wait_all(futures, on_idle)
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _run_in_main_thread(self, reward: RewardCall) -> Any:
        try:
            result = _call_with_alarm(reward.call, self.seconds * reward.size)
        except _Overdue:
            return TimeoutError(self._timeout_message)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return error
        if inspect.iscoroutine(result):  # from a plain function that wraps an async one
            return self._run_in_new_thread(replace(reward, call=lambda: result))
        return result

    def _run_in_new_thread(self, reward: RewardCall) -> Any:
        with closing(CallThread(self.loop, self._timeout_message)) as thread:
            call = thread.start(reward.call)
            if not wait([call], self.seconds * reward.size).done and call.coroutine:
                self.loop.unblock()
            thread.stop(call)
        if isinstance(error := call.exception(), KeyboardInterrupt):
            raise error
        return call.result() if error is None else error

    @property
    def _timeout_message(self) -> str:
        return f"no result within reward_timeout ({self.seconds:g} s a reply)"


def _call_with_alarm(call: Callable[[], Any], seconds: float) -> Any:
    running = True
    deadline = time.monotonic() + seconds

    def expire(*_: Any) -> None:
        if running and time.monotonic() >= deadline:
            raise _Overdue

    # The second timer counts CPU time. It still fires if a grader resets the first.
    timers = {signal.ITIMER_REAL: signal.SIGALRM, signal.ITIMER_VIRTUAL: signal.SIGVTALRM}
    handlers = {number: signal.signal(number, expire) for number in timers.values()}
    previous = {timer: signal.setitimer(timer, seconds, 0.1) for timer in timers}
    try:
        result = call()
    finally:
        running = False
        for timer, number in timers.items():
            signal.setitimer(timer, *previous[timer])
            signal.signal(number, handlers[number])
    if time.monotonic() >= deadline:  # a bare `except:` may have swallowed the interruption
        raise _Overdue
    return result


def _interrupt(thread: threading.Thread) -> None:
    """Raise in `thread`. An endless loop left running would slow the rest of the job."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Overdue)
    )
