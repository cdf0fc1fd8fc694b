"""What has been read so far, in a temporary database, so that memory stays flat."""

import hashlib
import sqlite3
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import orjson

from stemloop.errors import Unreadable, first_line
from stemloop.formats.parts import Part, preamble, said, signature
from stemloop.formats.rows import row_of
from stemloop.records import Json

SET_ASIDE_FORMAT = 1
SCHEMA = """
pragma journal_mode = off; pragma synchronous = off; pragma cache_size = -65536;
create table pieces (kind text, name text, place integer, body blob);
create table heads (n integer primary key, id text, source text, content blob, time real,
    place integer, links blob, opening integer, ingested integer,
    unique (id, content), unique (id, source));
create table bodies (n integer primary key, body blob);
create table notes (response text, body blob);
create index by_response on notes (response);
create table gaps (thread text, time real, primary key (thread, time));
create table aside (body blob);
"""
# A request that is logged again keeps its place, and takes the later row's content.
UPSERT = """
insert into heads (id, source, content, time, place, links, opening, ingested)
values (?, ?, ?, ?, ?, ?, ?, ?)
on conflict (id, content) do update set links = excluded.links
on conflict (id, source) do update set links = excluded.links, content = excluded.content
returning n
"""
REPEATED = """
delete from heads where ingested and opening in (select opening from heads where not ingested)
returning n
"""


class Spool:
    def __init__(self) -> None:
        # With no name, SQLite unlinks the file as it opens it, so even a kill leaves nothing.
        self.db = sqlite3.connect("")
        self.db.execute("pragma page_size = 16384")
        self.db.executescript(SCHEMA)
        self.read = 0
        self.reasons: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.has_notes = self.has_ingested = False
        self.parts = 0

    def close(self) -> None:
        self.db.close()

    def add_pieces(self, kind: str, name: str, pieces: list[Any]) -> None:
        """Keep what makes sense only with the rest of its trace, or of its batch request."""
        row = (kind, str(name), self.read, orjson.dumps(pieces))
        self.db.execute("insert into pieces values (?, ?, ?, ?)", row)

    def groups(self) -> Iterator[tuple[str, str, int, list[Any]]]:
        """The kind, name, place and pieces of each."""
        self.db.execute("create index by_name on pieces (kind, name)")
        rows = self.db.execute("select * from pieces order by kind, name, rowid")
        for (kind, name), group in groupby(rows, key=lambda row: row[:2]):
            found = list(group)
            yield kind, name, found[0][2], [p for row in found for p in orjson.loads(row[3])]

    def add_part(
        self, part: Part, place: int, source: str | None = None, ingested: bool = False
    ) -> None:
        """With `source`, the part replaces any other of its id from there."""
        content, links = _links(part)
        given = None if part.id is None else str(part.id)
        part.id = given or content.hex()
        if part.whole:  # a file's own ids may repeat, and its rows are all kept
            given = None
        if ingested:  # so that it never replaces the record that it came from
            given, self.has_ingested = given and f"ingested {given}", True
        opening = hash((part.id, *map(signature, part.messages[part.start : part.start + 1])))
        head = (given, source, content, part.time or 0, place, orjson.dumps(links))
        (number,) = self.db.execute(UPSERT, (*head, opening, ingested)).fetchone()
        if number <= self.parts and not part.scores:  # a copy from before the feedback came
            old = self.part(number)
            if old.scores and old.messages == part.messages:
                return
        self.parts = max(self.parts, number)
        self.db.execute("insert or replace into bodies values (?, ?)", (number, orjson.dumps(part)))

    def drop_earlier_output(self) -> None:
        """Rows that ingest once wrote give way to the records that they were made from."""
        for (number,) in self.db.execute(REPEATED).fetchall() if self.has_ingested else ():
            part = self.part(number)
            error = Unreadable("repeated", "ingest wrote it before, from records that are here too")
            self.set_aside(f"the row {part.id}", error, row_of(part))

    def add_gap(self, thread: str, time: float | None) -> None:
        """A call of the thread was lost."""
        self.db.execute("insert or ignore into gaps values (?, ?)", (thread, time))

    def part(self, number: int) -> Part:
        (body,) = self.db.execute("select body from bodies where n = ?", (number,)).fetchone()
        return Part(**orjson.loads(body))

    def add_note(self, response: str, note: Json) -> None:
        self.db.execute("insert into notes values (?, ?)", (str(response), orjson.dumps(note)))
        self.has_notes = True

    def take_notes(self, responses: list[str]) -> Iterator[Json]:
        for response in responses if self.has_notes else ():
            query = "delete from notes where response = ? returning body"
            for (body,) in self.db.execute(query, (str(response),)).fetchall():
                yield orjson.loads(body)

    def notes_left(self) -> Iterator[tuple[str, Json]]:
        return ((name, orjson.loads(body)) for name, body in self.db.execute("select * from notes"))

    def set_aside(self, where: str, error: Exception, record: Any) -> None:
        reason, cause = "malformed", f"it is not as its format says ({first_line(error)})"
        if isinstance(error, Unreadable):
            reason, cause = error.reason, str(error)
        self.reasons[reason] += 1
        self.examples.setdefault(reason, f"{where}: {cause}")
        row = {"set_aside_format": SET_ASIDE_FORMAT, "where": where, "reason": reason}
        body = orjson.dumps(row | {"cause": cause, "record": record}, default=str)
        self.db.execute("insert into aside values (?)", (body,))

    def aside(self) -> Iterator[str]:
        return (body.decode() + "\n" for (body,) in self.db.execute("select body from aside"))


def _links(part: Part) -> tuple[bytes, Json]:
    """A digest of the part, the handles that it offers, and those that it looks for.

    A prefix's handle covers the session, the user and the calls' ids, which tell like ones apart.
    """
    digest = hashlib.sha256(str(part.meta.get("session")).encode())
    digest.update(str(part.user or "").encode())
    marks = []
    for message in part.messages:
        digest.update(signature(message))
        for call in message.get("tool_calls", ()):
            digest.update(str(call.get("id")).encode())
        marks.append(digest.digest()[:12])
    content = digest.digest()[:12]
    if part.whole:
        return content, {}
    messages, head, end = part.messages, preamble(part.messages), len(said(part.messages))
    earlier = [i for i in range(part.start) if messages[i]["role"] == "assistant"]
    system = marks[head - 1].hex() if head else ""
    links: Json = {"failed": part.status == "error", "offers": []}
    if part.start < end:
        links["offers"] = [marks[end - 1].hex(), *(f"response {r}" for r in part.responses[-1:])]
        calls = messages[end - 1].get("tool_calls", ())
        links["offers"] += [f"call {call['id']}" for call in calls if "id" in call]
        if part.thread:
            links["offers"] += {f"thread {part.thread} {system}", f"thread {part.thread} "}
    following = [*marks[1:], b""]
    links["prefixes"] = [[marks[i].hex(), following[i].hex()] for i in reversed(earlier)]
    if part.previous:
        links["after"] = f"response {part.previous}"
    elif head < len(messages) and messages[head]["role"] == "tool":
        links["after"] = f"call {messages[head].get('tool_call_id')}"
    elif part.thread and not earlier:
        links["after"], links["thread"] = f"thread {part.thread} {system}", str(part.thread)
    if part.thread and 0 < part.start <= len(marks):
        links["asked"] = marks[part.start - 1].hex()
    return content, links
