"""How every command prints its result or its error."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer

from stemloop.errors import StemloopError
from stemloop.utils.console import escape_controls
from stemloop.utils.secrets import scrub

REJECTED, INCONCLUSIVE = 3, 4  # the exit codes of a check that says no, or can't tell
Show = Callable[[Any, str], None]  # takes the result for --json, and the same as text
Rows = Sequence[Sequence[str]]


@contextmanager
def output(as_json: bool) -> Iterator[Show]:
    """Yield the function that prints the result, and turn an error into a message and exit code.

    Anything else that is printed meanwhile, as by a user's reward, goes to standard error.
    """
    stdout = sys.stdout

    def show(result: Any, text: str) -> None:
        line = json.dumps(result) if as_json else escape_controls(text)
        encoding = getattr(stdout, "encoding", None) or "utf-8"
        print(line.encode(encoding, "replace").decode(encoding), file=stdout, flush=True)

    try:
        with redirect_stdout(sys.stderr):
            yield show
    except (StemloopError, OSError, KeyboardInterrupt) as error:
        stopped = isinstance(error, KeyboardInterrupt)
        message = "stopped; repeat the command to go on" if stopped else str(error)
        message = escape_controls(scrub(message))
        print(message if stopped else f"error: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message}))
        raise typer.Exit(getattr(error, "exit_code", 130 if stopped else 1)) from error


def plain_table(rows: Rows, align: Callable[[str, int], str] = str.ljust) -> str:
    """Never wrapped or cut, so that a path can be copied. `align` is for columns but the first."""
    cells = [[cell.replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(align, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def wrapped_table(header: Sequence[str], rows: Rows, right: bool = False, leading: int = 0) -> str:
    """Wrapped to the terminal's width, with `leading` blank lines between its rows."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(name, justify="right" if right else "left") for name in header[1:])
    table = Table(header[0], *columns, box=box.SIMPLE_HEAD, leading=leading, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(color_system=None, width=min(Console().width, 120))
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
