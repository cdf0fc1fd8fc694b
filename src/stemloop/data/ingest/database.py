"""The temporary SQLite database that holds everything read so far, so that memory stays flat.

A worker fills a `ParsedBatch` with finished rows, and the main process only inserts them.
"""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, TypedDict

from xxhash import xxh3_64_hexdigest

from stemloop.chat.json_text import dumps, loads
from stemloop.errors import Unreadable, first_line
from stemloop.formats.feedback import Feedback
from stemloop.formats.parsed_chat import ParsedChat, count_system, signature, up_to_last_reply
from stemloop.formats.traces import chat_to_row
from stemloop.records import Json

SET_ASIDE_FORMAT = 1
# Chat number n has its keys in `heads`, its JSON in `bodies`, and its feedback in `matches`.
SCHEMA = """
pragma journal_mode = off; pragma synchronous = off; pragma cache_size = -65536;
create table fragments (kind text, name text, position integer, body blob);
create table heads (n integer primary key, position integer, id text, source text, content blob,
    time real, links blob, opening blob, ingested integer,
    unique (id, content), unique (id, source));
create table bodies (n integer primary key, content blob, names blob, rated integer,
    sheet integer, body blob);
create table notes (body blob);
create table matches (n integer, time real, note integer, body blob, primary key (n, time, note))
    without rowid;
create table gaps (thread text, time real, primary key (thread, time));
create table aside (body blob);
"""
# A request that is logged again keeps its position, and takes the later row's content.
ADD_HEAD = """
insert into heads (position, id, source, content, time, links, opening, ingested)
values (?, ?, ?, ?, ?, ?, ?, ?)
on conflict (id, content) do update set links = excluded.links
on conflict (id, source) do update set links = excluded.links, content = excluded.content
returning n
"""
# The later body wins, unless it is an unrated copy of a rated chat.
ADD_BODY = """
insert into bodies values (?, ?, ?, ?, ?, ?) on conflict (n) do update
set content = excluded.content, names = excluded.names, rated = excluded.rated,
    sheet = sheet and excluded.sheet, body = excluded.body
where excluded.rated or not rated or excluded.content != content
"""
REPEATED = """
delete from heads where ingested and opening in (select opening from heads where not ingested)
returning n
"""


class StagedChat(NamedTuple):
    """A chat as JSON (`body`), with the keys that find its copies and the requests next to it.

    The fields are in the order of the columns in `ADD_HEAD` and then in `ADD_BODY`.
    """

    position: int  # of its first record in the input
    id: str | None
    source: str | None
    content: bytes  # a hash of its messages
    time: float
    links: bytes  # `LinkKeys`, as JSON
    opening: bytes  # a hash of its id and first reply
    ingested: bool  # an earlier ingest wrote it
    names: bytes  # {reply id: its index among the messages}, as JSON
    rated: bool
    sheet: bool  # it may be a row of a feedback sheet, which repeats a logged question and reply
    body: bytes


class LinkKeys(TypedDict, total=False):
    """The keys by which merge_turns.py links a chat to the one that it continues."""

    offers: list[str]  # keys under which a later request may look for this chat
    prefixes: list[list[str]]  # for each reply in its prompt: the hash up to it, and one further
    after: str  # the key to look for, if the provider kept its history
    thread: str
    prompt: str  # the hash of its prompt
    failed: bool


class SetAside(NamedTuple):
    """A record that can't be used. `line` is its line in the set-aside file."""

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
    """Feedback that names its response by id. With `replaces`, it overrides older ratings."""

    response: str
    feedback: Feedback
    where: str
    replaces: bool
    time: float = 0
    key: str | None = None  # `reply_key`, if the feedback came in the row of the call itself
    sheet: bool = False  # see `StagedChat.sheet`
    certain: bool = False  # the id's field is named as a response id, so it is no row number
    other_ids: list[str] = field(default_factory=list)  # the record's other ids, which may be meant

    @classmethod
    def load(cls, body: bytes) -> "FeedbackNote":
        note = loads(body)
        return cls(**note | {"feedback": Feedback(**note["feedback"])})


