"""Streaming JSON and JSONL of any length. A broken record is reported, and reading goes on."""

import gzip
import io
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

from stemloop.chat.json_text import is_deeper, loads
from stemloop.errors import InputError, first_line
from stemloop.formats.json_wrappers import is_message_list, unwrap_rows
from stemloop.utils.parallel import batched

MAX_RECORD_CHARS = 2**27
MAX_DEPTH = 128
CHUNK = 2**20
BATCH_RECORDS = 256
# Logs that repeat one prompt compress by up to about 150 to 1, and a gzip bomb by 1,000 to 1.
MAX_COMPRESSION_RATIO = 300
ALWAYS_UNPACKED = 2**24  # bytes that are allowed at any compression ratio
KEPT_CHARS = 2**16  # how much of an oversized record is kept for the report
GZIP_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)
NOT_UTF8 = "not UTF-8 text; save the file as UTF-8"
BAD_BYTE = re.compile(r"[\udc80-\udcff]")  # how `open_text` decodes a byte that is not UTF-8

_CONTENT = re.compile(r"[^\s,\ufeff\x1a]")
# A "}" followed by a "{" never occurs inside a JSON value, so it marks the end of a record.
_LAST_BOUNDARY = re.compile(r".*\}\s*\n(?=\{)", re.DOTALL)
_OPENING_LINE = re.compile(r"\{[ \t]*\n")
_MARK = re.compile(r'["\[\]{},]')
_STRING = re.compile(r'(?:[^"\\\n]++|\\.)*+', re.DOTALL)


@dataclass(frozen=True)
class Record:
    """One JSON value and where it is from. If it can't be parsed, it has `error` and `text`."""

    where: str
    value: Any = None
    error: str | None = None
    text: str = ""
    delimiter: str | None = None  # set if it is a row of a CSV file


# Consecutive records. A batch can be sent to a worker, and may be parsed only when it is iterated.
Batch = Iterable[Record]


def broken_record(where: str, cause: object, text: str) -> Record:
    lines = text.strip().count("\n") + 1
    error = f"{cause} (the record takes up {lines:,} lines)" if lines > 1 else str(cause)
    return Record(where, None, error, BAD_BYTE.sub("\ufffd", text.rstrip("\n")))


def read_json_records(source: str) -> Iterator[Record]:
    """Read a JSON file that Stemloop wrote. For users' files, see `readers.py`."""
    with open_bytes(source) as stream:
        yield from chain.from_iterable(read_json_batches(stream, source_name(source)))


def read_json_batches(
    file: io.BufferedReader, name: str, limit: int | None = None
) -> Iterator[Batch]:
    """Read JSON or JSONL in batches. `limit` caps the characters of one record."""
    with open_text(file) as text, translate_read_errors(name):
        yield from _Reader(text, name, limit or MAX_RECORD_CHARS).batches()


def batch_records(records: Iterable[Record]) -> Iterator[Batch]:
    return batched(records, BATCH_RECORDS)


def source_name(source: str) -> str:
    return "standard input" if source == "-" else os.fsencode(source).decode(errors="replace")


@contextmanager
def open_bytes(source: str, limit: int | None = None) -> Iterator[io.BufferedReader]:
    """Open a file or "-", decompressing gzip. Reading more than `limit` bytes fails.

    A damaged gzip file yields what it can, and raises when the `with` block ends.
    """
    with ExitStack() as stack:
        with translate_read_errors(source_name(source)):
            file: Any = sys.stdin.buffer
            if source != "-":
                file = stack.enter_context(Path(source).expanduser().open("rb"))
            stream: io.BufferedReader = io.BufferedReader(raw := _CountingReader(file, limit))
            if stream.peek(2)[:2] == b"\x1f\x8b":
                stream = io.BufferedReader(raw := _GzipReader(stream, limit))
                stream.peek(1)
        yield stream
        if raw.damage:
            with translate_read_errors(source_name(source)):
                raise raw.damage


