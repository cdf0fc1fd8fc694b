"""Ranks that torchrun or a platform started, all with the same command. The first one drives."""

import atexit
import functools
import json
import os
import signal
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from stemloop.backends.fsdp.rpc import Team, encoded
from stemloop.backends.fsdp.worker import Rank
from stemloop.errors import RankLost, StemloopError
from stemloop.records import Json
from stemloop.workers.errors import capture_errors, unwrap


class Launched(Team):
    def __init__(self, device: str, seconds: float) -> None:
        self.rank = Rank(device, int(os.environ.get("LOCAL_RANK", 0)), seconds)
        self.size = dist.get_world_size()
        # The driver may be silent for days, while it evaluates or reads traces.
        self._line = dist.new_group(backend="gloo", timeout=timedelta(days=20))

    def _call(self, order: str, arguments: Sequence[Json]) -> list[Any]:
        try:
            results: list[Any] = unwrap(capture_errors(lambda: self._exchange(order, arguments)))
        except RankLost as error:  # only the launcher can start ranks again
            raise StemloopError(f"{error}. Start the job again, and it resumes") from error
        return results

    def _exchange(self, order: str, arguments: Sequence[Json]) -> list[Any]:
        for rank in range(1, self.size):
            self._send([order, arguments[rank]], rank)
        own = unwrap(self.rank.do(order, arguments[0]))
        return [own, *(unwrap(self._receive(rank)) for rank in range(1, self.size))]

    def close(self) -> None:
        """The ranks stay for the next stage."""
        if not self.busy:
            self.call("unload", [{}] * self.size)

    def dismiss(self) -> None:
        if not self.busy:
            capture_errors(lambda: [self._send(None, rank) for rank in range(1, self.size)])  # type: ignore[func-returns-value]
            dist.destroy_process_group()

    def follow(self) -> NoReturn:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # the driver needs us for a last checkpoint
        ended = capture_errors(self._obey)
        if "failure" in ended:
            print(f"error on rank {dist.get_rank()}: {ended['message']}", file=sys.stderr)
            sys.stderr.flush()
            os._exit(2 if ended["failure"] == "InputError" else 1)
        dist.destroy_process_group()
        sys.exit(0)

    def _obey(self) -> None:
        while order := self._receive(0):
            unwrap(answer := self.rank.do(*order))  # a failure must not leave the others waiting
            self._send(answer, 0)

    def _send(self, value: Any, rank: int) -> None:
        content = torch.frombuffer(bytearray(encoded(value)), dtype=torch.uint8)
        dist.send(torch.tensor(len(content)), rank, self._line)
        dist.send(content, rank, self._line)

    def _receive(self, rank: int) -> Any:
        dist.recv(size := torch.tensor(0), rank, self._line)
        dist.recv(content := torch.empty(int(size), dtype=torch.uint8), rank, self._line)
        return json.loads(content.numpy().tobytes())


@functools.cache
def _joined() -> list[Launched]:
    return []


def join(device: str, seconds: float) -> Launched:
    """Returns on the first rank only. The others work for it until its process ends."""
    if not (teams := _joined()):  # torch has one group for a process
        teams.append(Launched(device, seconds))
        if dist.get_rank():
            teams[0].follow()
        atexit.register(teams[0].dismiss)
    return teams[0]
