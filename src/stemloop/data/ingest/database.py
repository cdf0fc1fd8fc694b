"""What has been read so far, in a temporary database, so that memory stays flat."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from stemloop.chat.json_text import dumps, loads
from stemloop.data.ingest.parsed_batch import ParsedBatch, SetAside, StagedChat
from stemloop.errors import Unreadable
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.formats.traces import chat_to_row

SCHEMA = """
pragma journal_mode = off; pragma synchronous = off; pragma cache_size = -65536;
create table pieces (kind text, name text, place integer, body blob);
create table heads (n integer primary key, place integer, id text, source text, content blob,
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
# A request that is logged again keeps its place, and takes the later row's content.
ADD_HEAD = """
insert into heads (place, id, source, content, time, links, opening, ingested)
values (?, ?, ?, ?, ?, ?, ?, ?)
on conflict (id, content) do update set links = excluded.links
on conflict (id, source) do update set links = excluded.links, content = excluded.content
returning n
"""
# Unless the later row is a copy from before the feedback came.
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

FragmentGroup = tuple[
    str, str, int, list[bytes]
]  # the kind, name, place and pieces of a trace or a pair


class IngestDatabase:
    def __init__(self) -> None:
        # With no name, SQLite unlinks the file as it opens it, so even a kill leaves nothing.
        self.db = sqlite3.connect("")
        self.db.execute("pragma page_size = 16384")
        self.db.executescript(SCHEMA)
        self.read = 0
        self.reasons: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.has_notes = self.has_ingested = False

    def close(self) -> None:
        self.db.close()

    def add(self, staged: ParsedBatch) -> None:
        """The next batch. One made from pieces has read nothing, and knows its places."""
        offset = self.read if staged.read else 0
        self.read += staged.read
        pieces = ((kind, name, offset + place, body) for kind, name, place, body in staged.pieces)
        self.db.executemany("insert into pieces values (?, ?, ?, ?)", pieces)
        for chat in staged.chats:
            self._add_chat(chat, offset)
        self.db.executemany("insert into notes values (?)", ((dumps(n),) for n in staged.notes))
        self.has_notes |= bool(staged.notes)
        self.db.executemany("insert or ignore into gaps values (?, ?)", staged.gaps)
        self.set_aside(staged.aside)

    def _add_chat(self, chat: StagedChat, offset: int) -> None:
        (number,) = self.db.execute(ADD_HEAD, (offset + chat.place, *chat[1:8])).fetchone()
        self.db.execute(ADD_BODY, (number, chat.content, *chat[8:]))
        self.has_ingested |= chat.ingested

    def groups(self) -> Iterator[FragmentGroup]:
        self.db.execute("create index by_name on pieces (kind, name)")
        rows = self.db.execute("select * from pieces order by kind, name, rowid")
        for (kind, name), group in groupby(rows, key=lambda row: row[:2]):
            found = list(group)
            yield kind, name, found[0][2], [row[3] for row in found]

    def drop_earlier_output(self) -> None:
        """Rows that ingest once wrote give way to the records that they were made from."""
        error = Unreadable("repeated", "ingest wrote it before, from records that are here too")
        for (number,) in self.db.execute(REPEATED).fetchall() if self.has_ingested else ():
            (body,) = self.db.execute("select body from bodies where n = ?", (number,)).fetchone()
            chat = ParsedChat(**loads(body))
            self.set_aside([SetAside.of(f"the row {chat.id}", error, chat_to_row(chat))])

    def chat(self, number: int) -> tuple[bytes, list[bytes]]:
        """A part, and the notes that were matched to it, oldest first. All are JSON."""
        (body,) = self.db.execute("select body from bodies where n = ?", (number,)).fetchone()
        query = "select body from matches where n = ? order by time, note"
        notes = self.db.execute(query, (number,)) if self.has_notes else ()
        return body, [note for (note,) in notes]

    def set_aside(self, found: Iterable[SetAside]) -> None:
        for reason, example, line in found:
            self.reasons[reason] += 1
            self.examples.setdefault(reason, example)
            self.db.execute("insert into aside values (?)", (line,))

    def aside(self) -> Iterator[str]:
        return (body.decode() + "\n" for (body,) in self.db.execute("select body from aside"))
