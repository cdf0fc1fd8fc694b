"""The rows of a CSV file, as spreadsheets and pandas write it."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from stemloop.errors import InputError
from stemloop.store.json_text import loads
from stemloop.store.stream import BAD_BYTE, NOT_UTF8, Record, broken

HEADINGS = {"messages", "prompt", "question", "problem", "reply", "completion", "response"}
HEADINGS |= {"instruction", "conversations"}
NESTED = {"messages", "conversations", "history", "tools", "tool_calls", "expected_calls"}
NESTED |= {"choices", "options", "scores"}
LONGEST_LITERAL = 2**20
ROWS_TO_RECOVER = 3  # so many whole rows after a misplaced quote show that its row has ended
_PYTHON_QUOTE = re.compile(r"[\[{,] ?'")
_PRINTED_CHAT = re.compile(r"\[\{'(role|content)': ")


def plain_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


class _Lines(NamedTuple):
    """One row of the file: `lines[start:end]`."""

    start: int
    end: int
    cells: list[str]
    error: str = ""


class Table:
    """Gives a record for each row. A bad row comes with its error, and the rest are still read."""

    def __init__(self, source: str, text: str) -> None:
        csv.field_size_limit(max(len(text) + 1, csv.field_size_limit()))
        named = re.match(r'"?sep=(.)"?\n', text)
        text = "\n" + text[named.end() :] if named else text
        self.source, self.lines = source, text.split("\n")
        self.delimiter, self.header_at = _layout(text[:200_000], named[1] if named else ",;\t|")
        inside = f"[^{re.escape(self.delimiter)}]"
        self.quote = re.compile(f'(?P<opens>(?<!{inside})"(?={inside}))|"(?!{inside})')
        self.header: list[str] = []

    def __iter__(self) -> Iterator[Record]:
        found = self._rows()
        for _ in range(self.header_at + 1):
            top = next(found, _Lines(0, 0, []))
            if top.error:
                raise InputError(f"{self._where(top)}: {top.error}")
        self.header = header = [plain_name(cell) for cell in top.cells]
        if BAD_BYTE.search("".join(header)):
            raise InputError(f"{self._where(top)}: {NOT_UTF8}")
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{self._where(top)}: two columns are named {twice[0]!r}")
        rows = [r for r in found if r.error or (_filled(r.cells) and not self._is_header(r.cells))]
        # Some programs end every row with a delimiter.
        width = max(len(header), median_low([len(r.cells) for r in rows if r.cells] or [0]))
        for row in rows:
            text = "\n".join(self.lines[row.start : row.end])
            if error := row.error or self._fault(row.cells, text, width):
                yield broken(self._where(row), error, text)
                continue
            pairs = zip(header, row.cells + [""] * len(header), strict=False)
            fields = {name: _value(name, cell.strip()) for name, cell in pairs if name}
            if any(fields.values()):
                yield Record(self._where(row), fields, delimiter=self.delimiter)

    def _where(self, row: _Lines) -> str:
        return f"{self.source}, line {row.start + 1}"

    def _is_header(self, cells: list[str]) -> bool:
        pairs = zip(map(plain_name, cells), self.header, strict=True)
        return len(cells) == len(self.header) and all(cell == name for cell, name in pairs)

    def _fault(self, cells: list[str], text: str, width: int) -> str:
        headings = len(self.header)
        if (len(cells) > width and cells[headings - 1].strip()) or _filled(cells[headings:]):
            return (
                f"{len(cells)} cells under {headings} headings; "
                f"put quotes around text that contains {self.delimiter!r}"
            )
        return NOT_UTF8 if not text.isascii() and BAD_BYTE.search(text) else ""

    def _rows(self) -> Iterator[_Lines]:
        start = 0
        while (first := start) < len(self.lines):
            rest = (self.lines[n] + "\n" for n in range(first, len(self.lines)))
            reader = csv.reader(rest, delimiter=self.delimiter, strict=True)
            try:
                for cells in reader:
                    yield _Lines(start, first + reader.line_num, cells)
                    start = first + reader.line_num
            except csv.Error:
                end = self._end_of_misquoted(start)
                yield from self._misquoted(start, end)
                start = end

    def _quotes(self, n: int) -> list[bool]:
        """For each quote at the edge of a cell on this line, whether it opens the cell."""
        return [bool(m["opens"]) for m in self.quote.finditer(self.lines[n].replace('""', ""))]

    def _spare_cells(self, n: int) -> int:
        """How many more cells than the header a line has, if its quotes are ignored."""
        return self.lines[n].count(self.delimiter) + 1 - len(self.header)

    def _end_of_misquoted(self, start: int) -> int:
        """A cell may hold line breaks, and what follows one must not be taken for a new row."""
        is_open = self._quotes(start)[-1:] != [False]
        lacks_cells = is_open and self._spare_cells(start) < 0
        end, whole_rows = start + 1, 0
        for n in range(start + 1, len(self.lines)):
            quotes, in_doubt = self._quotes(n), whole_rows < ROWS_TO_RECOVER
            if quotes[:1] == [True] or not (is_open or in_doubt):
                break
            if not self.lines[n].strip():
                continue
            spare = self._spare_cells(n)
            misfit = spare < 0 or _filled(self.lines[n].split(self.delimiter)[len(self.header) :])
            if quotes or (is_open and in_doubt and (misfit or lacks_cells)):
                end, whole_rows, lacks_cells = n + 1, 0, False
                is_open = quotes[-1] if quotes else True
            else:
                whole_rows += 1
        return end

    def _misquoted(self, start: int, end: int) -> Iterator[_Lines]:
        """A line that could be a row of its own is counted as one, so that no loss is hidden."""
        cause = 'not valid CSV: a quote is not closed, or is inside a cell and not written as ""'
        own = [n for n in range(start + 1, end) if self._spare_cells(n) >= 0]
        for first, after in pairwise([start, *(n for n in own if not self._quotes(n)), end]):
            yield _Lines(first, after, [], cause)
            cause = f"may be part of line {start + 1}, whose quotes are not valid CSV"


def _value(name: str, cell: str) -> str | None:
    """pandas writes a list or a dict as Python prints it, which is turned into JSON."""
    nested = cell.startswith(("[", "{")) and (name in NESTED or _PRINTED_CHAT.match(cell))
    if nested and _PYTHON_QUOTE.search(cell, 0, 500) and len(cell) <= LONGEST_LITERAL:
        faults = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
        with suppress(*faults), warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(cell)
            # NumPy prints no commas, and Python would join its texts into one.
            if repr(value).replace(" ", "") == cell.replace(" ", ""):
                return json.dumps(loads(json.dumps(value)), ensure_ascii=False)
    return cell or None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _layout(sample: str, delimiters: str) -> tuple[str, int]:
    """The delimiter, and which record is the header. Rows above it are titles."""
    readings = [(False, 0, 0, delimiters[0])]
    for delimiter in delimiters:
        records = list(csv.reader(io.StringIO(sample), delimiter=delimiter))[:50]
        for index, cells in enumerate(records[:20]):
            known = not HEADINGS.isdisjoint(map(plain_name, cells))
            below = sorted(_filled(row) for row in records[index + 1 :] if _filled(row))
            # Failing a known name, a header spans the columns that most rows below it use.
            if known or _filled(cells) >= (below[len(below) // 2] if below else 1):
                readings.append((known, _filled(cells), -index, delimiter))
    _, _, index, delimiter = max(readings, key=lambda reading: reading[:3])
    return delimiter, -index
