"""Reading users' data files into rows that remember where they came from."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stemloop.chat.calls import depth
from stemloop.errors import InputError, first_line
from stemloop.records import Json
from stemloop.store import arrow
from stemloop.store.stream import finite

MAX_FILE_BYTES = 2**30
MAX_DEPTH = 64
HEADINGS = {"messages", "prompt", "question", "problem", "reply", "completion", "response"}
HEADINGS |= {"instruction", "conversations"}
TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def plain_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


@dataclass(frozen=True)
class Row:
    number: int  # from 0, not counting blank rows
    where: str
    fields: Json

    def get(self, *names: str) -> Any:
        """The first of these fields that has a value, whatever the case of its name."""
        for name in names:
            for key, value in self.fields.items():
                if (key == name or plain_name(key) == name) and value is not None and value != "":
                    return value
        return None

    def has(self, name: str) -> bool:
        return name in map(plain_name, self.fields)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a ValueError as a fault of this row."""
        try:
            yield
        except ValueError as error:
            raise InputError(f"{self.where}: {error}") from error


def read_rows(source: str) -> list[Row]:
    rows: list[Row] = []
    for place, fields in _records(source):
        where = f"{source}, {place}"
        if not isinstance(fields, dict):
            raise InputError(f"{where}: a row must be an object, not {type(fields).__name__}")
        if depth(fields) > MAX_DEPTH:
            raise InputError(f"{where}: nested more than {MAX_DEPTH} levels deep")
        # {"reply": ""} is an empty reply, but a row of empty cells is a blank row.
        if list(fields.values()) == [""] or any(v not in (None, "") for v in fields.values()):
            rows.append(Row(len(rows), where, fields))
    if not rows:
        raise InputError(f"{source} has no rows")
    return rows


def _records(source: str) -> Iterator[tuple[str, Any]]:
    if source.startswith("hf:"):
        return arrow.hub_rows(source)
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir():
        raise InputError(f"{source} is a folder; name a file, or hf:{source} for a data set")
    if suffix == ".parquet":
        return arrow.parquet_rows(source, read_bytes(path))
    text = read_text(path) if suffix in TEXT_FORMATS or suffix in ("", ".txt") else None
    if text is None:
        raise InputError(f"{source}: can't read {suffix} files; use JSONL, JSON, CSV or Parquet")
    return _table(source, text) if suffix in (".csv", ".tsv") else _json(source, text)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    too_big = InputError(f"{path} holds more than {limit // 2**20} MB, the limit; split it")
    try:
        if path.stat().st_size > limit:
            raise too_big
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            content = io.BytesIO()
            while chunk := stream.read(2**24):
                if content.write(chunk) and content.tell() > limit:
                    raise too_big
            return content.getvalue()
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"can't read {path}: {cause}") from error


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    content = read_bytes(path, limit)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json(source: str, text: str) -> Iterator[tuple[str, Any]]:
    """Objects one after another, a list of them, or one object that wraps such a list."""
    values = list(_json_values(source, text))
    if len(values) == 1:
        whole = unwrapped(values[0][1])
        if isinstance(whole, list):
            values = [(f"item {i}", item) for i, item in enumerate(whole, 1)]
    return iter(values)


def unwrapped(value: Any) -> Any:
    """The rows of an object that only wraps a list of them, or else the value itself."""
    if not isinstance(value, dict) or {"prompt", "messages"} & set(value):
        return value
    inner = next((value[key] for key in ("data", "rows", "tasks") if key in value), None)
    return inner if isinstance(inner, list) else value


def _json_values(source: str, text: str) -> Iterator[tuple[str, Any]]:
    # NaN is how pandas writes a missing value.
    decoder = json.JSONDecoder(parse_constant=lambda _: None, parse_float=finite)
    content = re.compile(r"[^\s\ufeff\x1a]")
    line, counted, end = 1, 0, 0
    while found := content.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            # A line that is cut short fails only where the next one starts.
            cut = error.colno == 1 and error.lineno == line + 1
            at = f"line {line}" if cut else f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{source}, {at}: not valid JSON: {error.msg}") from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{source}, line {line}: a value is too deep or too long") from error
        yield f"line {line}", value


def _table(source: str, text: str) -> Iterator[tuple[str, Json]]:
    csv.field_size_limit(MAX_FILE_BYTES)
    named = re.match(r'"?sep=(.)"?\n', text)
    text = "\n" + text[named.end() :] if named else text
    delimiter, header_at = _layout(text[:200_000], named[1] if named else ",;\t|")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for index, cells in enumerate(reader):
            if index == header_at:
                header = [plain_name(cell) for cell in cells]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{source}, line {line}: two columns are named {twice[0]!r}")
            elif header and _filled(cells) and [plain_name(cell) for cell in cells] != header:
                if _filled(cells[len(header) :]):
                    raise InputError(
                        f"{source}, line {line}: {len(cells)} cells under {len(header)} headings; "
                        f"put quotes around text that contains {delimiter!r}"
                    )
                pairs = zip(header, cells + [""] * len(header), strict=False)
                yield f"line {line}", {name: cell.strip() or None for name, cell in pairs if name}
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: not valid CSV: {error}") from error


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
