"""The driver's side of a group of FSDP ranks, and the requests that only ranks answer."""

import logging
import signal
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from stemloop.errors import StemloopError
from stemloop.workers.messages import ModelSpec
from stemloop.workers.transport import R, Transport, decode_reply, encode_request
from stemloop.workers.validation import Message

log = logging.getLogger("stemloop")


class CheckFolder(Message):
    folder: Path


class LoadLearner(Message):
    spec: ModelSpec


class KeepReference(Message):
    """Keep a copy of the current weights as the reference policy."""


class Unload(Message):
    """Free the model's memory."""


class WorkerGroup(Transport):
    """A transport to FSDP ranks, which must all run each request together."""

    sampling_seconds = 2.0  # so that new prompts and interrupts don't wait for long
    busy = False  # stays true after a request that failed or was cut off

    def call(self, requests: Sequence[Message], reply: type[R]) -> list[R]:
        if self.busy:  # the replies to the earlier request would be mistaken for these
            raise StemloopError("the ranks were stopped midway, so they can't save a checkpoint")
        with nullcontext() if isinstance(requests[0], LoadLearner) else _defer_interrupt():
            self.busy = True
            arriving = self._exchange([encode_request(request) for request in requests])
            # The first failure is raised at once: the other ranks may be waiting for that rank.
            results = {rank: decode_reply(payload, reply) for rank, payload in arriving}
            self.busy = False
        return [results[rank] for rank in range(self.size)]

    @abstractmethod
    def _exchange(self, payloads: list[bytes]) -> Iterable[tuple[int, bytes]]:
        """Send each rank its payload, and yield (rank, reply) as the replies arrive."""


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Raise the first interrupt only at the end, when the ranks can save a last checkpoint."""
    deferred: list[KeyboardInterrupt] = []
    handlers: dict[int, Any] = {}

    def defer(number: int, frame: object) -> None:
        try:
            handlers[number](number, frame)
        except KeyboardInterrupt as interrupt:
            if deferred:
                raise
            deferred.append(interrupt)
            log.warning("stopping once the ranks have answered; interrupt again to stop now")

    if threading.current_thread() is threading.main_thread():
        numbers = signal.SIGINT, signal.SIGTERM
        handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if deferred:
            raise deferred[0]
