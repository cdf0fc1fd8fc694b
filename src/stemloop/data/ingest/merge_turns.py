"""Step 4: merging successive requests into one conversation.

A chat continues another if it starts with all of that one's messages, or names a history that the
provider kept. Only one continuation absorbs each chat, so that each reply is learned once. Any
other is a branch, and has those messages only as context.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from stemloop.chat.json_text import loads
from stemloop.data.ingest.database import IngestDatabase, LinkKeys
from stemloop.formats.parsed_chat import ParsedChat, extend_chat, merge_split_turns, prepend_history

MAX_CLOCK_SKEW = 5  # seconds by which a request may seem to precede the one that it follows
# Users sometimes edit a message, which branches the conversation. A prefix with more branches than
# this for each time that it was logged is a few-shot prompt instead.
MAX_BRANCHES = 1.5
SCHEMA = """
create table offers (key text, time real, position integer, n integer,
    primary key (key, time, position, n)) without rowid;
create table chosen (n integer primary key, key text, next text);
"""
FEW_SHOT_PREFIXES = f"""
select key from chosen group by key having count(distinct next) > 1 and
count(distinct next) > {MAX_BRANCHES} * (select count(*) from offers where key = chosen.key)
"""
BEFORE = """
select time, position, n from offers where key = ? and (time, position, n) < (?, ?, ?)
order by time desc, position desc, n desc limit 1
"""
LINKED = "where length(links) > 2"  # the links of a whole conversation are {}
GAP = "select 1 from gaps where thread = ? and time > ? and time < ?"
AFTER = """
select time, position, n from offers where key = ? and (time, position, n) > (?, ?, ?)
order by time, position, n limit 1
"""


class Step(NamedTuple):
    """A chat and its feedback, as JSON, and how it follows the previous step."""

    body: bytes
    notes: list[bytes]
    appended: bool  # it holds only the newest messages
    continues: bool  # otherwise it is a branch
    follows_gap: bool  # an earlier call of its thread was lost


def find_conversations(database: IngestDatabase) -> Iterator[list[Step]]:
    """The steps of each conversation, in the order of the input."""
    links = _Links(database)
    for (number,) in database.db.execute("select n from heads order by position, n"):
        if links.absorber[number]:
            continue
        path = [number]
        while parent := links.parent[path[-1]]:
            if links.absorber[parent] != path[-1] and not links.appended[path[-1]]:
                break
            path.append(parent)
        yield [links.step(n, *database.load(n)) for n in reversed(path)]


def merge_steps(steps: list[Step], chats: list[ParsedChat]) -> ParsedChat:
    """Merge the parsed chats of a conversation's steps into one."""
    merged = chats[0]
    if steps[0].follows_gap:
        merged.previous = "lost"
    for step, chat in zip(steps[1:], chats[1:], strict=True):
        if step.appended:
            prepend_history(chat, merged.messages)
            chat.tools = chat.tools or merged.tools
        if step.continues:
            ids = [*merged.meta.get("joined", [merged.id]), *chat.meta.get("joined", [chat.id])]
            extend_chat(merged, chat)
            merged.meta["joined"] = ids
        else:
            chat.previous, merged = merged.previous, chat
    merge_split_turns(merged)
    return merged


class _Links:
    """Arrays by chat number: the `parent` that each follows, and the `absorber` that continues it.

    An `order` is a chat's [time, position, number].
    """

    def __init__(self, database: IngestDatabase) -> None:
        self.db = db = database.db
        size = (db.execute("select max(n) from heads").fetchone()[0] or 0) + 1
        self.parent, self.absorber = array("q", [0]) * size, array("q", [0]) * size
        self.appended = bytearray(size)
        self.ahead: set[int] = set()  # parents that were logged after their successors
        self.after_gap: set[int] = set()  # chats that follow a lost call of their thread
        db.executescript(SCHEMA)
        offers = ((key, *order) for order, links in self._heads() for key in links["offers"])
        db.executemany("insert or ignore into offers values (?, ?, ?, ?)", offers)
        for (_, _, number), links in self._heads():
            for key, following in links["prefixes"]:
                if db.execute("select 1 from offers where key = ?", (key,)).fetchone():
                    db.execute("insert into chosen values (?, ?, ?)", (number, key, following))
                    break
        shared = {key for (key,) in db.execute(FEW_SHOT_PREFIXES)}
        query = "select time, position, n, links, key from heads left join chosen using (n)"
        for *order, text, key in db.execute(f"{query} {LINKED} order by time, position, n"):
            links = loads(text)
            if key and key not in shared and not links["failed"]:
                self._extend(key, order)
            elif "after" in links and not key:
                self._append(links, order)

    def step(self, n: int, body: bytes, notes: list[bytes]) -> Step:
        continues = self.absorber[self.parent[n]] == n
        return Step(body, notes, bool(self.appended[n]), continues, n in self.after_gap)

    def _heads(self) -> Iterator[tuple[list[float], LinkKeys]]:
        for *order, text in self.db.execute(f"select time, position, n, links from heads {LINKED}"):
            yield order, loads(text)

    def _extend(self, key: str, order: list[int]) -> None:
        """Link a chat that repeats its history to the latest unabsorbed chat with that history."""
        while found := self._nearest(key, order, MAX_CLOCK_SKEW):
            query = "delete from offers where (key, time, position, n) = (?, ?, ?, ?)"
            self.db.execute(query, (key, *found))
            if not self.absorber[found[2]] and self._link(order, found):
                self.absorber[found[2]] = order[2]
                return

    def _append(self, links: LinkKeys, order: list[int]) -> None:
        """Link a chat that has only its newest messages to the chat that it names."""
        in_thread = links["after"].startswith("thread")
        if not (found := self._nearest(links["after"], order, None if in_thread else 1e12)):
            return
        if in_thread and self.parent[found[2]] and not self.appended[found[2]]:
            return  # this client sends the history, so a request without one starts afresh
        if in_thread and self.db.execute(GAP, (links["thread"], found[0], order[0])).fetchone():
            self.after_gap.add(order[2])
            return
        if in_thread and not self.parent[found[2]]:
            (text,) = self.db.execute("select links from heads where n = ?", found[2:]).fetchone()
            if loads(text).get("prompt") == links.get("prompt"):  # a retry of the first request
                return
        if self._link(order, found):
            self.appended[order[2]] = True
            if not self.absorber[found[2]] and not links["failed"]:
                self.absorber[found[2]] = order[2]

    def _nearest(self, key: str, order: list[int], slack: float | None) -> list[int] | None:
        found = self.db.execute(BEFORE, (key, *order)).fetchone()
        if not found and slack is not None:
            found = self.db.execute(AFTER, (key, *order)).fetchone()
            if found and order[0] and found[0] > order[0] + slack:
                return None
        return list(found) if found else None

    def _link(self, order: list[int], found: list[int]) -> bool:
        """Set the parent, unless that would make a cycle."""
        number, above = order[2], found[2]
        while number in self.ahead and above and above != number:
            above = self.parent[above]
        if above == number:
            return False
        if found > order:
            self.ahead.add(found[2])
        self.parent[number] = found[2]
        return True
