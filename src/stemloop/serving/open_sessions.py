"""The sessions that are open on a server, and when they end."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from stemloop.errors import StemloopError, first_line
from stemloop.serving.openai_errors import Problem

log = logging.getLogger("stemloop")

T = TypeVar("T")


@dataclass
class Lease(Generic[T]):
    """Something that a client holds, and the last piece of work that was asked of it."""

    held: T
    last: Future[Any]
    used: float = field(default_factory=time.monotonic)
    saving: bool = False

    def work(self, future: Future[Any]) -> None:
        self.last = future
        future.add_done_callback(lambda _: self.touch())

    def touch(self) -> None:
        self.used = time.monotonic()


class Leases(Generic[T]):
    """A lease expires when it has had no request, and no work, for `idle` seconds.

    `save` is called with what it holds before it expires, and when the server stops. If that
    raises, the lease stays. `advice` says, for a key that is gone, how its client can go on.
    """

    _collecting = threading.Lock()  # gc.collect does nothing while another is under way

    def __init__(
        self, most: int, idle: float, save: Callable[[T], None], advice: Callable[[str], str]
    ) -> None:
        self.most, self.idle, self._save, self._advice = most, idle, save, advice
        self.open: dict[str, Lease[T]] = {}
        self._closed, self._ended = threading.Event(), False
        self._expiring, self._saving = threading.Lock(), threading.Lock()
        threading.Thread(target=self._watch, name="expiry", daemon=True).start()

    def add(self, key: str, make: Callable[[], Lease[T]]) -> Lease[T]:
        if key not in self.open:
            if len(self.open) >= self.most:
                cause = (
                    f"{self.most} sessions are open, the limit; close one, or raise max_sessions"
                )
                raise Problem(429, cause, "too_many_sessions")
            self.open[key] = lease = make()
            lease.work(lease.last)
        return self.get(key)

    def get(self, key: str) -> Lease[T]:
        with self._expiring:
            if (lease := self.open.get(key)) is None:
                raise self.gone(key)
            if lease.saving:  # clients ask again, and then learn where it is
                raise Problem(503, "this session has expired, and is being saved; ask again")
            lease.touch()
        return lease

    def gone(self, key: str) -> Problem:
        cause = f"it was closed, was idle for {self.idle:g} s, or the server restarted"
        return Problem(404, f"no such session: {cause}. {self._advice(key)}", "session_not_found")

    def end(self, key: str) -> bool:
        """Without saving."""
        found = self.open.pop(key, None) is not None
        self._ended |= found
        return found

    def save_and_end(self, key: str) -> None:
        with self._saving:
            if lease := self.open.get(key):
                lease.saving = True
                try:
                    self._save(lease.held)
                    self.end(key)
                finally:
                    lease.touch()
                    lease.saving = False

    def close(self) -> None:
        """Save all that can be saved, and raise if any can't."""
        self._closed.set()
        failures = []
        for key in list(self.open):
            try:
                self.save_and_end(key)
            except Exception as error:
                failures.append(first_line(error))
        if failures:
            raise StemloopError(f"{len(failures)} session(s) could not be saved: {failures[0]}")

    def _watch(self) -> None:
        while not self._closed.wait(min(self.idle / 4, 10)):
            for key in list(self.open):
                self._expire(key)
            if self._ended:  # leases and models hold cycles, and an idle server never collects
                self._ended = False
                with self._collecting:
                    gc.collect()

    def _expire(self, key: str) -> None:
        with self._expiring:
            lease = self.open.get(key)
            if not (lease and lease.last.done() and time.monotonic() - lease.used > self.idle):
                return
            lease.saving = True
        try:
            self.save_and_end(key)
        except Exception as error:
            log.warning("an idle session stays open, as it can't be saved: %s", first_line(error))


async def outcome_of(future: Future[T]) -> T:
    """The work goes on if the client leaves, so that its retry finds the result."""
    return await asyncio.shield(asyncio.wrap_future(future))
