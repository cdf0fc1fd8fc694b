"""Step 3: matching each piece of feedback to the reply that it names by id."""

from dataclasses import asdict, replace
from itertools import groupby
from typing import NamedTuple

from stemloop.chat.json_text import dumps, loads
from stemloop.data.ingest.database import FeedbackNote, IngestDatabase, SetAside, reply_key
from stemloop.errors import Unreadable
from stemloop.formats.feedback import Feedback
from stemloop.formats.verdicts import is_approval

SCHEMA = """
create table names (name text, key text, n integer, sheet integer);
create index by_key on names (name, key);
create index by_sheet on names (name, sheet);
"""
# The replies whose ids some note mentions. Only these need to be hashed.
MENTIONED = """
select n, sheet, each.key, each.value
from heads join bodies using (n), json_each(cast(bodies.names as text)) as each
where each.key in (
    select json_extract(cast(body as text), '$.response') from notes
    union select value from notes, json_each(cast(body as text), '$.other_ids'))
order by n
"""
MAX_COPIES = 100  # an id that more chats share is ambiguous, even if their replies are the same


class _Candidate(NamedTuple):
    key: str  # `reply_key` of the reply that has the id
    chat: int
    sheet: bool


def match_feedback(database: IngestDatabase) -> None:
    """Fill the table `matches`, from which each chat later gets its feedback."""
    if database.has_notes:
        matcher = _Matcher(database)
        for (body,) in database.db.execute("select body from notes"):
            note = FeedbackNote.load(body)
            (matcher.match_call if note.key else matcher.match_record)(note)


class _Matcher:
    """Feedback with an ambiguous id goes to no reply, but a complaint masks all that it may mean.

    Each such group is masked only once, and other look-ups are capped, so the work is linear.
    """

    def __init__(self, database: IngestDatabase) -> None:
        self.database, self.db = database, database.db
        self.masked: set[tuple[str, str, object]] = set()
        self.count = 0  # orders the notes that have the same time
        self.db.executescript(SCHEMA)
        for (n, sheet), replies in groupby(self.db.execute(MENTIONED), lambda row: row[:2]):
            messages = loads(database.load(n)[0])["messages"]
            rows = [(name, reply_key(messages, at), n, sheet) for _, _, name, at in replies]
            self.db.executemany("insert into names values (?, ?, ?, ?)", rows)

    def match_call(self, note: FeedbackNote) -> None:
        """Give a rated call's feedback to every copy of that call."""
        targets = copies = self._find(note.response, "key", note.key)
        if note.sheet:  # prefer the logged call that the row repeats, which has the whole history
            logged = [one for one in copies if not one.sheet]
            if note.certain:
                logged = self._find(note.response, "sheet", False)
            if len({one.key for one in logged}) == 1:
                rows = [(one.chat,) for one in copies if one.sheet]
                self.db.executemany("delete from heads where n = ?", rows)
                targets = logged
        if len(targets) <= MAX_COPIES:
            self._give(note, targets)
        else:
            self._mask_if_complaint(note, note.response, "key", targets[0].key)

    def match_record(self, note: FeedbackNote) -> None:
        """Give a separate feedback record to its reply, or set it aside."""
        exists = self.db.execute("select 1 from names where name = ?", (note.response,)).fetchone()
        ids = [note.response, *note.other_ids] if exists else []
        for sheet in (False, True):  # logged calls come before rows of a sheet
            if found := {one for name in ids for one in self._find(name, "sheet", sheet)}:
                break
        if len({one.key for one in found}) == 1 and len(found) <= MAX_COPIES:
            return self._give(note, list(found))
        cause = "it is feedback on a response that is in no source"
        if found:
            cause = "its id names several different replies; give the response's id as response_id"
        record = {"id": note.response} | {k: v for k, v in asdict(note.feedback).items() if v}
        self.database.set_aside([SetAside.of(note.where, Unreadable("unpaired", cause), record)])
        for name in ids:
            self._mask_if_complaint(note, name, "sheet", sheet)

    def _find(
        self, name: str, column: str, value: object, limit: int = MAX_COPIES + 1
    ) -> list[_Candidate]:
        query = f"select key, n, sheet from names where name = ? and {column} = ? limit ?"
        return [_Candidate(*row) for row in self.db.execute(query, (name, value, limit))]

    def _mask_if_complaint(self, note: FeedbackNote, name: str, column: str, value: object) -> None:
        if (name, column, value) not in self.masked and not is_approval(note.feedback):
            self.masked.add((name, column, value))
            mask = replace(note, response=name, feedback=Feedback(masked=True))
            self._give(mask, self._find(name, column, value, limit=-1))

    def _give(self, note: FeedbackNote, targets: list[_Candidate]) -> None:
        self.count += 1
        body = dumps(note)
        rows = ((one.chat, note.time, self.count, body) for one in targets)
        self.db.executemany("insert into matches values (?, ?, ?, ?)", rows)
