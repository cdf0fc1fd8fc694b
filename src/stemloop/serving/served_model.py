"""The model that is being served, which follows a registry alias."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from stemloop.chat.template import ChatFormat
from stemloop.errors import first_line
from stemloop.serving.config import SamplingSettings

if TYPE_CHECKING:
    from stemloop.sampler.sampler import PlainSampler

log = logging.getLogger("stemloop")

POLL, RETRY = 0.5, 30.0  # seconds


@dataclass(frozen=True)
class Version:
    """A model's name, and what it was tested with. A change of either loads it again."""

    name: str
    tested: SamplingSettings


@dataclass(frozen=True)
class Served:
    name: str
    sha256: str
    chat: ChatFormat
    context: int
    sampler: "PlainSampler"
    sampling: SamplingSettings  # for requests that don't give their own


def _in_passing(load: Callable[[Version], Served], version: Version) -> Served:
    """In a thread that ends, and takes torch's helper threads with it.

    While a second thread has helpers, OpenMP lets the engine's sleep after every operation.
    """
    outcome: Future[Served] = Future()

    def work() -> None:
        try:
            outcome.set_result(load(version))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="loading", daemon=True).start()
    return outcome.result()


class Models:
    """A request keeps the `current` that it began with, so a change drops none.

    `wanted` gives the version that should be served, and `load` loads it.
    """

    def __init__(
        self, names: list[str], wanted: Callable[[], Version], load: Callable[[Version], Served]
    ) -> None:
        self.names, self._wanted, self._load = names, wanted, partial(_in_passing, load)
        self._loaded = wanted()
        self.current = self._load(self._loaded)
        self.failure: str | None = None
        self.switches = 0
        self._failed: tuple[Version | None, float] = None, 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="alias", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._closed.wait(POLL):
            try:
                self._refresh()
            except Exception as error:
                if (cause := first_line(error)) != self.failure:
                    log.warning("still serving %s: %s", self.current.name, cause)
                self.failure = cause

    def _refresh(self) -> None:
        if (version := self._wanted()) != self._loaded:
            if version == self._failed[0] and time.monotonic() < self._failed[1]:
                return
            self._failed = version, time.monotonic() + RETRY
            self.current = self._load(version)
            self._loaded, self._failed, self.switches = version, (None, 0.0), self.switches + 1
            log.info("now serving %s", self.current.name)
        self.failure = None
