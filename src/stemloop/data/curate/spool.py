"""Chats on disk between passes, so that memory holds only a few numbers for each."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import orjson

from stemloop.data.curate.chats import Chat
from stemloop.store.files import to_json

MAX_ROW_BYTES = 2**23  # about two million tokens; comparing a text takes 30 times its size


def encoded(value: Any) -> bytes:
    """JSON. It starts with a space if orjson can't hold it, as with a 30-digit integer."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return b" " + to_json(value).encode(errors="replace")


def decoded(text: bytes) -> Any:
    return (json.loads if text.startswith(b" ") else orjson.loads)(text)


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def add(self, chat: Chat) -> None:
        self.file.write(encoded(vars(chat)) + b"\n")

    def add_if_small(self, chat: Chat) -> Chat:
        """Returns the chat or, in place of one that is too large, a record of that."""
        if len(line := encoded(vars(chat))) <= MAX_ROW_BYTES:
            self.file.write(line + b"\n")
            return chat
        why = f"it holds more than {MAX_ROW_BYTES // 2**20} MB, the limit for one conversation"
        self.add(empty := Chat(chat.where, reason="too_large", detail=why))
        return empty

    def sha256(self) -> str:
        self.file.seek(0)
        digest = hashlib.sha256()
        for line in self.file:
            digest.update(line)
        return digest.hexdigest()

    def __iter__(self) -> Iterator[Chat]:
        self.file.seek(0)
        for line in self.file:
            yield Chat(**decoded(line))


@contextmanager
def spool_in(folder: Path) -> Iterator[Spool]:
    """The file has no name, so even a kill leaves no unredacted copy behind."""
    with TemporaryFile(dir=folder, buffering=2**20) as file:
        yield Spool(file)