@dataclass
class ParsedBatch:
    """A worker's result. Positions count records from the start of the batch."""

    read: int = 0
    chats: list[StagedChat] = field(default_factory=list)
    fragments: list[tuple[str, str, int, bytes]] = field(default_factory=list)
    notes: list[FeedbackNote] = field(default_factory=list)
    gaps: list[tuple[str, float | None]] = field(default_factory=list)  # lost calls, by thread
    aside: list[SetAside] = field(default_factory=list)
    other_fields: Counter[str] = field(default_factory=Counter)
    found_columns: set[str] = field(default_factory=set)  # those named by --field

    def add_fragments(self, kind: str, name: str, fragments: list[Any]) -> None:
        """Keep spans or half of a call until the rest of the trace or call has been read."""
        self.fragments.append((kind, str(name), self.read, dumps(fragments)))

    def add_chat(
        self,
        chat: ParsedChat,
        position: int,
        source: str | None = None,
        ingested: bool = False,
        sheet: bool = False,
    ) -> None:
        """With `source`, the chat replaces any earlier one with its id from that source."""
        content, links = (b"", LinkKeys()) if chat.whole and chat.id else _link_keys(chat)
        key = None if chat.id is None else str(chat.id)
        names = _reply_indices(chat)
        chat.id = key or content.hex()
        if chat.whole:  # a file's own ids may repeat, and its rows are all kept
            key = None
        if ingested:  # so that it never replaces the record that it came from
            key = key and f"ingested {key}"
        first = map(signature, chat.messages[chat.start : chat.start + 1])
        opening = hashlib.sha256(b"".join([chat.id.encode(), *first])).digest()[:8]
        rated = bool(chat.scores) or any("scores" in r.get("meta", ()) for r in chat.replies)
        head = key, source, content, chat.time or 0, dumps(links), opening, ingested
        self.chats.append(StagedChat(position, *head, dumps(names), rated, sheet, dumps(chat)))

    def set_aside(self, where: str, error: Exception, record: Any) -> None:
        self.aside.append(SetAside.of(where, error, record))


def reply_key(messages: list[Json], index: int) -> str:
    """A hash of a reply and its question, which tells apart replies that share an id."""
    question = next((m for m in reversed(messages[:index]) if m["role"] == "user"), messages[index])
    return xxh3_64_hexdigest(signature(question) + signature(messages[index]))


def _reply_indices(chat: ParsedChat) -> dict[str, int]:
    """The reply that each id names. The chat's own id names its last reply."""
    messages, names = chat.messages, dict[str, int]()
    replies = [i for i in range(chat.start, len(messages)) if messages[i]["role"] == "assistant"]
    for index in reversed(replies):
        ids = reply_ids(messages[index])
        if index == replies[-1]:
            ids += [str(name) for name in (chat.id, *chat.responses) if name is not None]
        if ids:
            names |= dict.fromkeys(ids, index)
    return names


def reply_ids(reply: Json) -> list[str]:
    meta = reply.get("meta", {})
    return [meta["id"], *meta.get("other_ids", ())] if "id" in meta else []


