"""FSDP ranks that torchrun or a platform started, reached over torch.distributed.

Every rank runs the same command. Rank 0 is the driver as well as a worker.
"""

import atexit
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import NoReturn

import msgspec
import torch
import torch.distributed as dist

from stemloop.backends.fsdp.worker import RankWorker
from stemloop.backends.fsdp.worker_group import Unload, WorkerGroup
from stemloop.errors import RankLost, StemloopError
from stemloop.workers.errors import capture_errors, unwrap
from stemloop.workers.transport import R, decode_reply
from stemloop.workers.validation import Message

STOP = b"stop"  # sent in place of a request


class TorchrunGroup(WorkerGroup):
    def __init__(self, device: str, timeout: float) -> None:
        self._worker = RankWorker(device, int(os.environ.get("LOCAL_RANK", 0)), timeout)
        self.size = dist.get_world_size()
        # The driver may be silent for days, while it evaluates or reads traces.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=20))

    def call(self, requests: Sequence[Message], reply: type[R]) -> list[R]:
        try:
            return unwrap(capture_errors(partial(super().call, requests, reply)))
        except RankLost as error:  # only the launcher can start ranks again
            raise StemloopError(f"{error}. Start the job again, and it resumes") from error

    def _exchange(self, payloads: list[bytes]) -> Iterator[tuple[int, bytes]]:
        for rank in range(1, self.size):
            self._send(payloads[rank], rank)
        yield 0, self._worker.handle_bytes(payloads[0])
        for rank in range(1, self.size):
            yield rank, self._receive(rank)

    def close(self) -> None:
        """Free the model. The ranks keep running, for the next stage."""
        if not self.busy:
            self.send(Unload())

    def shut_down(self) -> None:
        if not self.busy:
            with suppress(RuntimeError):  # a rank has died
                for rank in range(1, self.size):
                    self._send(STOP, rank)
            dist.destroy_process_group()

    def serve_driver(self) -> NoReturn:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # the driver needs us for a last checkpoint
        if failure := capture_errors(self._answer_requests):
            print(f"error on rank {dist.get_rank()}: {failure.message}", file=sys.stderr)
            sys.stderr.flush()
            os._exit(2 if failure.kind == "InputError" else 1)
        dist.destroy_process_group()
        sys.exit(0)

    def _answer_requests(self) -> None:
        while (payload := self._receive(0)) != STOP:
            reply = self._worker.handle_bytes(payload)
            decode_reply(reply, msgspec.Raw)  # exit on a failure, or the other ranks would hang
            self._send(reply, 0)

    def _send(self, payload: bytes, rank: int) -> None:
        dist.send(torch.tensor(len(payload)), rank, self._group)
        dist.send(torch.frombuffer(bytearray(payload), dtype=torch.uint8), rank, self._group)

    def _receive(self, rank: int) -> bytes:
        dist.recv(size := torch.tensor(0), rank, self._group)
        dist.recv(content := torch.empty(int(size), dtype=torch.uint8), rank, self._group)
        return content.numpy().tobytes()


_group: TorchrunGroup | None = None  # a process can join only once


def join_group(device: str, timeout: float) -> TorchrunGroup:
    """Return the group on rank 0. The other ranks answer its requests, and exit when it does."""
    global _group
    if _group is None:
        _group = TorchrunGroup(device, timeout)
        if dist.get_rank():
            _group.serve_driver()
        atexit.register(_group.shut_down)
    return _group
