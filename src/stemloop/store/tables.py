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

from stemloop.errors import InputError
from stemloop.records import Json

HEADINGS = {"messages", "prompt", "question", "problem", "reply", "completion", "response"}
HEADINGS |= {"instruction", "conversations"}
NESTED = {"messages", "conversations", "history", "tools", "tool_calls", "expected_calls"}
NESTED |= {"choices", "options", "scores"}
LONGEST_LITERAL = 2**20
_PYTHON_QUOTE = re.compile(r"[\[{,] ?'")
_PRINTED_CHAT = re.compile(r"\[\{'(role|content)': ")


def plain_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


class Table:
    def __init__(self, source: str, text: str) -> None:
        csv.field_size_limit(max(len(text), csv.field_size_limit()))
        named = re.match(r'"?sep=(.)"?\n', text)
        self.source, self.text = source, "\n" + text[named.end() :] if named else text
        delimiters = named[1] if named else ",;\t|"
        self.delimiter, self.header_at = _layout(self.text[:200_000], delimiters)

    def __iter__(self) -> Iterator[tuple[str, Json]]:
        (line, cells), *below = list(self._records())[self.header_at :] or [(1, [])]
        header = [plain_name(cell) for cell in cells]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{self.source}, line {line}: two columns are named {twice[0]!r}")
        rows = [(n, row) for n, row in below if _filled(row) and [*map(plain_name, row)] != header]
        # Some programs end every row with a delimiter.
        width = max(len(header), median_low([len(cells) for _, cells in rows] or [0]))
        for line, cells in rows:
            may_have_shifted = len(cells) > width and cells[len(header) - 1].strip()
            if may_have_shifted or _filled(cells[len(header) :]):
                raise InputError(
                    f"{self.source}, line {line}: {len(cells)} cells under {len(header)} headings; "
                    f"put quotes around text that contains {self.delimiter!r}"
                )
            pairs = zip(header, cells + [""] * len(header), strict=False)
            yield f"line {line}", {name: _value(name, cell.strip()) for name, cell in pairs if name}

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        reader, line = csv.reader(io.StringIO(self.text), delimiter=self.delimiter, strict=True), 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.source}, line {line}: not valid CSV: {error}") from error


def _value(name: str, cell: str) -> str | None:
    """pandas writes a list or a dict as Python prints it, which is turned into JSON."""
    nested = cell.startswith(("[", "{")) and (name in NESTED or _PRINTED_CHAT.match(cell))
    if nested and _PYTHON_QUOTE.search(cell, 0, 500) and len(cell) <= LONGEST_LITERAL:
        faults = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
        with suppress(*faults), warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(cell)
            # NumPy prints no commas, and Python would join its texts into one.
            if repr(value).replace(" ", "") == cell.replace(" ", ""):
                return json.dumps(value, ensure_ascii=False)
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
