"""Finding numbers in a pasted table that only their column's heading shows to be private."""

import csv
from collections.abc import Iterator
from contextlib import suppress

from stemloop.data.curate.pii.detect import PiiMatch, find_contacts, is_cue, may_hold_cue
from stemloop.data.curate.text_cache import TextCache

DELIMITERS = ",;\t|"


@TextCache  # system prompts recur
def find_in_columns(text: str) -> list[PiiMatch]:
    return list(_in_columns(text))


def _in_columns(text: str) -> Iterator[PiiMatch]:
    """Columns count from the right, since a sentence may come before the first heading."""
    delimiter, width, headings = "", 0, dict[int, str]()
    for line in text.splitlines():
        if headings:
            cells = _cells(line, delimiter)
            for i, heading in headings.items():
                yield from find_contacts(f"{heading}: {cells[i]}") if i < len(cells) else ()
            if len(cells) == width:
                continue
        if (
            may_hold_cue(line.replace('"', ""))
            and (likely := max(DELIMITERS, key=line.count)) in line
        ):
            cells = _cells(line, likely)
            if marked := {i: cell for i, cell in enumerate(cells) if is_cue(cell)}:
                delimiter, width, headings = likely, len(cells), marked


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # a cell of over 128 kB
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))][::-1]
    return []
