"""Ranks that are children of this process. Run as a module, it is one of them."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from stemloop.backends.fsdp.rpc import Team, encoded
from stemloop.errors import RankLost
from stemloop.model.config import BackendConfig
from stemloop.records import Json
from stemloop.workers.errors import capture_errors, unwrap

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Spawned(Team):
    def __init__(self, config: BackendConfig) -> None:
        self.size, self._folder = config.workers, tempfile.TemporaryDirectory(prefix="stemloop-")
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        threads = max((os.cpu_count() or 1) // self.size, 1)
        defaults = {"OMP_NUM_THREADS": str(threads), "NCCL_SOCKET_IFNAME": LOOPBACK}
        variables = defaults | dict(os.environ) | {"GLOO_SOCKET_IFNAME": LOOPBACK}
        meeting = {"init_method": f"file://{self._folder.name}/meeting", "world_size": self.size}
        for rank in range(self.size):
            ours, theirs = Pipe()
            start = {"device": config.device, "gpu": rank, "seconds": config.timeout, "rank": rank}
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            with theirs:
                process = subprocess.Popen(
                    [*command, json.dumps(start | meeting)],
                    env=variables,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    start_new_session=True,  # Ctrl-C is the driver's, which saves a checkpoint
                )
            self.processes.append(process)
            self._pipes.append(ours)

    def _call(self, order: str, arguments: Sequence[Json]) -> list[Any]:
        results: dict[Any, Any] = {}
        pipe: Any
        try:
            for pipe, own in zip(self._pipes, arguments, strict=True):
                pipe.send_bytes(encoded([order, own]))
            while len(results) < self.size:
                for pipe in wait(self._pipes):
                    results[pipe] = unwrap(json.loads(pipe.recv_bytes()))
        except (EOFError, OSError) as error:
            rank = self._pipes.index(pipe)
            code = self.processes[rank].wait()
            raise RankLost(f"learner rank {rank} ended with exit code {code}") from error
        return [results[pipe] for pipe in self._pipes]

    def close(self) -> None:
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        self._folder.cleanup()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    from stemloop.backends.fsdp.worker import Rank

    pipe = Connection(int(sys.argv[1]))
    joined = capture_errors(lambda: Rank(**json.loads(sys.argv[2])))
    try:
        while True:
            order = json.loads(pipe.recv_bytes())
            pipe.send_bytes(encoded(joined["result"].do(*order) if "result" in joined else joined))
    except (EOFError, OSError):
        os._exit(1)


if __name__ == "__main__":
    main()
