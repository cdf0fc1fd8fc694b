"""Ctrl-C and SIGTERM: stop at once, except in the middle of an update."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

log = logging.getLogger("stemloop")


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


class Interrupts:
    """`consistent` says whether the weights are those of a whole, recorded step."""

    def __init__(self) -> None:
        self.consistent = True
        self._pending: int | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                n: signal.signal(n, self._on) for n in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _on(self, number: int, _: object) -> None:
        if self.consistent or self._pending:
            raise Interrupted(number)
        self._pending = number
        log.warning("stopping after this update; interrupt again to stop now")

    @contextmanager
    def held(self) -> Iterator[None]:
        self.consistent = False
        yield
        self.consistent = True
        if number := self._pending:
            self._pending = None
            raise Interrupted(number)
