"""Comparing maths answers in a child process, which can be killed.

sympy can spend hours in one C call that no other thread can interrupt. The time limit counts CPU
time, so a busy machine does not change a grade.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

CPU_SECONDS = 3.0  # for one reply


class MathProcess:
    """The child process starts on first use and restarts after a timeout. It is thread-safe."""

    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        program = Path(__file__).with_name("equality.py")
        self._command = [sys.executable, "-P", str(program), str(cpu_seconds)]
        self._child: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def is_right(self, label: str, answers: list[str]) -> bool:
        """An answer that can't be worked out in time is wrong."""
        with self._lock:
            try:
                verdict = self._ask(json.dumps([label, answers]))
            except BaseException:  # interrupted: its late verdict must not go to the next reply
                self.close()
                raise
        if verdict is None:
            raise ValueError(f"math-verify can't read the label {label!r}")
        return verdict

    def _ask(self, request: str) -> bool | None:
        if self._child is None or self._child.poll() is not None:
            self.close()
            pipe = subprocess.PIPE
            # In a session of its own, so that Ctrl-C reaches only us. It exits when we do.
            self._child = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
            )
        assert self._child.stdin and self._child.stdout
        print(request, file=self._child.stdin, flush=True)
        if line := self._child.stdout.readline():
            verdict: bool | None = json.loads(line)
            return verdict
        if (code := self._child.wait()) != -signal.SIGPROF:
            raise RuntimeError(f"the process that compares answers exited with code {code}")
        return False

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()


@cache
def shared_process() -> MathProcess:
    process = MathProcess()
    atexit.register(process.close)
    return process
