"""Starting and stopping a vLLM or SGLang server, from the engine's own Python environment."""

import os
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import httpx2
import psutil

from stemloop.backends.engines import commands
from stemloop.errors import InputError, StemloopError, first_line
from stemloop.model.config import BackendConfig
from stemloop.utils.secrets import HIDDEN, scrub

# A shell script that runs the server, and a watchdog that reads our pipe. The pipe closes however
# this process ends, and the watchdog then kills the server's whole process group.
WATCHDOG = 'exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
SHUTDOWN_SECONDS = 10  # for a server to exit before it is killed
TAIL_LINES = 30  # of the log, quoted in an error


class Server(Protocol):
    def start(self) -> str:
        """Start or restart the server, and return its URL."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class AttachedServer:
    """A server that somebody else runs. If it dies, the run waits for them to start it again."""

    url: str

    def start(self) -> str:
        return self.url

    def close(self) -> None:
        pass


class ServerProcess:
    """A server that runs as a child of this process.

    `lora_rank` is the rank of the adapter to serve, 0 if full weights are trained, else None.
    `gpus` are indices among the visible devices. The server's output is appended to `log`.
    """

    def __init__(
        self,
        config: BackendConfig,
        model: str,
        lora_rank: int | None,
        gpus: Sequence[int] | None = None,
        host: str = "127.0.0.1",
        log: Path | None = None,
    ) -> None:
        self.config, self.host, self.log = config, host, log
        self._key = secrets.token_hex(24)
        arguments = commands.build_arguments(config, model, lora_rank, self._key)
        self._command = [commands.find_python(config), *arguments]
        self._env = commands.build_env(config, lora_rank, gpus, self._key)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> str:
        """Return the URL once the server is healthy. It holds the key: `scrub` it for display."""
        self.close()
        port = _free_port(self.host)
        address = f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
        if self.log:
            with suppress(OSError):  # an evaluation's folder need not be on this node
                self.log.parent.mkdir(parents=True, exist_ok=True)
        command = [*self._command, "--host", self.host, f"--port={port}"]
        self._process = process = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._env,
            start_new_session=True,
        )
        tail: deque[str] = deque(maxlen=TAIL_LINES)
        reader = threading.Thread(
            target=self._copy_output, args=(process.stdout, tail), daemon=True
        )
        reader.start()
        try:
            problem = self._wait_until_healthy(process, f"http://{address}/health")
        except BaseException:
            self.close()
            raise
        if problem:
            self.close()
            reader.join(SHUTDOWN_SECONDS)
            where = f"The end of {self.log}" if self.log else "Its last lines"
            output = "".join(tail.copy()).rstrip() or "(nothing)"
            raise StemloopError(f"the {self.config.engine} server {problem}. {where}:\n{output}")
        return f"http://stemloop:{self._key}@{address}"

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        descendants: list[psutil.Process] = []
        if process.poll() is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in descendants:  # any that left the group
            with suppress(psutil.Error):
                member.kill()
        process.wait()
        if process.stdin:
            process.stdin.close()

    def _wait_until_healthy(self, process: subprocess.Popen[bytes], url: str) -> str | None:
        """Return what went wrong, or None once the server is healthy."""
        deadline = time.monotonic() + self.config.timeout
        with httpx2.Client(trust_env=False, timeout=min(30, self.config.timeout)) as client:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    if client.get(url).is_success:
                        return None
                if time.monotonic() > deadline:
                    return f"was not ready within backend.timeout ({self.config.timeout:g} s)"
                time.sleep(0.1)
        return f"ended with code {process.returncode} as it started"

    def _copy_output(self, output: Iterable[bytes], tail: deque[str]) -> None:
        """Hide the key, which servers print with their arguments."""
        for raw in output:
            tail.append(line := scrub(raw.decode(errors="replace").replace(self._key, HIDDEN)))
            if self.log:  # a full disk must not stop the reading, or the server would block
                with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
                    file.write(line)


def _free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        for _ in range(100):
            with socket.create_server((host, 0), family=family) as listener:
                port: int = listener.getsockname()[1]
            if port <= 55535:  # SGLang derives a second port by adding 10,000
                break
    except OSError as error:
        raise InputError(f"a server can't listen on {host}: {first_line(error)}") from error
    return port
