"""The served model, and swapping it without downtime when its registry alias moves."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stemloop.chat.template import ChatFormat
from stemloop.errors import first_line
from stemloop.serving.config import SamplingSettings
from stemloop.utils.timeouts import run_in_thread

if TYPE_CHECKING:
    from stemloop.sampler.sampler import PlainSampler

log = logging.getLogger("stemloop")

POLL_SECONDS, RETRY_SECONDS = 0.5, 30.0


@dataclass(frozen=True)
class ModelTarget:
    """The model to serve, and its tested settings. If either changes, it is loaded again."""

    name: str
    tested: SamplingSettings


@dataclass(frozen=True)
class ServedModel:
    name: str
    sha256: str
    chat: ChatFormat
    context: int
    sampler: "PlainSampler"
    sampling: SamplingSettings  # for requests that don't give their own


class ModelWatcher:
    """Polls `find_target` in a thread, and loads a new target into `current`.

    A request keeps the model that it started with, so a swap drops no request.
    """

    def __init__(
        self,
        names: list[str],
        find_target: Callable[[], ModelTarget],
        load: Callable[[ModelTarget], ServedModel],
    ) -> None:
        self.names, self._find_target, self._loader = names, find_target, load
        self._loaded = find_target()
        self.current = self._load(self._loaded)
        self.failure: str | None = None
        self.switches = 0
        self._failed: tuple[ModelTarget | None, float] = None, 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="alias", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        # FastAPI caches the routes for good, and they refer to this object. So let the model go.
        del self.current, self._loader

    def _load(self, target: ModelTarget) -> ServedModel:
        # In a short-lived thread, so that torch's OpenMP pool for it ends too. While a second pool
        # exists, the engine's pool sleeps after every operation, which is slow.
        return run_in_thread(lambda: self._loader(target))[0].result()

    def _follow(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            try:
                self._refresh()
            except Exception as error:
                if (cause := first_line(error)) != self.failure:
                    log.warning("still serving %s: %s", self.current.name, cause)
                self.failure = cause

    def _refresh(self) -> None:
        if (target := self._find_target()) != self._loaded:
            if target == self._failed[0] and time.monotonic() < self._failed[1]:
                return
            self._failed = target, time.monotonic() + RETRY_SECONDS
            self.current = self._load(target)
            self._loaded, self._failed, self.switches = target, (None, 0.0), self.switches + 1
            log.info("now serving %s", self.current.name)
        self.failure = None
