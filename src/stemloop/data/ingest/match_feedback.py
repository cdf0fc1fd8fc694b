"""Finding the reply that each piece of feedback names."""

from typing import NamedTuple

from stemloop.chat.json_text import dumps, loads
from stemloop.data.ingest.database import IngestDatabase
from stemloop.data.ingest.parsed_batch import SetAside
from stemloop.errors import Unreadable
from stemloop.formats.feedback import Feedback
from stemloop.formats.verdicts import is_approval
from stemloop.records import Json

NAMES = """
create table names as select each.key as name, each.value as key, n, sheet
from heads join bodies using (n), json_each(cast(bodies.names as text)) as each;
create index by_id on names (name);
"""
MOST = 100  # parts under one id. More than that, and it is no id of a response


class _Named(NamedTuple):
    key: str
    chat: int
    sheet: bool


def match_feedback(spool: IngestDatabase) -> None:
    db = spool.db
    if not spool.has_notes:
        return
    db.executescript(NAMES)
    query = f"select key, n, sheet from names where name = ? limit {MOST}"
    for number, body in db.execute("select rowid, body from notes"):
        note = loads(body)
        named = [_Named(*row) for row in db.execute(query, (note["response"],))]
        for name in note["other_ids"] if named else ():
            named += [_Named(*row) for row in db.execute(query, (name,))]
        chats = _of_call(spool, note, named) if note["key"] else _of_record(spool, note, named)
        rows = ((chat, note["time"], number, dumps(note)) for chat in chats)
        db.executemany("insert into matches values (?, ?, ?, ?)", rows)


def _of_call(spool: IngestDatabase, note: Json, named: list[_Named]) -> list[int]:
    """A sheet's row gives way to the logged call that it repeats, which has the whole history."""
    same = [one for one in named if one.key == note["key"]]
    logged = [one for one in (named if note["certain"] else same) if not one.sheet]
    if not note["sheet"] or len({one.key for one in logged}) != 1:
        return [one.chat for one in same]
    spool.db.executemany("delete from heads where n = ?", [(o.chat,) for o in same if o.sheet])
    return [one.chat for one in logged]


def _of_record(spool: IngestDatabase, note: Json, named: list[_Named]) -> list[int]:
    """If an id names several replies, none gets the feedback, and a complaint masks them all."""
    named = [one for one in named if not one.sheet] or named
    if len({one.key for one in named}) == 1:
        return sorted({one.chat for one in named})
    cause = "it is feedback on a response that is in no source"
    if named:
        cause = "its id names several different replies; give the response's id as response_id"
    record = {"id": note["response"]} | {k: v for k, v in note["feedback"].items() if v}
    spool.set_aside([SetAside.of(note["where"], Unreadable("unpaired", cause), record)])
    if is_approval(Feedback(**note["feedback"])):
        return []
    note["feedback"] = {"masked": True}
    return sorted({one.chat for one in named})
