"""Reading JSON of any length one record at a time. A broken record costs only itself."""

import gzip
import io
import json
import math
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import orjson

from stemloop.errors import InputError, first_line

MAX_RECORD_CHARS = 2**27
MAX_DEPTH = 128
CHUNK = 2**20
# Logs that repeat one prompt pack up to about 150 to 1. A run of one byte packs 1,000 to 1.
MAX_PACKING = 300
ALWAYS_UNPACKED = 2**24  # bytes, however well they were packed
KEPT_CHARS = 2**16  # of a record that is too large

_CONTENT = re.compile(r"[^\s,\ufeff\x1a]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_MARK = re.compile(r'["\[\]{},]')
_STRING = re.compile(r'(?:[^"\\\n]++|\\.)*+', re.DOTALL)


@dataclass(frozen=True)
class Record:
    """A JSON value or, with `error` and `text`, what stood in its place."""

    where: str
    value: Any = None
    error: str | None = None
    text: str = ""


def records(source: str) -> Iterator[Record]:
    """The values in a file, or in standard input for "-", or the items of its one array."""
    with opened(source) as stream:
        yield from records_in(stream, name_of(source))


def name_of(source: str) -> str:
    return "standard input" if source == "-" else source


@contextmanager
def opened(source: str) -> Iterator[io.BufferedReader]:
    """The bytes of a source, unzipped if need be."""
    with ExitStack() as stack:
        with reading(name_of(source)):
            file: Any = sys.stdin.buffer
            if source != "-":
                file = stack.enter_context(Path(source).expanduser().open("rb"))
            stream = io.BufferedReader(file)
            stack.callback(stream.detach)  # standard input stays open
            if stream.peek(2)[:2] == b"\x1f\x8b":
                stream = io.BufferedReader(_Unzipped(stream))
                stream.peek(1)
        yield stream


class _Counted(io.RawIOBase):
    def __init__(self, file: io.BufferedIOBase) -> None:
        self.file, self.count = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self.file.readinto1(buffer)
        self.count += size
        return size


class _Unzipped(_Counted):
    """Refuses a gzip bomb as soon as it shows."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self.packed = _Counted(file)
        super().__init__(gzip.GzipFile(fileobj=self.packed, mode="rb"))

    def readinto(self, buffer: Any) -> int:
        if self.count > ALWAYS_UNPACKED + MAX_PACKING * self.packed.count:
            raise OSError(
                f"it unpacks to more than {MAX_PACKING} times its size, the limit; "
                "if you trust it, gunzip it first"
            )
        return super().readinto(buffer)


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"can't read {name}: {cause}") from error


def records_in(stream: io.BufferedReader, name: str) -> Iterator[Record]:
    encoding = json.detect_encoding(stream.peek(4)[:4])
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    try:
        with reading(name):
            yield from _Reader(text, name).read()
    finally:
        text.detach()


class Depth:
    """Measures nesting at orjson's speed: it refuses to write more than 254 levels."""

    def __init__(self, limit: int) -> None:
        self._slot: list[Any] = [None]
        self._nest = self._slot
        for _ in range(253 - limit):
            self._nest = [self._nest]

    def written(self, value: Any) -> bytes | None:
        """The value as JSON among brackets, or None if it is too deep."""
        self._slot[0] = value
        try:
            return orjson.dumps(self._nest)
        except orjson.JSONEncodeError:
            return None


def finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def _whole(text: str) -> int | str:
    """Past 64 bits a number is an id. As text it keeps its digits, and orjson can write it."""
    return number if len(text) < 21 and -(2**63) <= (number := int(text)) < 2**64 else text


