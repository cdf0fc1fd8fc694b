"""Temporary files that hold the chats between passes, so that memory stays small."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import lru_cache
from itertools import accumulate, islice
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryFile

from stemloop.chat.json_text import dumps, loads
from stemloop.data.curate.chat import Chat
from stemloop.data.curate.text_cache import cache_last
from stemloop.records import Json

MAX_ROW_BYTES = 2**23  # about two million tokens; comparing a text takes 30 times its size

tools_json = cache_last(dumps)  # `unpack_chats` gives rows with equal tools the same list
# By position, which is several times faster to read back than by name.
_others = attrgetter(*(field.name for field in fields(Chat) if field.name != "tools"))


def pack_chat(chat: Chat) -> bytes:
    """Serialize a chat as one line. A batch of lines is cheap to store and to send to a worker."""
    return b"%b\t%b\n" % (tools_json(chat.tools), dumps(_others(chat)))


def unpack_chats(batch: bytes) -> list[Chat]:
    chats = []
    for line in batch.split(b"\n")[:-1]:
        tools, _, others = line.partition(b"\t")
        where, messages, *rest = loads(others)
        chats.append(Chat(where, messages, _tools(tools), *rest))
    return chats


@lru_cache(16)
def _tools(text: bytes) -> list[Json]:
    """Parse tool schemas. Most rows have the same ones, and nothing mutates them."""
    return list(loads(text))


class Spool:
    """A list of byte strings, in a nameless file, so even a kill leaves no unredacted copy."""

    def __init__(self, folder: Path) -> None:
        self._file, self._starts = TemporaryFile(dir=folder), array("q", [0])  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append(self, record: bytes) -> None:
        self.extend([record])

    def extend(self, records: Sequence[bytes]) -> None:
        self._file.seek(end := self._starts[-1])
        self._file.writelines(records)
        self._starts.extend(islice(accumulate(map(len, records), initial=end), 1, None))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> bytes:
        self._file.seek(start := self._starts[index])
        return self._file.read(self._starts[index + 1] - start)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))
