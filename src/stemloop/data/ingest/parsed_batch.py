"""What a worker has found in a batch of records, in the form that the spool keeps."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from stemloop.chat.json_text import dumps, loads
from stemloop.errors import Unreadable, first_line
from stemloop.formats.feedback import Feedback
from stemloop.formats.parsed_chat import (
    ParsedChat,
    count_system_messages,
    message_signature,
    without_trailing_results,
)
from stemloop.records import Json

SET_ASIDE_FORMAT = 1


class StagedChat(NamedTuple):
    """A part as JSON, with what tells its copies and finds its neighbours."""

    place: int  # of its first record
    id: str | None
    source: str | None
    content: bytes
    time: float
    links: bytes
    opening: bytes
    ingested: bool
    names: bytes  # the ids by which feedback may name its replies, each with that reply's key
    rated: bool
    sheet: bool  # it may be a row of a feedback sheet, which repeats a logged question and reply
    body: bytes


class SetAside(NamedTuple):
    reason: str
    example: str
    line: bytes

    @classmethod
    def of(cls, where: str, error: Exception, record: Any) -> "SetAside":
        reason, cause = "malformed", f"it is not as its format says ({first_line(error)})"
        if isinstance(error, Unreadable):
            reason, cause = error.reason, str(error)
        row = {"set_aside_format": SET_ASIDE_FORMAT, "where": where, "reason": reason}
        return cls(reason, f"{where}: {cause}", dumps(row | {"cause": cause, "record": record}))


@dataclass
class FeedbackNote:
    """Feedback that names its response by id. A newer rating by a user replaces an older one.

    A rated call gives a note too, since the same call may be in the sources again. It has the `key`
    of its reply. If it is `certain`, its id was called a response's and is no row's number.
    """

    response: str
    feedback: Feedback
    where: str
    replaces: bool
    time: float = 0
    key: str | None = None
    sheet: bool = False
    certain: bool = False
    other_ids: list[str] = field(default_factory=list)  # the record's other ids, which may be meant

    @classmethod
    def load(cls, body: bytes) -> "FeedbackNote":
        note = loads(body)
        return cls(**note | {"feedback": Feedback(**note["feedback"])})


@dataclass
class ParsedBatch:
    """Places count the records from the start of the batch."""

    read: int = 0
    chats: list[StagedChat] = field(default_factory=list)
    pieces: list[tuple[str, str, int, bytes]] = field(default_factory=list)
    notes: list[FeedbackNote] = field(default_factory=list)
    gaps: list[tuple[str, float | None]] = field(default_factory=list)  # lost calls, by thread
    aside: list[SetAside] = field(default_factory=list)
    unread_fields: Counter[str] = field(default_factory=Counter)
    renamed: set[str] = field(default_factory=set)  # the user's columns that were found

    def add_pieces(self, kind: str, name: str, pieces: list[Any]) -> None:
        """Keep what makes sense only with the rest of its trace, or of its batch request."""
        self.pieces.append((kind, str(name), self.read, dumps(pieces)))

    def add_chat(
        self,
        chat: ParsedChat,
        place: int,
        source: str | None = None,
        ingested: bool = False,
        sheet: bool = False,
    ) -> None:
        """With `source`, the part replaces any other of its id from there."""
        content, links = (b"", {}) if chat.whole and chat.id else _link_keys(chat)
        given = None if chat.id is None else str(chat.id)
        names = _reply_keys_by_id(chat)
        chat.id = given or content.hex()
        if chat.whole:  # a file's own ids may repeat, and its rows are all kept
            given = None
        if ingested:  # so that it never replaces the record that it came from
            given = given and f"ingested {given}"
        first = map(message_signature, chat.messages[chat.start : chat.start + 1])
        opening = hashlib.sha256(b"".join([chat.id.encode(), *first])).digest()[:8]
        rated = bool(chat.scores) or any("scores" in r.get("meta", ()) for r in chat.replies)
        head = given, source, content, chat.time or 0, dumps(links), opening, ingested
        self.chats.append(StagedChat(place, *head, dumps(names), rated, sheet, dumps(chat)))

    def set_aside(self, where: str, error: Exception, record: Any) -> None:
        self.aside.append(SetAside.of(where, error, record))


def reply_key(messages: list[Json], index: int) -> str:
    """Tells a reply from others of its id, by what it says and what it was asked."""
    asked = next((m for m in reversed(messages[:index]) if m["role"] == "user"), messages[index])
    return xxh3_64_hexdigest(message_signature(asked) + message_signature(messages[index]))


def _reply_keys_by_id(chat: ParsedChat) -> dict[str, str]:
    """An id of the part itself names its last reply."""
    messages, names = chat.messages, dict[str, str]()
    own = [i for i in range(chat.start, len(messages)) if messages[i]["role"] == "assistant"]
    for index in reversed(own):
        ids = reply_ids(messages[index])
        if index == own[-1]:
            ids += [str(name) for name in (chat.id, *chat.responses) if name is not None]
        if ids:
            names |= dict.fromkeys(ids, reply_key(messages, index))
    return names


def reply_ids(reply: Json) -> list[str]:
    own = reply.get("meta", {})
    return [own["id"], *own.get("other_ids", ())] if "id" in own else []


def _link_keys(chat: ParsedChat) -> tuple[bytes, Json]:
    """A digest of the part, the handles that it offers, and those that it looks for.

    A prefix's handle covers the session, the user and the calls' ids, which tell like ones apart.
    """
    digest = hashlib.sha256(str(chat.meta.get("session")).encode())
    digest.update(str(chat.user or "").encode())
    marks = []
    for message in chat.messages:
        digest.update(message_signature(message))
        for call in message.get("tool_calls", ()):
            digest.update(str(call.get("id")).encode())
        marks.append(digest.digest()[:12])
    content = digest.digest()[:12]
    if chat.whole:
        return content, {}
    messages, head, end = (
        chat.messages,
        count_system_messages(chat.messages),
        len(without_trailing_results(chat.messages)),
    )
    earlier = [i for i in range(chat.start) if messages[i]["role"] == "assistant"]
    system = marks[head - 1].hex() if head else ""
    links: Json = {"failed": chat.status == "error", "offers": []}
    if chat.start < end:
        links["offers"] = [marks[end - 1].hex(), *(f"response {r}" for r in chat.responses[-1:])]
        calls = messages[end - 1].get("tool_calls", ())
        links["offers"] += [f"call {call['id']}" for call in calls if "id" in call]
        if chat.thread:
            links["offers"] += {f"thread {chat.thread} {system}", f"thread {chat.thread} "}
    following = [*marks[1:], b""]
    links["prefixes"] = [[marks[i].hex(), following[i].hex()] for i in reversed(earlier)]
    if chat.previous:
        links["after"] = f"response {chat.previous}"
    elif head < len(messages) and messages[head]["role"] == "tool":
        links["after"] = f"call {messages[head].get('tool_call_id')}"
    elif chat.thread and not earlier:
        links["after"], links["thread"] = f"thread {chat.thread} {system}", str(chat.thread)
    if chat.thread and 0 < chat.start <= len(marks):
        links["asked"] = marks[chat.start - 1].hex()
    return content, links
