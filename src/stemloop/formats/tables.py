"""The rows of a CSV file, as spreadsheets and pandas write it."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from statistics import median_low

from stemloop.chat.json_text import loads
from stemloop.errors import InputError
from stemloop.formats.csv_rows import CsvRow, Splitter, filled
from stemloop.formats.fields import normalize_name
from stemloop.formats.json_stream import BAD_BYTE, NOT_UTF8, Record, broken_record

HEADINGS = {"messages", "prompt", "question", "problem", "reply", "completion", "response"}
HEADINGS |= {"instruction", "conversations"}
NESTED = {"messages", "conversations", "history", "tools", "tool_calls", "expected_calls"}
NESTED |= {"choices", "options", "scores"}
LONGEST_LITERAL = 2**20
_PYTHON_QUOTE = re.compile(r"[\[{,] ?'")
_PRINTED_CHAT = re.compile(r"\[\{'(role|content)': ")


class Table:
    """Gives a record for each row. A bad row comes with its error, and the rest are still read."""

    def __init__(self, source: str, text: str) -> None:
        csv.field_size_limit(max(len(text) + 1, csv.field_size_limit()))
        named = re.match(r'"?sep=(.)"?\n', text)
        text = "\n" + text[named.end() :] if named else text
        self.source = source
        self.delimiter, self.header_at = _layout(text[:200_000], named[1] if named else ",;\t|")
        self.splitter = Splitter(text, self.delimiter)
        self.header: list[str] = []

    def __iter__(self) -> Iterator[Record]:
        found = self.splitter.rows()
        for _ in range(self.header_at + 1):
            top = next(found, CsvRow(0, 0, []))
            if top.error:
                raise InputError(f"{self._where(top)}: {top.error}")
        self.header = header = [normalize_name(cell) for cell in top.cells]
        if BAD_BYTE.search("".join(header)):
            raise InputError(f"{self._where(top)}: {NOT_UTF8}")
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{self._where(top)}: two columns are named {twice[0]!r}")
        self.splitter.columns = len(header)
        rows = [r for r in found if r.error or (filled(r.cells) and not self._is_header(r.cells))]
        # Some programs end every row with a delimiter, and some leave out empty last cells.
        usual = median_low([len(row.cells) for row in rows if row.cells] or [0])
        for row in self.splitter.rejoined(rows) if usual >= len(header) else rows:
            text = "\n".join(self.splitter.lines[row.start : row.end])
            if error := row.error or self._fault(row.cells, text, max(usual, len(header))):
                yield broken_record(self._where(row), error, text)
                continue
            pairs = zip(header, row.cells + [""] * len(header), strict=False)
            fields = {name: _value(name, cell.strip()) for name, cell in pairs if name}
            if any(fields.values()):
                yield Record(self._where(row), fields, delimiter=self.delimiter)

    def _where(self, row: CsvRow) -> str:
        return f"{self.source}, line {row.start + 1}"

    def _is_header(self, cells: list[str]) -> bool:
        pairs = zip(map(normalize_name, cells), self.header, strict=True)
        return len(cells) == len(self.header) and all(cell == name for cell, name in pairs)

    def _fault(self, cells: list[str], text: str, width: int) -> str:
        headings = len(self.header)
        if (len(cells) > width and cells[headings - 1].strip()) or filled(cells[headings:]):
            return (
                f"{len(cells)} cells under {headings} headings; "
                f"put quotes around text that contains {self.delimiter!r}"
            )
        return NOT_UTF8 if not text.isascii() and BAD_BYTE.search(text) else ""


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


def _layout(sample: str, delimiters: str) -> tuple[str, int]:
    """The delimiter, and which record is the header. Rows above it are titles."""
    readings = [(False, 0, 0, delimiters[0])]
    for delimiter in delimiters:
        records = list(csv.reader(io.StringIO(sample), delimiter=delimiter))[:50]
        for index, cells in enumerate(records[:20]):
            known = not HEADINGS.isdisjoint(map(normalize_name, cells))
            below = sorted(filled(row) for row in records[index + 1 :] if filled(row))
            # Failing a known name, a header spans the columns that most rows below it use.
            if known or filled(cells) >= (below[len(below) // 2] if below else 1):
                readings.append((known, filled(cells), -index, delimiter))
    _, _, index, delimiter = max(readings, key=lambda reading: reading[:3])
    return delimiter, -index
