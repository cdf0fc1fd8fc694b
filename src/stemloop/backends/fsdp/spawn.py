"""FSDP ranks as child processes, each reached over a socket. Each child runs this module."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from stemloop.backends.fsdp.worker_group import WorkerGroup
from stemloop.errors import RankLost
from stemloop.model.config import BackendConfig
from stemloop.workers.errors import WorkerFailure, capture_errors
from stemloop.workers.transport import encode_reply

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class SpawnedGroup(WorkerGroup):
    def __init__(self, config: BackendConfig) -> None:
        self.size, self._folder = config.workers, tempfile.TemporaryDirectory(prefix="stemloop-")
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        threads = max((os.cpu_count() or 1) // self.size, 1)
        defaults = {"OMP_NUM_THREADS": str(threads), "NCCL_SOCKET_IFNAME": LOOPBACK}
        env = defaults | dict(os.environ) | {"GLOO_SOCKET_IFNAME": LOOPBACK}
        options = {"device": config.device, "timeout": config.timeout, "world_size": self.size}
        options["init_method"] = f"file://{self._folder.name}/rendezvous"
        for rank in range(self.size):
            pipe, child_pipe = Pipe()
            command = [sys.executable, "-P", "-m", __name__, str(child_pipe.fileno())]
            with child_pipe:
                process = subprocess.Popen(
                    [*command, json.dumps(options | {"gpu": rank, "rank": rank})],
                    env=env,
                    pass_fds=[child_pipe.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    start_new_session=True,  # only the driver gets Ctrl-C; it saves a checkpoint
                )
            self.processes.append(process)
            self._pipes.append(pipe)

    def _exchange(self, payloads: list[bytes]) -> Iterator[tuple[int, bytes]]:
        pipe: Any
        try:
            for pipe, payload in zip(self._pipes, payloads, strict=True):
                pipe.send_bytes(payload)
            for _ in payloads:
                pipe = wait(self._pipes)[0]
                yield self._pipes.index(pipe), pipe.recv_bytes()
        except (EOFError, OSError) as error:
            rank = self._pipes.index(pipe)
            code = self.processes[rank].wait()
            raise RankLost(f"learner rank {rank} ended with exit code {code}") from error

    def close(self) -> None:
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        self._folder.cleanup()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    from stemloop.backends.fsdp.worker import RankWorker

    pipe = Connection(int(sys.argv[1]))
    worker = capture_errors(lambda: RankWorker(**json.loads(sys.argv[2])))
    try:
        while payload := pipe.recv_bytes():
            if isinstance(worker, WorkerFailure):
                pipe.send_bytes(encode_reply(worker))
            else:
                pipe.send_bytes(worker.handle_bytes(payload))
    except (EOFError, OSError):
        os._exit(1)


if __name__ == "__main__":
    main()
