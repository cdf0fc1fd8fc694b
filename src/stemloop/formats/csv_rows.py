"""Splitting CSV text into rows, so that a misplaced quote costs only its own row."""

import csv
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

ROWS_TO_RECOVER = 3  # so many whole rows after a misplaced quote show that its row has ended


class CsvRow(NamedTuple):
    """One row of the file: `lines[start:end]`."""

    start: int
    end: int
    cells: list[str]
    error: str = ""


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class Splitter:
    def __init__(self, text: str, delimiter: str) -> None:
        self.lines, self.delimiter = text.split("\n"), delimiter
        self.columns = 0  # to be set once the header has been read
        inside = f"[^{re.escape(self.delimiter)}]"
        self.quote = re.compile(f'(?P<opens>(?<!{inside})"(?={inside}))|"(?!{inside})')

    def rows(self) -> Iterator[CsvRow]:
        start = 0
        while (first := start) < len(self.lines):
            rest = (self.lines[n] + "\n" for n in range(first, len(self.lines)))
            reader = csv.reader(rest, delimiter=self.delimiter, strict=True)
            try:
                for cells in reader:
                    yield CsvRow(start, first + reader.line_num, cells)
                    start = first + reader.line_num
            except csv.Error:
                end = self._end_of_misquoted(start)
                yield from self._misquoted(start, end)
                start = end

    def _quotes(self, n: int) -> list[bool]:
        """For each quote at the edge of a cell on this line, whether it opens the cell."""
        return [bool(m["opens"]) for m in self.quote.finditer(self.lines[n].replace('""', ""))]

    def _is_short(self, n: int) -> bool:
        """Whether a line has fewer cells than the header, even with its quotes ignored."""
        return self.lines[n].count(self.delimiter) + 1 < self.columns

    def _may_be_row(self, n: int) -> bool:
        return not self._is_short(n) and self._quotes(n)[:1] != [False]

    def _end_of_misquoted(self, start: int) -> int:
        """A cell may hold line breaks, and what follows one must not be taken for a new row."""
        is_open = self._quotes(start)[-1:] != [False]
        lacks_cells = is_open and self._is_short(start)
        end, whole_rows = start + 1, 0
        for n in range(start + 1, len(self.lines)):
            quotes, in_doubt = self._quotes(n), whole_rows < ROWS_TO_RECOVER
            # Text before an opening quote may be the end of the cell that was left open.
            goes_on = is_open and not whole_rows and (lacks_cells or end > start + 1)
            starts_row = quotes[:1] == [True] and (self.lines[n][0] == '"' or not goes_on)
            if starts_row or not (is_open or in_doubt):
                break
            if not self.lines[n].strip():
                continue
            misfit = not self._fits(self.lines[n].split(self.delimiter))
            if quotes or (is_open and in_doubt and (misfit or lacks_cells)):
                end, whole_rows, lacks_cells = n + 1, 0, False
                is_open = quotes[-1] if quotes else True
            else:
                whole_rows += 1
        return end

    def rejoined(self, rows: list[CsvRow]) -> list[CsvRow]:
        """Without its opening quote, a cell of several lines parses as rows that don't fit."""
        kept: list[CsvRow] = []
        for row in rows:
            start = row.start
            has_odd_quote = row.cells and self.lines[start].count('"') % 2
            if has_odd_quote and self._quotes(start)[:1] == [False]:
                while kept and kept[-1].cells and not self._fits(kept[-1].cells):
                    start = kept.pop().start
                if start == row.start and len(row.cells) < self.columns and kept:
                    start = kept.pop().start
            kept += self._misquoted(start, row.end) if start < row.start else [row]
        return kept

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.columns and not filled(cells[self.columns :])

    def _misquoted(self, start: int, end: int) -> Iterator[CsvRow]:
        """A line that could be a row of its own is counted as one, so that no loss is hidden."""
        cause = 'not valid CSV: a quote has no partner, or is inside a cell and not written as ""'
        own = [n for n in range(start + 1, end) if self._may_be_row(n)]
        for first, after in pairwise([start, *own, end]):
            yield CsvRow(first, after, [], cause)
            cause = f"may be part of line {start + 1}, whose quotes are not valid CSV"
