"""Keep track of what clients have open on a server, and expire what stays idle."""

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
from stemloop.serving.openai_errors import ApiError

log = logging.getLogger("stemloop")

T = TypeVar("T")


@dataclass
class Lease(Generic[T]):
    """An object that the server keeps for a client. It does not expire while work is running."""

    value: T
    last_work: Future[Any] | None = None
    last_used: float = field(default_factory=time.monotonic)

    def track(self, work: Future[Any]) -> None:
        self.last_work = work
        work.add_done_callback(lambda _: self.touch())

    def touch(self) -> None:
        self.last_used = time.monotonic()

    def is_idle(self, seconds: float) -> bool:
        working = self.last_work is not None and not self.last_work.done()
        return not working and time.monotonic() - self.last_used > seconds


class Leases(Generic[T]):
    """Up to `limit` leases by key. Each expires after `idle_seconds` with no request and no work.

    `save` gets a lease's value before it expires, and when the server stops. If `save` raises, the
    lease stays open. `advice` tells the client of a key that is gone how to go on.
    """

    _gc_lock = threading.Lock()  # gc.collect does nothing while another one is running

    def __init__(
        self,
        limit: int,
        idle_seconds: float,
        save: Callable[[T], None],
        advice: Callable[[str], str],
    ) -> None:
        self.limit, self.idle_seconds, self._save, self._advice = limit, idle_seconds, save, advice
        self.open: dict[str, Lease[T]] = {}
        self._saving: set[str] = set()
        self._closed, self._needs_gc = threading.Event(), False
        self._expiry_lock, self._save_lock = threading.Lock(), threading.Lock()
        threading.Thread(target=self._expire_periodically, name="expiry", daemon=True).start()

    def add(self, key: str, create: Callable[[], Lease[T]]) -> Lease[T]:
        """Return the key's lease, creating it unless this is a retry."""
        if key not in self.open:
            if len(self.open) >= self.limit:
                cause = (
                    f"{self.limit} sessions are open, the limit; close one, or raise max_sessions"
                )
                raise ApiError(429, cause, "too_many_sessions")
            self.open[key] = lease = create()
            if lease.last_work:
                lease.track(lease.last_work)
        return self.get(key)

    def get(self, key: str) -> Lease[T]:
        with self._expiry_lock:
            if (lease := self.open.get(key)) is None:
                raise self.not_found(key)
            if key in self._saving:  # clients retry, and are then told the checkpoint's name
                raise ApiError(503, "this session has expired, and is being saved; ask again")
            lease.touch()
        return lease

    def not_found(self, key: str) -> ApiError:
        cause = f"it was closed, was idle for {self.idle_seconds:g} s, or the server restarted"
        return ApiError(404, f"no such session: {cause}. {self._advice(key)}", "session_not_found")

    def end(self, key: str) -> bool:
        """End a lease without saving it. Returns whether it was open."""
        was_open = self.open.pop(key, None) is not None
        self._needs_gc |= was_open
        return was_open

    def save_and_end(self, key: str) -> None:
        with self._save_lock:
            self._saving.add(key)
            try:
                if lease := self.open.get(key):
                    self._save(lease.value)
                    self.end(key)
            finally:
                if lease:
                    lease.touch()
                self._saving.discard(key)

    def close(self) -> None:
        """Save every lease that can be saved, then raise if any could not."""
        self._closed.set()
        failures = []
        for key in list(self.open):
            try:
                self.save_and_end(key)
            except Exception as error:
                failures.append(first_line(error))
        if failures:
            raise StemloopError(f"{len(failures)} session(s) could not be saved: {failures[0]}")

    def _expire_periodically(self) -> None:
        while not self._closed.wait(min(self.idle_seconds / 4, 10)):
            for key in list(self.open):
                self._expire(key)
            if self._needs_gc:  # models are in reference cycles, and an idle server never collects
                self._needs_gc = False
                with self._gc_lock:
                    gc.collect()

    def _expire(self, key: str) -> None:
        with self._expiry_lock:
            if not ((lease := self.open.get(key)) and lease.is_idle(self.idle_seconds)):
                return
            self._saving.add(key)
        try:
            self.save_and_end(key)
        except Exception as error:
            log.warning("an idle session stays open, as it can't be saved: %s", first_line(error))


async def wait_for(future: Future[T]) -> T:
    """Await work that goes on if the client disconnects, so that its retry finds the result."""
    return await asyncio.shield(asyncio.wrap_future(future))
