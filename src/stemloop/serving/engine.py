"""The engine: the one thread that runs models, with continuous batching."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from stemloop.sampler.sampler import PlainSampler
from stemloop.sampler.sampling import Reply

T = TypeVar("T")


class Engine:
    """In a loop: run one queued job, hand new replies to their samplers, and step each once."""

    def __init__(self) -> None:
        self.computed_tokens = 0
        self._device_failed = False
        self.running = 0  # replies that samplers have
        self._samplers: set[PlainSampler] = set()  # those with replies
        self._arrived: deque[tuple[PlainSampler, Sequence[Reply]]] = deque()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self._device_failed

    def start(self, sampler: PlainSampler, replies: Sequence[Reply]) -> None:
        """Queue one request's replies. Their `watch` functions run in the engine's thread."""
        request = object()
        for reply in replies:
            reply.request = request
        self._arrived.append((sampler, replies))
        self._wake.set()

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Queue a job, such as a training step, to run in order between two passes."""
        outcome: Future[T] = Future()
        self._jobs.append((function, outcome))
        self._wake.set()
        return outcome

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            if not (self._arrived or self._samplers or self._jobs):
                self._wake.wait()
            self._wake.clear()
            if self._jobs:
                _run_job(*self._jobs.popleft())
            self._step()

    def _step(self) -> None:
        while self._arrived:
            sampler, replies = self._arrived.popleft()
            sampler.replies += replies
            self._samplers.add(sampler)
        self._count_running()
        for sampler in self._samplers:
            before = sampler.computed_tokens
            sampler.step()
            self.computed_tokens += sampler.computed_tokens - before
            self._device_failed = sampler.device_failed
        self._samplers = {sampler for sampler in self._samplers if sampler.replies}
        self._count_running()

    def _count_running(self) -> None:
        self.running = sum(min(len(each.replies), each.max_rows) for each in self._samplers)


def _run_job(function: Callable[[], T], outcome: Future[T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)