def _link_keys(chat: ParsedChat) -> tuple[bytes, LinkKeys]:
    """The hash of a chat's content, and its link keys.

    The hashes cover the session, the user and the tool calls' ids, to tell similar chats apart.
    """
    digest = hashlib.sha256(str(chat.meta.get("session")).encode())
    digest.update(str(chat.user or "").encode())
    hashes = []
    for message in chat.messages:
        digest.update(signature(message))
        for call in message.get("tool_calls", ()):
            digest.update(str(call.get("id")).encode())
        hashes.append(digest.digest()[:12])
    content = digest.digest()[:12]
    if chat.whole:
        return content, {}
    messages = chat.messages
    head, end = count_system(messages), len(up_to_last_reply(messages))
    earlier = [i for i in range(chat.start) if messages[i]["role"] == "assistant"]
    system = hashes[head - 1].hex() if head else ""
    links: LinkKeys = {"failed": chat.status == "error", "offers": []}
    if chat.start < end:
        links["offers"] = [hashes[end - 1].hex(), *(f"response {r}" for r in chat.responses[-1:])]
        calls = messages[end - 1].get("tool_calls", ())
        links["offers"] += [f"call {call['id']}" for call in calls if "id" in call]
        if chat.thread:
            links["offers"] += {f"thread {chat.thread} {system}", f"thread {chat.thread} "}
    following = [*hashes[1:], b""]
    links["prefixes"] = [[hashes[i].hex(), following[i].hex()] for i in reversed(earlier)]
    if chat.previous:
        links["after"] = f"response {chat.previous}"
    elif head < len(messages) and messages[head]["role"] == "tool":
        links["after"] = f"call {messages[head].get('tool_call_id')}"
    elif chat.thread and not earlier:
        links["after"], links["thread"] = f"thread {chat.thread} {system}", str(chat.thread)
    if chat.thread and 0 < chat.start <= len(hashes):
        links["prompt"] = hashes[chat.start - 1].hex()
    return content, links


class FragmentGroup(NamedTuple):
    kind: str  # "trace" for the spans of a trace, or "half" for the halves of a call
    name: str
    position: int
    bodies: list[bytes]


class IngestDatabase:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.db.execute("pragma page_size = 16384")
        self.db.executescript(SCHEMA)
        self.read = 0
        self.reasons: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.has_notes = self.has_ingested = False

    def add(self, parsed: ParsedBatch) -> None:
        """Store the next batch. One assembled from fragments already has absolute positions."""
        offset = self.read if parsed.read else 0
        self.read += parsed.read
        fragments = ((kind, name, offset + i, body) for kind, name, i, body in parsed.fragments)
        self.db.executemany("insert into fragments values (?, ?, ?, ?)", fragments)
        for chat in parsed.chats:
            (number,) = self.db.execute(ADD_HEAD, (offset + chat.position, *chat[1:8])).fetchone()
            self.db.execute(ADD_BODY, (number, chat.content, *chat[8:]))
            self.has_ingested |= chat.ingested
        self.db.executemany("insert into notes values (?)", ((dumps(n),) for n in parsed.notes))
        self.has_notes |= bool(parsed.notes)
        self.db.executemany("insert or ignore into gaps values (?, ?)", parsed.gaps)
        self.set_aside(parsed.aside)

    def fragments(self) -> Iterator[FragmentGroup]:
        self.db.execute("create index by_name on fragments (kind, name)")
        rows = self.db.execute("select * from fragments order by kind, name, rowid")
        for (kind, name), group in groupby(rows, key=lambda row: row[:2]):
            found = list(group)
            yield FragmentGroup(kind, name, found[0][2], [row[3] for row in found])

    def drop_earlier_output(self) -> None:
        """Set aside rows from an earlier ingest whose original records are in the input too."""
        error = Unreadable("repeated", "ingest wrote it before, from records that are here too")
        for (number,) in self.db.execute(REPEATED).fetchall() if self.has_ingested else ():
            chat = ParsedChat(**loads(self.load(number)[0]))
            self.set_aside([SetAside.of(f"the row {chat.id}", error, chat_to_row(chat))])

    def load(self, number: int) -> tuple[bytes, list[bytes]]:
        """A chat and the feedback notes matched to it, oldest first, all as JSON."""
        (body,) = self.db.execute("select body from bodies where n = ?", (number,)).fetchone()
        query = "select body from matches where n = ? order by time, note"
        notes = self.db.execute(query, (number,)) if self.has_notes else ()
        return body, [note for (note,) in notes]

    def set_aside(self, records: Iterable[SetAside]) -> None:
        for reason, example, line in records:
            self.reasons[reason] += 1
            self.examples.setdefault(reason, example)
            self.db.execute("insert into aside values (?)", (line,))

    def set_aside_lines(self) -> Iterator[str]:
        return (body.decode() + "\n" for (body,) in self.db.execute("select body from aside"))