def open_text(stream: io.BufferedReader) -> IO[str]:
    """Decode a user's file, detecting its encoding. Invalid bytes match `BAD_BYTE`."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


class _CountingReader(io.RawIOBase):
    """Enforces a byte limit. Closing it leaves `file` open, since that may be standard input."""

    damage: Exception | None = None

    def __init__(self, file: io.BufferedIOBase, limit: int | None = None) -> None:
        self.file, self.limit, self.count = file, limit, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = 0
        try:
            size = 0 if self.damage else self.file.readinto1(buffer)
        except GZIP_DAMAGE as error:
            self.damage = error
        self.count += size
        if self.limit and self.count > self.limit:
            raise OSError(f"it holds more than {self.limit // 2**20} MB, the limit; split it")
        return size


class _GzipReader(_CountingReader):
    """Decompresses, and refuses a gzip bomb as soon as the ratio gives it away."""

    def __init__(self, file: io.BufferedIOBase, limit: int | None) -> None:
        self.compressed = _CountingReader(file)
        super().__init__(gzip.GzipFile(fileobj=self.compressed, mode="rb"), limit)

    def readinto(self, buffer: Any) -> int:
        if self.count > ALWAYS_UNPACKED + MAX_COMPRESSION_RATIO * self.compressed.count:
            raise OSError(
                f"it unpacks to more than {MAX_COMPRESSION_RATIO} times its size, the limit; "
                "if you trust it, gunzip it first"
            )
        return super().readinto(buffer)


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, *GZIP_DAMAGE) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"can't read {name}: {cause}") from error


@dataclass(frozen=True)
class _Block:
    """Whole records as unparsed text, so that a worker can do the parsing."""

    name: str
    limit: int
    line: int
    text: str

    def __iter__(self) -> Iterator[Record]:
        return _Reader(io.StringIO(), self.name, self.limit, self.line, self.text).documents()


class _Reader:
    """A sliding window on the text. `buffer[at:]` is unread, and starts on line `line`."""

    def __init__(self, file: IO[str], name: str, limit: int, line: int = 1, text: str = "") -> None:
        self.file, self.name, self.limit = file, name, limit
        self.buffer, self.at, self.line = text, 0, line
        self.dropped = 0  # characters before the buffer
        self.line_start = 0  # the file offset where the buffer's first line starts
        self.tried_line = 0
        self.decoder = json.JSONDecoder()

    def batches(self) -> Iterator[Batch]:
        if self._peek() == "[" and not self._is_jsonl_of_arrays():
            self._take(1)
            yield from self._in_chunks(self._items())
        elif self._peek():
            first = self._document()
            yield from batch_records(_unwrap_record(first, None if self._peek() else self.name))
        while self._peek():
            if len(self.buffer) - self.at < CHUNK:
                self._fill()
            if cut := _LAST_BOUNDARY.match(self.buffer, self.at, self.at + CHUNK):
                text = cut[0].rjust(len(cut[0]) + self._column(self.at) - 1)  # keeps the columns
                yield _Block(self.name, self.limit, self.line, text)
                self._take(len(cut[0]))
            else:
                yield from self._in_chunks(self.documents(self.dropped + self.at + CHUNK))

    def documents(self, until: float = math.inf) -> Iterator[Record]:
        while self.dropped + self.at < until and self._peek():
            yield from _unwrap_record(self._document())

    def _in_chunks(self, found: Iterator[Record]) -> Iterator[Batch]:
        for first in found:
            batch, end = [first], self.dropped + self.at + CHUNK
            while self.dropped + self.at < end and (record := next(found, None)):
                batch.append(record)
            yield batch

    def _fill(self) -> bool:
        """Read more text. False at the end of the file, or when a record exceeds the limit."""
        held = len(self.buffer) - self.at
        chunk = self.file.read(max(CHUNK, held)) if held <= self.limit else ""
        if chunk:
            if (newline := self.buffer.rfind("\n", 0, self.at)) >= 0:
                self.line_start = self.dropped + newline + 1
            self.dropped += self.at
            self.buffer, self.at = self.buffer[self.at :] + chunk, 0
        return bool(chunk)

    def _take(self, count: int) -> str:
        text = self.buffer[self.at : self.at + count]
        self.at += len(text)
        self.line += text.count("\n")
        return text

    def _peek(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at the end."""
        while not (found := _CONTENT.search(self.buffer, self.at)):
            self._take(len(self.buffer))
            if not self._fill():
                return ""
        self._take(found.start() - self.at)
        return found[0]

    def _is_jsonl_of_arrays(self) -> bool:
        first, _, rest = self.buffer[self.at :].partition("\n")
        return first.rstrip().endswith("]") and rest.lstrip().startswith("[")

    def _document(self) -> Record:
        where = f"{self.name}, line {self.line}"
        if self.tried_line < self.line:  # most lines hold one value, whose end needs no search
            self.tried_line = self.line
            while (end := self.buffer.find("\n", self.at)) < 0 and self._fill():
                pass
            line = self.buffer[self.at : end if end >= 0 else None]
            with suppress(ValueError):
                record = self._parse(where, line)
                self.at += len(line)
                return record
        try:
            if self.buffer[self.at] not in "{[":
                raise ValueError("not valid JSON: a record starts with {")
            return self._value(where)
        except ValueError as error:
            # A pretty-printed document runs up to the next one.
            end_mark = "\n{" if _OPENING_LINE.match(self.buffer, self.at) else "\n"
            return self._broken(where, error, self._take_until(end_mark))

    def _items(self) -> Iterator[Record]:
        number = 0
        while (first := self._peek()) not in ("]", ""):
            number += 1
            where = f"{self.name}, item {number}"
            try:
                yield self._value(where)
            except ValueError as error:
                yield self._broken(where, error, self._rest_of_item() or self._take(1))
        if first:
            self._take(1)
        else:
            yield Record(f"{self.name}, item {number + 1}", error="cut short: the array has no end")

    def _value(self, where: str) -> Record:
        """Parse the value that starts here, however many lines it spans."""
        while True:
            try:
                size = self.decoder.raw_decode(self.buffer, self.at)[1] - self.at
                if self.at + size < len(self.buffer) or not self._fill():  # a number may go on
                    break
            except json.JSONDecodeError as error:
                final = self.buffer.find("\n", error.pos) >= 0 or (
                    len(self.buffer) - error.pos > 16 and "Unterminated" not in error.msg
                )
                if final or not self._fill():
                    raise ValueError(f"not valid JSON: {self._describe_error(error)}") from None
            except (RecursionError, ValueError):
                raise ValueError("a value is too deep or too long") from None
        text = self._take(size)
        try:
            return self._parse(where, text)
        except ValueError as error:
            return self._broken(where, NOT_UTF8 if BAD_BYTE.search(text) else error, text)

    def _parse(self, where: str, text: str) -> Record:
        if len(text) > self.limit:
            raise ValueError("too large")
        if is_deeper(value := loads(text), MAX_DEPTH):
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        return Record(where, value)

    def _describe_error(self, error: json.JSONDecodeError) -> str:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        before, column = self.buffer[self.at : error.pos], self._column(error.pos)
        if column == 1 and "\n" not in before.rstrip():
            return cause  # a line that is cut short fails only where the next one starts
        line = self.line + before.count("\n")
        return f"{cause} at line {line}, column {column}"

    def _column(self, position: int) -> int:
        newline = self.buffer.rfind("\n", 0, position)
        return position - newline + (self.dropped - self.line_start if newline < 0 else 0)

    def _broken(self, where: str, cause: object, text: str) -> Record:
        if len(text) <= self.limit:
            return broken_record(where, cause, text)
        cause = f"too large: one record may hold {self.limit // 2**20} MB; write JSONL"
        return replace(broken_record(where, cause, text[:KEPT_CHARS]), error=cause)

    def _take_until(self, mark: str) -> str:
        text = ""
        while (end := self.buffer.find(mark, self.at)) < 0:
            text = self._append_capped(text, self._take(len(self.buffer) - self.at - 1))
            if not self._fill():
                return self._append_capped(text, self._take(1))
        return self._append_capped(text, self._take(end - self.at))

    def _rest_of_item(self) -> str:
        """Take the rest of a broken array item. An unclosed string ends with its line."""
        text, depth, quoted = "", 0, False
        while True:
            spot, size = self.at, len(self.buffer)
            while spot < size:
                if quoted:
                    spot = _STRING.match(self.buffer, spot).end()  # type: ignore[union-attr]
                    if spot == size or self.buffer[spot] == "\\":
                        break
                    spot, quoted = spot + 1, False
                elif not (found := _MARK.search(self.buffer, spot)):
                    spot = size
                elif depth == 0 and found[0] in ",]}":
                    return self._append_capped(text, self._take(found.start() - self.at))
                else:
                    depth += (found[0] in "[{") - (found[0] in "]}")
                    spot, quoted = found.end(), found[0] == '"'
            text = self._append_capped(text, self._take(spot - self.at))
            if not self._fill():
                return self._append_capped(text, self._take(1))

    def _append_capped(self, text: str, more: str) -> str:
        return text if len(text) > self.limit else text + more


def _unwrap_record(record: Record, file_name: str | None = None) -> Iterable[Record]:
    """The rows inside a record. `file_name` is given if the record is the whole file."""
    if is_message_list(record.value):
        return (replace(record, value={"messages": record.value}),)
    if (rows := unwrap_rows(record.value, whole_file=bool(file_name))) is None:
        return (record,)
    return (Record(f"{file_name or record.where}, item {i}", row) for i, row in enumerate(rows, 1))
