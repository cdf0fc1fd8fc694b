"""The first pass: rows become chats, and what they have in common is counted."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stemloop.chat.messages import strip_metadata
from stemloop.data.curate.boilerplate import Boilerplate, Requests, requests_in
from stemloop.data.curate.fingerprints import key_of, said
from stemloop.data.curate.pii.earlier_surrogates import Earlier
from stemloop.data.curate.pii.public import Sighting, Survey, sighting_of
from stemloop.data.curate.pii.redact import redact
from stemloop.data.curate.records import Chat, chats_of, holds_spans
from stemloop.data.curate.spool import MAX_ROW_BYTES, Spool, packed, unpacked
from stemloop.errors import InputError
from stemloop.formats.json_stream import Batch, source_name
from stemloop.formats.readers import read_batches
from stemloop.formats.verdicts import Floors
from stemloop.records import Json
from stemloop.utils.parallel import ProcessPool

# The id of a corrected trace, how many messages precede its reply, and a hash of those.
Corrected = tuple[str, int, int]

TOO_LARGE = f"it holds more than {MAX_ROW_BYTES // 2**20} MB, the limit for one conversation"


class _Read(NamedTuple):
    chats: bytes
    readable: bool
    requests: Requests
    sightings: list[Sighting]
    corrected: list[Corrected]


@dataclass(frozen=True)
class Reader:
    earlier: Earlier
    floors: Floors
    surveys: bool

    def __call__(self, batch: Batch) -> _Read:
        chats = [chat for record in list(batch) for chat in chats_of(record, self.floors)]
        lines = [packed(self.earlier.link(chat)) for chat in chats]
        for i in (i for i, line in enumerate(lines) if len(line) > MAX_ROW_BYTES):
            chats[i] = Chat(chats[i].where, reason="too_large", detail=TOO_LARGE)
            lines[i] = packed(chats[i])
        return _Read(
            b"".join(lines),
            any(chat.messages for chat in chats),
            requests_in(chat.messages for chat in chats),
            list(map(sighting_of, chats)) if self.surveys else [],
            list(filter(None, map(corrected_by, chats))),
        )


def read(
    source: str,
    reader: Reader,
    workers: ProcessPool,
    spool: Spool,
    boilerplate: Boilerplate,
    survey: Survey,
) -> dict[Corrected, Json]:
    """Fill the spool. Returns the wrong reply of each correction that was logged without it."""
    readable, corrected = False, dict[str, set[Corrected]]()
    for batch in workers.map(reader, read_batches(source)):
        if batch.chats:
            spool.append(batch.chats)
        readable |= batch.readable
        boilerplate.add(batch.requests)
        for sighting in batch.sightings:
            survey.add(sighting)
        for key in batch.corrected:
            corrected.setdefault(key[0], set()).add(key)
    if not spool:
        raise InputError(f"{source_name(source)} has no rows")
    if not readable:
        raise InputError(_why_unreadable(source, unpacked(spool[0])[0]))
    found = workers.map(partial(_wrong_replies, corrected), spool) if corrected else ()
    return {key: reply for batch in found for key, reply in batch}


def _why_unreadable(source: str, first: Chat) -> str:
    if holds_spans(first):
        return (
            f"{source_name(source)} holds spans or a provider's log, not conversations; "
            f"first run: stemloop ingest {source} --out traces.jsonl"
        )
    return f"no row can be read. {first.where}: {redact(first).chat.detail}"


def corrected_by(chat: Chat) -> Corrected | None:
    """For a row that holds only the right reply, as `ID/corrected` of `serve --record` does."""
    if not chat.is_correction or "rejected" in chat.notes(at := len(chat.messages) - 1):
        return None
    return str(chat.meta.get("corrects")), at, _history(chat, at)


def _history(chat: Chat, end: int) -> int:
    """Without the system prompt, which a later request of the conversation may have changed."""
    return key_of([said(m) for m in chat.messages[:end] if m["role"] != "system"])


def _wrong_replies(wanted: dict[str, set[Corrected]], batch: bytes) -> list[tuple[Corrected, Json]]:
    found = []
    for chat in unpacked(batch):
        for key in (key for name in _ids(chat) for key in wanted.get(name, ())):
            if _is_reply(chat, at := key[1]) and _history(chat, at) == key[2]:
                found.append((key, strip_metadata(chat.messages[at])))
    return found


def _is_reply(chat: Chat, at: int) -> bool:
    return chat.first_reply <= at < len(chat.messages) and chat.messages[at]["role"] == "assistant"


def _ids(chat: Chat) -> Iterator[str]:
    """Its own, and those of the requests that it was joined from."""
    joined = chat.meta.get("joined")
    yield from map(str, [chat.id, *(joined if isinstance(joined, list) else ())])
