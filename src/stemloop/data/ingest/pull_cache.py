"""The local copy of records pulled from servers: a SQLite file next to the output.

Each page is saved in one transaction with its cursor, so a kill loses nothing.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stemloop.chat.json_text import dumps, loads
from stemloop.errors import InputError, check_version
from stemloop.formats.json_stream import Record
from stemloop.records import Json

PULLED_FORMAT = 1
SCHEMA = f"""
begin;
create table if not exists records (feed text, id text, body blob, primary key (feed, id));
create table if not exists cursors (feed text primary key, low real, high real);
pragma user_version = {PULLED_FORMAT};
commit;
"""
UPSERT = """
insert into records values (?, ?, ?)
on conflict do update set body = excluded.body where body != excluded.body
"""


@dataclass(frozen=True)
class Page:
    """Records by id. With this page, the range is complete up to the time `reached`."""

    records: dict[str, Json]
    reached: float


class Feed(Protocol):
    """A remote source of records. `name` identifies it, and must hold no secret.

    A time range counts as pulled as far as its pages reach. With no page, it is requested again.
    """

    name: str

    def pages(self, start: float, end: float) -> Iterator[Page]: ...


class PullCache:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def pull(self, feed: Feed, since: float, until: float, overlap: float) -> int:
        """Fetch what is not cached yet, and the last `overlap` seconds. Counts new records."""
        query = "select low, high from cursors where feed = ?"
        low, high = self.db.execute(query, (feed.name,)).fetchone() or (since, since)
        if since > high or until < low:  # a cursor covers one unbroken range
            low = high = since
        new = 0
        if since < low:
            covered = False
            for page in feed.pages(since, low):
                new += self._save(feed, page, low, high)
                covered = page.reached >= low
            if covered:
                low = since
                self._save(feed, Page({}, low), low, high)
        if (start := max(since, high - overlap)) < until:
            for page in feed.pages(start, until):
                new += self._save(feed, page, low, max(high, page.reached))
        return new

    def _save(self, feed: Feed, page: Page, low: float, high: float) -> int:
        rows = [(feed.name, name, dumps(record)) for name, record in page.records.items()]
        with self.db:
            new = self.db.executemany(UPSERT, rows).rowcount
            self.db.execute("replace into cursors values (?, ?, ?)", (feed.name, low, high))
        return new

    def records(self, feed: Feed) -> Iterator[Record]:
        query = "select id, body from records where feed = ? order by rowid"
        for name, body in self.db.execute(query, (feed.name,)):
            yield Record(f"{feed.name}, {name}", loads(body))


@contextmanager
def open_pull_cache(path: Path) -> Iterator[PullCache]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=60)) as db:
        try:
            (version,) = db.execute("pragma user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} is damaged ({error}); delete it to pull afresh") from error
        check_version(version or PULLED_FORMAT, PULLED_FORMAT, path)  # a new file has 0
        db.executescript(SCHEMA)
        yield PullCache(db)
