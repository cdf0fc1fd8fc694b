"""Printing a command's result, as JSON or as text and tables."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TextIO

from stemloop.records import Json
from stemloop.utils.console import escape_controls

REJECTED, INCONCLUSIVE = 3, 4  # the exit codes of a check that says no, or can't tell
Rows = Sequence[Sequence[str]]


class Output(NamedTuple):
    """What a command returns: its result for --json, and the same as text."""

    result: Json
    text: str
    exit_code: int = 0


@dataclass(frozen=True)
class Printer:
    as_json: bool
    stdout: TextIO

    def show(self, result: Json, text: str) -> None:
        line = json.dumps(result) if self.as_json else escape_controls(text)
        encoding = getattr(self.stdout, "encoding", None) or "utf-8"
        print(line.encode(encoding, "replace").decode(encoding), file=self.stdout, flush=True)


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
