"""The third pass: a batch of chats, with what was decided about them, becomes lines of files."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from stemloop.chat.messages import shown
from stemloop.data.curate.chats import Chat, row_of
from stemloop.data.curate.fingerprints import name_of
from stemloop.data.curate.ledger import Table
from stemloop.data.curate.minhash import Mask
from stemloop.data.curate.spool import unpacked
from stemloop.data.curate.tasks import ORIGINS, Tasks, labels_in
from stemloop.records import Json, Task
from stemloop.store import originals
from stemloop.store.json_text import dumps
from stemloop.store.traces import task_row

# The start of a text. A conversation's tasks share one text of its messages, so that a batch's
# result is no larger than the batch, however often they repeat its history.
Piece = tuple[bytes, int]


@dataclass(frozen=True)
class Plan:
    """For one batch. Its dicts are by the number of a row in the whole input."""

    chats: bytes
    start: int  # the number of its first row
    test: Mask
    written: Mask  # as a conversation, a task or a pair
    clusters: list[str]
    ids: dict[int, str]  # those that had to be changed
    dropped: dict[int, tuple[str, str | None]]  # the reason, and a detail if the row has none
    judged: dict[int, float]
    turns: Table  # this and the rest are by turn
    origins: Table
    tasks: Mask
    pairs: Mask
    task_ids: dict[int, str]


class _Turn(NamedTuple):
    at: int
    masked: int
    origin: int
    is_task: bool
    is_pair: bool
    task_id: str | None


@dataclass
class Written:
    pieces: dict[str, list[Piece]] = field(default_factory=dict)  # by file
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, *pieces: Piece) -> None:
        """One line."""
        self.pieces.setdefault(name, []).extend(pieces)
        self.counts[name] += 1

    def add_row(self, name: str, row: Json) -> None:
        self.add(name, _whole(dumps(row) + b"\n"))


@dataclass(frozen=True)
class Writer:
    follow_ups: bool | None
    unrated: str
    taken: Collection[str]  # ids of rows that look like those of follow-ups

    def __call__(self, plan: Plan) -> Written:
        out, turns = Written(), defaultdict[int, list[_Turn]](list)
        columns = [plan.turns[name] for name in ("row", "at", "mask")]
        columns += [plan.origins, plan.tasks, plan.pairs]
        for i, (row, *own) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            turns[row].append(_Turn._make([*own, plan.task_ids.get(i)]))
        for i, chat in enumerate(unpacked(plan.chats)):
            row, side = plan.start + i, "test" if plan.test[i] else "train"
            if row in plan.judged:
                chat.scores["judge"] = plan.judged[row]
            if plan.written[i]:
                chat.id, chat.cluster = plan.ids.get(row) or name_of(chat), plan.clusters[i]
            link = {}
            if swaps := chat.originals:  # all of the row's, since a tool may return any of them
                key = originals.key_of(str(chat.id) if plan.written[i] else f"row {row}", swaps)
                link[originals.FIELD] = key
                out.add_row("originals", {"key": key, "swaps": swaps})
            self._tasks_and_pairs(out, side, chat, turns[row], link)
            chat.meta |= link
            if row in plan.dropped:
                out.add_row("dropped", _dropped(chat, *plan.dropped[row]))
            else:
                out.add_row(side, _for_sft(chat, {t.at for t in turns[row] if not t.masked}))
        return out

    def _tasks_and_pairs(
        self, out: Written, side: str, chat: Chat, turns: list[_Turn], link: Json
    ) -> None:
        history, tasks = _History(chat), Tasks(chat, self.follow_ups)
        for number, turn in enumerate(turns, 1):
            name = str(chat.id) if turn.at == chat.cut else self._turn_id(chat, number)
            if turn.is_task:
                origin = ORIGINS[turn.origin]
                info = tasks.info(turn.at, origin, origin != "unrated" or self.unrated == "trust")
                row = task_row(Task(turn.task_id or name, [], [], info, chat.cluster)) | link
                out.add(f"{side}_tasks", *history.line(row, "messages", turn.at))
                labelled = "expected_calls" in info or labels_in(tasks.given(turn.at))
                out.counts["unlabelled"] += bool(chat.tools) and not labelled
                out.counts["follow_ups"] += info.get("follow_up") is True
            if turn.is_pair:
                replies = chat.messages[turn.at], chat.notes(turn.at)["rejected"]
                chosen, rejected = ([shown(reply)] for reply in replies)
                row = {"id": name, "chosen": chosen, "rejected": rejected, "cluster": chat.cluster}
                out.add(f"{side}_preferences", *history.line(row, "prompt", turn.at))

    def _turn_id(self, chat: Chat, number: int) -> str:
        name = f"{chat.id}/turn-{number}"
        while name in self.taken:
            name += "+"
        return name


class _History:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat

    @cached_property
    def _texts(self) -> tuple[bytes, list[int], bytes]:
        """Its messages, where each ends, and what follows them in a row."""
        each = [dumps(shown(message)) for message in self.chat.messages]
        ends = list(accumulate((len(text) + 1 for text in each), initial=-1))
        tools = b',"tools":' + dumps(self.chat.tools) if self.chat.tools else b""
        return b",".join(each), ends, b"]" + tools

    def line(self, row: Json, name: str, count: int) -> list[Piece]:
        """The row, with the first `count` messages as its field `name`, and the tools."""
        messages, ends, tools = self._texts
        head = b'{"id":%b,"%b":[' % (dumps(row.pop("id")), name.encode())
        rest = b"," + dumps(row)[1:] + b"\n"  # it has at least a cluster
        return [_whole(head), (messages, ends[count]), _whole(tools), _whole(rest)]


def _whole(text: bytes) -> Piece:
    return text, len(text)


def _for_sft(chat: Chat, learned: set[int]) -> Json:
    """It ends with the last reply to learn. Every other reply before that has a weight of 0."""
    messages = chat.messages[: max(learned) + 1]
    for i, message in enumerate(messages):
        if message["role"] == "assistant" and i not in learned:
            messages[i] = message = message | {"weight": 0}
            if "correction" in chat.notes(i):  # it has a row of its own
                message["meta"] = {k: v for k, v in message["meta"].items() if k != "correction"}
    meta = {key: value for key, value in chat.meta.items() if key != "error"} | {"curated": True}
    return row_of(replace(chat, messages=messages, status="ok", meta=meta))


def _dropped(chat: Chat, reason: str, detail: str | None) -> Json:
    why = {"reason": reason, "detail": detail or chat.detail, "where": chat.where}
    if chat.messages:
        return row_of(chat) | why
    if isinstance(chat.raw, dict):  # token ids would spell out what was redacted
        return {key: value for key, value in chat.raw.items() if key != "turns"} | why
    return {"text": chat.raw} | why