class _Reader:
    """A window on the text: `buffer[at:]` has not been taken yet, and starts on `line`."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file, self.name = file, name
        self.buffer, self.at, self.line = "", 0, 1
        self.depth = Depth(MAX_DEPTH)
        # NaN is how pandas writes a missing value.
        self.decoder = json.JSONDecoder(
            parse_constant=lambda _: None, parse_float=finite, parse_int=_whole
        )

    def read(self) -> Iterator[Record]:
        if self._next() == "[" and not self._is_line_of_many():
            self._take(1)
            yield from self._items()
        while self._next():
            yield self._line(f"{self.name}, line {self.line}")

    def _more(self) -> bool:
        """Widen the window, unless the text or the room for one record has run out."""
        held = len(self.buffer) - self.at
        chunk = self.file.read(max(CHUNK, held)) if held <= MAX_RECORD_CHARS else ""
        if chunk:
            self.buffer, self.at = self.buffer[self.at :] + chunk, 0
        return bool(chunk)

    def _take(self, count: int) -> str:
        text = self.buffer[self.at : self.at + count]
        self.at += len(text)
        self.line += text.count("\n")
        return text

    def _next(self) -> str:
        """Move to the next character that matters. It is empty at the end."""
        while not (found := _CONTENT.search(self.buffer, self.at)):
            self._take(len(self.buffer))
            if not self._more():
                return ""
        self._take(found.start() - self.at)
        return found[0]

    def _is_line_of_many(self) -> bool:
        """Whether the file is JSONL whose first value is an array."""
        first, _, rest = self.buffer[self.at :].partition("\n")
        return first.rstrip().endswith("]") and rest.lstrip().startswith("[")

    def _line(self, where: str) -> Record:
        while (end := self.buffer.find("\n", self.at)) < 0 and self._more():
            pass
        line = self.buffer[self.at : end if end >= 0 else None]
        try:
            if len(line) <= MAX_RECORD_CHARS:
                value = orjson.loads(line)
                # orjson rounds a long integer to a float, which it writes with an exponent.
                if (written := self.depth.written(value)) and b"e+" not in written:
                    self.at += len(line)
                    return Record(where, value)
        except orjson.JSONDecodeError:
            pass
        try:
            if line[0] not in "{[":
                raise ValueError("not valid JSON: a record starts with {")
            return self._decoded(where)
        except ValueError as error:
            # A pretty-printed document runs up to the next one.
            return _broken(where, error, self._until("\n{" if line.strip() == "{" else "\n"))

    def _items(self) -> Iterator[Record]:
        number = 0
        while (first := self._next()) not in ("]", ""):
            number += 1
            where = f"{self.name}, item {number}"
            try:
                yield self._decoded(where)
            except ValueError as error:
                yield _broken(where, error, self._rest_of_item() or self._take(1))
        if first:
            self._take(1)
        else:
            yield Record(f"{self.name}, item {number + 1}", error="cut short: the array has no end")

    def _decoded(self, where: str) -> Record:
        """The value that starts here, on however many lines."""
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.at)
                if end < len(self.buffer) or not self._more():  # a number may go on
                    break
            except json.JSONDecodeError as error:
                final = self.buffer.find("\n", error.pos) >= 0 or (
                    len(self.buffer) - error.pos > 16 and "Unterminated" not in error.msg
                )
                if final or not self._more():
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise ValueError(f"not valid JSON: {cause}") from None
            except (RecursionError, ValueError):
                raise ValueError("a value is too deep or too long") from None
        if end - self.at > MAX_RECORD_CHARS:
            raise ValueError("too large")
        text = self._take(end - self.at)
        if not text.isascii() and _SURROGATE.search(text):
            return _broken(where, "not UTF-8 text: save the file as UTF-8", text)
        if _ESCAPED_SURROGATE.search(text):  # half an emoji, where a logger cut the text
            value = json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
        if self.depth.written(value):
            return Record(where, value)
        return _broken(where, f"nested more than {MAX_DEPTH} levels deep", text)

    def _until(self, mark: str) -> str:
        text = ""
        while (end := self.buffer.find(mark, self.at)) < 0:
            text = _capped(text, self._take(len(self.buffer) - self.at - 1))
            if not self._more():
                return _capped(text, self._take(1))
        return _capped(text, self._take(end - self.at))

    def _rest_of_item(self) -> str:
        """Up to the comma or bracket that ends an item. A string ends with its line at most."""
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
                    return _capped(text, self._take(found.start() - self.at))
                else:
                    depth += (found[0] in "[{") - (found[0] in "]}")
                    spot, quoted = found.end(), found[0] == '"'
            text = _capped(text, self._take(spot - self.at))
            if not self._more():
                return _capped(text, self._take(1))


def _capped(text: str, more: str) -> str:
    return text if len(text) > MAX_RECORD_CHARS else text + more


def _broken(where: str, cause: object, text: str) -> Record:
    if len(text) > MAX_RECORD_CHARS:
        cause = f"too large: one record may hold {MAX_RECORD_CHARS // 2**20} MB; write JSONL"
        text = text[:KEPT_CHARS]
    return Record(where, None, str(cause), _SURROGATE.sub("\ufffd", text))
