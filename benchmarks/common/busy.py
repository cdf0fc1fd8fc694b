"""Another program that takes one core, as on any laptop."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def busy_core(pause: Callable) -> Iterator[Callable]:
    """Keeps a core busy during this side's turns. Gives the `pause` to use in their place."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"  # ends with us
    with ExitStack() as running:

        def start() -> None:
            process = running.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            running.callback(process.kill)

        def idle_pause(*_: object) -> None:
            running.close()
            pause()
            start()

        start()
        yield idle_pause
