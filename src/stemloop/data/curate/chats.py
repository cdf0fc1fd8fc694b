"""Rows of any shape, as the one record that curation works on."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from stemloop.formats.parts import Part
from stemloop.formats.rows import BrokenCall, read_row
from stemloop.formats.scores import number
from stemloop.formats.stored import summary
from stemloop.records import Json
from stemloop.store.originals import Swap
from stemloop.store.rows import read_rows, unwrapped
from stemloop.store.stream import Record, records
from stemloop.store.tables import plain_name

CHAT = ("messages", "conversations", "conversation")
TOOLS = ("tools", "available_tools", "functions")
SYSTEM = ("system_prompt", "system")
# Any other field is the row's own, and goes to its task.
KNOWN = {*CHAT, *TOOLS, *SYSTEM, "id", "task_id", "group_id", "cluster", "start", "turns", "meta"}
KNOWN |= {"trace_format", "scores", "reward", "passed", "status", "feedback", "finish_reason"}
SPANS = {"resourceSpans", "resource_spans", "resourceLogs", "batches", "spans", "observations"}
SPANS |= {"spanId", "span_id", "SpanId", "customDimensions", "request", "choices", "tables"}
CUT_OFF = ("length", "max_tokens", "content_filter")

_plain = lru_cache(4096)(plain_name)


@dataclass
class Chat:
    """A row under curation. `reason` is set once it is of no use for SFT."""

    where: str
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    id: str | None = None
    task_id: str | None = None
    cluster: str | None = None
    start: int | None = None  # as the row gave it
    cut: int = 0  # the task's prompt is messages[:cut]
    scores: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    passed: bool | None = None  # None until graded
    status: str = "ok"
    meta: Json = field(default_factory=dict)
    extra: Json = field(default_factory=dict)
    raw: Any = None  # what stood in the file, if no messages could be read from it
    reason: str = ""
    detail: str = ""
    originals: list[Swap] = field(default_factory=list)  # what redaction replaced

    @property
    def info(self) -> Json:
        """What the rewards of its task get to see."""
        given = self.meta.get("info")
        labels = given.items() if isinstance(given, dict) else ()
        own = {key: value for key, value in labels if key not in ("id", "cluster", *CHAT, *TOOLS)}
        return self.extra | own

    @property
    def first_reply(self) -> int:
        replies = (i for i, message in enumerate(self.messages) if message["role"] == "assistant")
        return self.start or next(replies, len(self.messages))

    @property
    def may_use_tools(self) -> bool:
        """False only if it was answered with no tool on offer."""
        replies = [message for message in self.messages if message["role"] == "assistant"]
        return bool(self.tools) or not replies or any(m.get("tool_calls") for m in replies)

    def fail(self, reason: str, detail: str) -> None:
        """The first fault is the one reported."""
        if not self.reason:
            self.reason, self.detail = reason, detail


def read_chats(source: str) -> Iterator[Chat]:
    suffix = Path(source.lower().removesuffix(".gz")).suffix
    if source.startswith("hf:") or suffix in (".csv", ".tsv", ".parquet"):
        return (chat_of(Record(row.where, row.fields)) for row in read_rows(source))
    return (chat for record in records(source) for chat in _chats_in(record))


def _chats_in(record: Record) -> list[Chat]:
    chat = chat_of(record)
    if chat.messages or (rows := unwrapped(record.value)) is record.value or not rows:
        return [chat]
    return [chat_of(Record(f"{record.where}, item {i}", row)) for i, row in enumerate(rows, 1)]


def chat_of(record: Record) -> Chat:
    if record.error:
        return Chat(record.where, raw=record.text, reason="unreadable", detail=record.error)
    try:
        return _read(record.where, record.value)
    except ValueError as error:
        return Chat(record.where, raw=record.value, reason="unreadable", detail=str(error))


def holds_spans(chat: Chat) -> bool:
    """Whether an unreadable row looks like an export of telemetry, or a provider's log."""
    if not isinstance(chat.raw, dict):
        return False
    inner = chat.raw.get("data")
    return not SPANS.isdisjoint([*chat.raw, *(inner if isinstance(inner, dict) else ())])


def _read(where: str, value: Any) -> Chat:
    chat = Chat(where)
    try:
        part = read_row(value)[0]
    except BrokenCall as error:
        part = error.before or Part([], 0)
        chat.fail("bad_call", str(error))
    chat.messages, chat.tools, chat.id, chat.status = (
        part.messages,
        part.tools,
        part.id,
        part.status,
    )
    chat.start = part.start if not part.whole or "start" in value else None
    chat.scores, chat.meta = summary(part)
    chat.extra = {key: item for key, item in part.fields.items() if _plain(key) not in KNOWN}
    chat.task_id = _name(part.fields.get("task_id"))
    chat.cluster = _name(part.fields.get("cluster")) or _scenario(chat.info)
    chat.reward, passed = number(part.fields.get("reward")), chat.scores.get("passed", part.passed)
    chat.passed = None if passed is None else bool(passed)
    return chat


def _name(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


def _scenario(info: Json) -> str | None:
    """Retail's public rows name a scenario's paraphrases S, S_v1, S_v2 and so on."""
    inner = info.get("metadata")
    scenario = (inner | info if isinstance(inner, dict) else info).get("scenario_id")
    return re.sub(r"_v\d+$", "", str(scenario)) if scenario else None
