"""Pass 3: formatting a batch of chats as lines of the output files. This runs in the workers."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from stemloop.chat.json_text import dumps
from stemloop.chat.messages import strip_metadata
from stemloop.data.curate.chat import Chat, curated_row
from stemloop.data.curate.dedup import Mask
from stemloop.data.curate.features import Table
from stemloop.data.curate.spool import tools_json, unpack_chats
from stemloop.data.curate.tasks import ORIGINS, ChatTasks
from stemloop.formats import originals
from stemloop.records import Json

# (text, length) stands for text[:length]. A conversation's tasks share one text of its messages, so
# a batch's result stays small however often they repeat its history.
Piece = tuple[bytes, int]


@dataclass(frozen=True)
class BatchPlan:
    """What was decided about one batch. Its dicts are keyed by row number in the whole input."""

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
class FormattedBatch:
    pieces: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))  # by file
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, line: list[Piece]) -> None:
        self.pieces[name] += line
        self.counts[name] += 1

    def add_row(self, name: str, row: Json) -> None:
        self.add(name, [(text := dumps(row) + b"\n", len(text))])


@dataclass(frozen=True)
class Formatter:
    follow_ups: bool | None
    unrated: str
    taken: Collection[str]  # ids of rows that look like those of follow-ups

    def __call__(self, plan: BatchPlan) -> FormattedBatch:
        out, turns = FormattedBatch(), defaultdict[int, list[_Turn]](list)
        columns = [plan.turns[name] for name in ("at", "mask")]
        columns += [plan.origins, plan.tasks, plan.pairs]
        task_ids = map(plan.task_ids.get, range(len(plan.turns)))
        each = map(_Turn, *(column.tolist() for column in columns), task_ids)
        for row, turn in zip(plan.turns["row"].tolist(), each, strict=True):
            turns[row].append(turn)
        chats, rows = unpack_chats(plan.chats), range(plan.start, plan.start + len(plan.test))
        sides = ["test" if held_out else "train" for held_out in plan.test.tolist()]
        links = [_assign_id(out, plan, row, chat) for row, chat in zip(rows, chats, strict=True)]
        for row, chat, side, link in zip(rows, chats, sides, links, strict=True):
            if any(turn.is_task or turn.is_pair for turn in turns[row]):
                self._tasks_and_pairs(out, side, chat, turns[row], link)
        for row, chat, side, link in zip(rows, chats, sides, links, strict=True):
            chat.meta |= link
            if row in plan.dropped:
                out.add_row("dropped", _dropped_row(chat, *plan.dropped[row]))
            else:
                _trim_for_sft(chat, {turn.at for turn in turns[row] if not turn.masked})
                out.add_row(side, curated_row(chat))
        return out

    def _tasks_and_pairs(
        self, out: FormattedBatch, side: str, chat: Chat, turns: list[_Turn], link: Json
    ) -> None:
        history, tasks = _History(chat, turns[-1].at), ChatTasks(chat, self.follow_ups)
        for number, turn in enumerate(turns, 1):
            name = str(chat.id) if turn.at == chat.prompt_end else self._turn_id(chat, number)
            if turn.is_task:
                origin = ORIGINS[turn.origin]
                info = tasks.info(turn.at, origin, origin != "unrated" or self.unrated == "trust")
                line = history.line(turn.task_id or name, "messages", turn.at, info | link)
                out.add(f"{side}_tasks", line)
                if chat.tools and "expected_calls" not in info and not tasks.labels(turn.at):
                    out.counts["unlabelled"] += 1
                out.counts["follow_ups"] += info.get("follow_up") is True
            if turn.is_pair:
                good, bad = chat.messages[turn.at], chat.meta_at(turn.at)["rejected"]
                pair = {"chosen": [strip_metadata(good)], "rejected": [strip_metadata(bad)]}
                out.add(f"{side}_preferences", history.line(name, "prompt", turn.at, pair))

    def _turn_id(self, chat: Chat, number: int) -> str:
        name = f"{chat.id}/turn-{number}"
        while name in self.taken:
            name += "+"
        return name


def _assign_id(out: FormattedBatch, plan: BatchPlan, row: int, chat: Chat) -> Json:
    """Give a row its id and cluster. Returns the field that links it to its original values."""
    if row in plan.judged:
        chat.scores["judge"] = plan.judged[row]
    if is_written := plan.written[row - plan.start]:
        chat.id, chat.cluster = plan.ids.get(row) or chat.name, plan.clusters[row - plan.start]
    if not (swaps := chat.originals):  # all of the row's, since a tool may return any of them
        return {}
    key = originals.swaps_key(str(chat.id) if is_written else f"row {row}", swaps)
    out.add_row("originals", {"key": key, "swaps": swaps})
    return {originals.ORIGINALS_KEY: key}


class _History:
    """A chat's messages, serialized once and used as the prompt of several rows."""

    def __init__(self, chat: Chat, longest: int) -> None:
        each = [dumps(strip_metadata(message)) for message in chat.messages[:longest]]
        self.messages = b",".join(each)
        self.ends = list(accumulate([len(text) + 1 for text in each], initial=-1))
        tools = b',"tools":' + tools_json(chat.tools) if chat.tools else b""
        self.shared = b']%b,"cluster":%b' % (tools, dumps(chat.cluster))

    def line(self, name: str, key: str, count: int, fields: Json) -> list[Piece]:
        """A JSON line whose field `key` holds the first `count` messages."""
        head = b'{"id":%b,"%b":[' % (dumps(name), key.encode())
        tail = b",%b\n" % dumps(fields)[1:] if fields else b"}\n"
        shared = self.shared, len(self.shared)
        return [(head, len(head)), (self.messages, self.ends[count]), shared, (tail, len(tail))]


def _trim_for_sft(chat: Chat, learned: set[int]) -> None:
    """End the chat at its last learned reply, and give the other replies a weight of 0."""
    del chat.messages[max(learned) + 1 :]
    for i, message in enumerate(chat.messages):
        if message["role"] == "assistant" and i not in learned:
            message["weight"] = 0
            chat.meta_at(i).pop("correction", None)  # it has a row of its own
    chat.meta.pop("error", None)
    chat.status, chat.meta["curated"] = "ok", True


def _dropped_row(chat: Chat, reason: str, detail: str | None) -> Json:
    why = {"reason": reason, "detail": detail or chat.detail, "where": chat.where}
    if chat.messages:
        return curated_row(chat) | why
    if isinstance(chat.raw, dict):  # token ids would spell out what was redacted
        return {key: value for key, value in chat.raw.items() if key != "turns"} | why
    return {"text": chat.raw} | why
