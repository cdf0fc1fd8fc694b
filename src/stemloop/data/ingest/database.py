"""The temporary SQLite database that holds everything read so far, so that memory stays flat."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from stemloop.chat.json_text import dumps, loads
from stemloop.data.ingest.parsed_batch import ParsedBatch, SetAside, StagedChat
from stemloop.errors import Unreadable
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.formats.traces import chat_to_row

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


class FragmentGroup(NamedTuple):
    kind: str  # "trace" for the spans of a trace, or "half" for the halves of a call
    name: str
    position: int
    bodies: list[bytes]


class IngestDatabase:
    def __init__(self) -> None:
        # With no name, SQLite unlinks the file at once, so even a kill leaves nothing behind.
        self.db = sqlite3.connect("")
        self.db.execute("pragma page_size = 16384")
        self.db.executescript(SCHEMA)
        self.read = 0
        self.reasons: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.has_notes = self.has_ingested = False

    def close(self) -> None:
        self.db.close()

    def add(self, parsed: ParsedBatch) -> None:
        """Store the next batch. One assembled from fragments already has absolute positions."""
        offset = self.read if parsed.read else 0
        self.read += parsed.read
        fragments = ((kind, name, offset + i, body) for kind, name, i, body in parsed.fragments)
        self.db.executemany("insert into fragments values (?, ?, ?, ?)", fragments)
        for chat in parsed.chats:
            self._add_chat(chat, offset)
        self.db.executemany("insert into notes values (?)", ((dumps(n),) for n in parsed.notes))
        self.has_notes |= bool(parsed.notes)
        self.db.executemany("insert or ignore into gaps values (?, ?)", parsed.gaps)
        self.set_aside(parsed.aside)

    def _add_chat(self, chat: StagedChat, offset: int) -> None:
        (number,) = self.db.execute(ADD_HEAD, (offset + chat.position, *chat[1:8])).fetchone()
        self.db.execute(ADD_BODY, (number, chat.content, *chat[8:]))
        self.has_ingested |= chat.ingested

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
