"""The command that shows run folders in a browser."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

import stemloop
from stemloop.cli.common import AsJson, option, output


def dashboard(
    folder: Annotated[
        str, typer.Argument(help="A run, a folder of runs, or a trace file.", metavar="DIR")
    ] = "runs",
    port: Annotated[int, option("On loopback. Default 8501; 0 takes any free one.")] = 8501,
    as_json: AsJson = False,
) -> None:
    """Watch runs train, and read their rollouts, evaluations and lineage, in a browser."""
    stdout = sys.stdout
    with output(as_json) as show, suppress(KeyboardInterrupt):

        def ready(url: str) -> None:
            show({"url": url}, f"the dashboard is at {url} (Ctrl-C stops it)")
            stdout.flush()

        stemloop.dashboard(folder, port, on_ready=ready)


COMMANDS: dict[str, Callable[..., None]] = {"dashboard": dashboard}
