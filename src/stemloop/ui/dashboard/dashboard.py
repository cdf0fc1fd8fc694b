"""`dashboard`: start the dashboard's server process, by itself or for a training run."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile

from rich.console import Console

from stemloop.errors import InputError, StemloopError, require
from stemloop.utils.console import show_progress

log = logging.getLogger("stemloop")

PORT = 8501


def dashboard(
    folder: str | os.PathLike[str] = "runs",
    port: int = PORT,
    *,
    on_ready: Callable[[str], object] | None = None,
) -> None:
    """Serve a dashboard of the runs and evaluations below `folder` on 127.0.0.1, until Ctrl-C.

    Port 0 picks a free port. `on_ready` is called with the URL, which holds a secret token.
    """
    path = Path(folder).expanduser()
    if not path.exists():
        raise InputError(f"{folder}: no such folder")
    if not isinstance(port, int) or not 0 <= port <= 65535:
        raise InputError(f"port must be a whole number from 0 to 65535, not {port!r}")
    check_dashboard()
    with _run_server(path, [port]) as (process, url), ExitStack() as stack:
        if on_ready:
            on_ready(url)
        else:
            with show_progress():
                stack.enter_context(_announce_url(url))
        if code := process.wait():
            raise StemloopError(f"the dashboard ended with code {code}")


def check_dashboard() -> None:
    """Raise InputError if the `dashboard` extra is not installed."""
    if find_spec("streamlit") is None:  # importing it takes a second
        require("streamlit", "dashboard", "the dashboard")


@contextmanager
def background_dashboard(run_folder: str | os.PathLike[str]) -> Iterator[str | None]:
    """Serve a run's dashboard during the block, and yield its URL. A failure only warns."""
    with ExitStack() as stack:
        url = None
        try:
            check_dashboard()
            ports = [*range(PORT, PORT + 20), 0]
            _, url = stack.enter_context(_run_server(Path(run_folder), ports))
            stack.enter_context(_announce_url(url))
        except (StemloopError, OSError) as error:
            log.warning("going on without the dashboard: %s", error)
        yield url


@contextmanager
def _announce_url(url: str) -> Iterator[None]:
    """Show the URL to the user, and keep its token out of logs, which others may read."""
    console = Console(stderr=True)  # its file is the real stderr, even under a progress display
    if console.file.isatty() or console.is_jupyter:
        print(f"the dashboard is at {url}", file=sys.stderr, flush=True)
        yield
        return
    with NamedTemporaryFile("w", prefix="stemloop-dashboard-", suffix=".txt") as file:  # mode 0600
        print(url, file=file, flush=True)
        log.info("the dashboard's URL is in %s, which only you can read", file.name)
        yield


@contextmanager
def _run_server(folder: Path, ports: list[int]) -> Iterator[tuple["subprocess.Popen[str]", str]]:
    # -P keeps a streamlit.py in the working folder from being imported.
    command = [sys.executable, "-P", "-m", "stemloop.ui.dashboard.server", str(os.getpid())]
    with subprocess.Popen(
        [*command, os.path.abspath(folder), *map(str, ports)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # so that Ctrl-C reaches only this process
    ) as process:
        try:
            assert process.stdout
            answer = process.stdout.readline().strip()
            if not answer:
                raise StemloopError("the dashboard's process did not start")
            if not answer.startswith("http://"):
                raise InputError(f"can't use port {ports[0]}: {answer}; choose another --port")
            yield process, answer
        finally:
            process.kill()  # it writes nothing, so it has nothing to finish
