"""Successive requests become one conversation.

A part carries on from another if it begins with all that the other said, or if it names a history
that the provider kept. A part is absorbed by one successor at most, so each reply is learned once.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from stemloop.chat.json_text import loads
from stemloop.data.ingest.database import IngestDatabase
from stemloop.formats.parsed_chat import ParsedChat, extend_chat, merge_split_turns, prepend_history
from stemloop.records import Json

MAX_CLOCK_SKEW = 5  # seconds by which clocks may put a request before the one that it follows
# Users do edit a message now and then. A prefix with more continuations than this for each time
# that it was said is a few-shot prompt.
MAX_BRANCHES = 1.5
SCHEMA = """
create table offers (handle text, time real, place integer, n integer,
    primary key (handle, time, place, n)) without rowid;
create table chosen (n integer primary key, handle text, next text);
"""
FEW_SHOT_PREFIXES = f"""
select handle from chosen group by handle having count(distinct next) > 1 and
count(distinct next) > {MAX_BRANCHES} * (select count(*) from offers where handle = chosen.handle)
"""
BEFORE = """
select time, place, n from offers where handle = ? and (time, place, n) < (?, ?, ?)
order by time desc, place desc, n desc limit 1
"""
LINKED = "where length(links) > 2"  # a whole conversation has {}
GAP = "select 1 from gaps where thread = ? and time > ? and time < ?"
AFTER = """
select time, place, n from offers where handle = ? and (time, place, n) > (?, ?, ?)
order by time, place, n limit 1
"""


class Step(NamedTuple):
    """A part and its feedback, as JSON, and how it follows the step before it."""

    body: bytes
    notes: list[bytes]
    appended: bool  # it holds only the newest messages
    carries_on: bool  # or else it is a branch, with what came before as its context
    follows_gap: bool  # a call of its thread was lost before it


def find_conversations(spool: IngestDatabase) -> Iterator[list[Step]]:
    """The steps of each conversation, in the order of the input."""
    links = _Links(spool)
    for (number,) in spool.db.execute("select n from heads order by place, n"):
        if links.absorber[number]:
            continue
        path = [number]
        while parent := links.parent[path[-1]]:
            if links.absorber[parent] != path[-1] and not links.appended[path[-1]]:
                break
            path.append(parent)
        yield [
            Step(
                *spool.chat(n),
                bool(links.appended[n]),
                links.absorber[links.parent[n]] == n,
                n in links.cut_off,
            )
            for n in reversed(path)
        ]


def merge_steps(steps: list[Step], chats: list[ParsedChat]) -> ParsedChat:
    whole = chats[0]
    if steps[0].follows_gap:
        whole.previous = "lost"
    for step, chat in zip(steps[1:], chats[1:], strict=True):
        if step.appended:
            prepend_history(chat, whole.messages)
            chat.tools = chat.tools or whole.tools
        if step.carries_on:
            ids = [*whole.meta.get("joined", [whole.id]), *chat.meta.get("joined", [chat.id])]
            extend_chat(whole, chat)
            whole.meta["joined"] = ids
        else:
            chat.previous, whole = whole.previous, chat
    merge_split_turns(whole)
    return whole


class _Links:
    """For each part, by number: its `parent`, and the `absorber` that carries it on."""

    def __init__(self, spool: IngestDatabase) -> None:
        self.db = db = spool.db
        size = (db.execute("select max(n) from heads").fetchone()[0] or 0) + 1
        self.parent, self.absorber = array("q", [0]) * size, array("q", [0]) * size
        self.appended = bytearray(size)
        self.ahead: set[int] = set()  # parents that were logged after their successors
        self.cut_off: set[int] = set()  # parts that follow a lost call of their thread
        db.executescript(SCHEMA)
        offers = ((handle, *order) for order, links in self._heads() for handle in links["offers"])
        db.executemany("insert or ignore into offers values (?, ?, ?, ?)", offers)
        for (_, _, number), links in self._heads():
            for handle, following in links["prefixes"]:
                if db.execute("select 1 from offers where handle = ?", (handle,)).fetchone():
                    db.execute("insert into chosen values (?, ?, ?)", (number, handle, following))
                    break
        shared = {handle for (handle,) in db.execute(FEW_SHOT_PREFIXES)}
        query = "select time, place, n, links, handle from heads left join chosen using (n)"
        for *order, spelt, handle in db.execute(f"{query} {LINKED} order by time, place, n"):
            links = loads(spelt)
            if handle and handle not in shared and not links["failed"]:
                self._extend(handle, order)
            elif "after" in links and not handle:
                self._append(links, order)

    def _heads(self) -> Iterator[tuple[list[float], Json]]:
        for *order, spelt in self.db.execute(f"select time, place, n, links from heads {LINKED}"):
            yield order, loads(spelt)

    def _extend(self, handle: str, order: list[int]) -> None:
        """Of the parts that said the same, the latest before this one that is still free."""
        while found := self._nearest(handle, order, MAX_CLOCK_SKEW):
            query = "delete from offers where (handle, time, place, n) = (?, ?, ?, ?)"
            self.db.execute(query, (handle, *found))
            if not self.absorber[found[2]] and self._link(order, found):
                self.absorber[found[2]] = order[2]
                return

    def _append(self, links: Json, order: list[int]) -> None:
        in_thread = links["after"].startswith("thread")
        if not (found := self._nearest(links["after"], order, None if in_thread else 1e12)):
            return
        if in_thread and self.parent[found[2]] and not self.appended[found[2]]:
            return  # this thread's client sends the history, so a request with none starts afresh
        if in_thread and self.db.execute(GAP, (links["thread"], found[0], order[0])).fetchone():
            self.cut_off.add(order[2])
            return
        if in_thread and not self.parent[found[2]]:
            (spelt,) = self.db.execute("select links from heads where n = ?", found[2:]).fetchone()
            if loads(spelt).get("asked") == links.get("asked"):  # the opening, asked again
                return
        if self._link(order, found):
            self.appended[order[2]] = True
            if not self.absorber[found[2]] and not links["failed"]:
                self.absorber[found[2]] = order[2]

    def _nearest(self, handle: str, order: list[int], slack: float | None) -> list[int] | None:
        found = self.db.execute(BEFORE, (handle, *order)).fetchone()
        if not found and slack is not None:
            found = self.db.execute(AFTER, (handle, *order)).fetchone()
            if found and order[0] and found[0] > order[0] + slack:
                return None
        return list(found) if found else None

    def _link(self, order: list[int], found: list[int]) -> bool:
        """Unless it would close a ring."""
        number, above = order[2], found[2]
        while number in self.ahead and above and above != number:
            above = self.parent[above]
        if above == number:
            return False
        if found > order:
            self.ahead.add(found[2])
        self.parent[number] = found[2]
        return True
