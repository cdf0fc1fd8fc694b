"""A vLLM or SGLang server as a process of ours, from the engine's own environment."""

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
from pathlib import Path

import httpx2
import psutil

from stemloop.backends.engines import commands
from stemloop.errors import InputError, StemloopError, first_line
from stemloop.model.config import BackendConfig
from stemloop.utils.secrets import HIDDEN, scrub

# The shell becomes the server, and leaves behind a reader of our pipe. The pipe closes however
# this process ends, and the reader then kills the server's whole process group.
TETHER = 'exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
GRACE = 10  # seconds for a server to end by itself
TAIL = 30  # lines of the log in an error


class Server:
    """`lora_rank` is the adapter's, trained or not; 0 to train full weights; else None.

    `gpus` count among the visible devices. The server's output is added to `log`.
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
        arguments = commands.arguments(config, model, lora_rank, self._key)
        self._command = [commands.interpreter(config), *arguments]
        self._variables = commands.variables(config, lora_rank, gpus, self._key)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> str:
        """The URL, once the server is healthy. Its password is the key: `scrub` it for display."""
        self.close()
        port = _free_port(self.host)
        address = f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
        if self.log:
            with suppress(OSError):  # an evaluation's folder need not be on this node
                self.log.parent.mkdir(parents=True, exist_ok=True)
        self._process = process = subprocess.Popen(
            ["/bin/sh", "-c", TETHER, "sh", *self._command, "--host", self.host, f"--port={port}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._variables,
            start_new_session=True,
        )
        tail: deque[str] = deque(maxlen=TAIL)
        reader = threading.Thread(target=self._record, args=(process.stdout, tail), daemon=True)
        reader.start()
        try:
            trouble = self._wait(process, f"http://{address}/health")
        except BaseException:
            self.close()
            raise
        if trouble:
            self.close()
            reader.join(GRACE)
            where = f"The end of {self.log}" if self.log else "Its last lines"
            said = "".join(tail.copy()).rstrip() or "(nothing)"
            raise StemloopError(f"the {self.config.engine} server {trouble}. {where}:\n{said}")
        return f"http://stemloop:{self._key}@{address}"

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        family: list[psutil.Process] = []
        if process.poll() is None:
            with suppress(psutil.Error):
                family = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family:  # any that left the group
            with suppress(psutil.Error):
                member.kill()
        process.wait()
        if process.stdin:
            process.stdin.close()

    def _wait(self, process: subprocess.Popen[bytes], url: str) -> str | None:
        """What went wrong, if the server does not become healthy."""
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

    def _record(self, output: Iterable[bytes], tail: deque[str]) -> None:
        """Servers print their arguments, the key among them."""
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
