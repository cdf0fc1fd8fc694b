"""Reading users' data files into rows that remember where they came from."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from stemloop.chat.calls import depth
from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.store import arrow
from stemloop.store.stream import finite, opened, reading
from stemloop.store.tables import Table, plain_name

MAX_FILE_BYTES = 2**30
IN_MEMORY = 2**26
MAX_DEPTH = 64
TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")


@dataclass(frozen=True)
class Row:
    number: int  # from 0, not counting blank rows
    where: str
    fields: Json
    delimiter: str | None = None  # of the table that it is from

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
    records = _records(source)
    delimiter = records.delimiter if isinstance(records, Table) else None
    for place, fields in records:
        where = f"{source}, {place}"
        if not isinstance(fields, dict):
            raise InputError(f"{where}: a row must be an object, not {type(fields).__name__}")
        if depth(fields) > MAX_DEPTH:
            raise InputError(f"{where}: nested more than {MAX_DEPTH} levels deep")
        # {"reply": ""} is an empty reply, but a row of empty cells is a blank row.
        if list(fields.values()) == [""] or any(v not in (None, "") for v in fields.values()):
            rows.append(Row(len(rows), where, fields, delimiter))
    if not rows:
        raise InputError(f"{source} has no rows")
    return rows


def _records(source: str) -> Iterable[tuple[str, Any]]:
    if source.startswith("hf:"):
        return arrow.hub_rows(source)
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir():
        raise InputError(f"{source} is a folder; name a file, or hf:{source} for a data set")
    if suffix == ".parquet":
        return arrow.parquet_rows(source, read_bytes(path), MAX_FILE_BYTES)
    text = read_text(path) if suffix in TEXT_FORMATS or suffix in ("", ".txt") else None
    if text is None:
        raise InputError(f"{source}: can't read {suffix} files; use JSONL, JSON, CSV or Parquet")
    is_unicode_text = suffix == ".txt" and re.match(r"[^\s{\[][^\n]*\t|\t\w", text)  # Excel's
    is_table = suffix in (".csv", ".tsv") or is_unicode_text
    return Table(source, text) if is_table else _json(source, text)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """Unzipped if need be. The bytes wait on disk until it is known that they are few enough."""
    too_big = InputError(f"{path} holds more than {limit // 2**20} MB, the limit; split it")
    with reading(str(path)):
        if path.stat().st_size > limit:
            raise too_big
        with opened(str(path.absolute())) as stream, SpooledTemporaryFile(IN_MEMORY) as content:
            while chunk := stream.read(2**20):
                if content.write(chunk) and content.tell() > limit:
                    raise too_big
            content.seek(0)
            return content.read()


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
    if isinstance(value, dict) and (rows := _frame(value)):
        return rows
    if not isinstance(value, dict) or {"prompt", "messages"} & set(value):
        return value
    inner = next((value[key] for key in ("data", "rows", "tasks") if key in value), None)
    return inner if isinstance(inner, list) else value


def _frame(columns: Json) -> list[Json]:
    """The rows of what pandas' `to_json` writes by default: each column's cells by row number."""
    index = next(iter(columns.values()), None)
    if not isinstance(index, dict) or not all(map(str.isdigit, index)):
        return []
    if not all(isinstance(own, dict) and own.keys() == index.keys() for own in columns.values()):
        return []
    return [{name: own[number] for name, own in columns.items()} for number in index]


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
