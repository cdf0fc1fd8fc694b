"""Rows of any shape, as the one record that curation works on."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import orjson

from stemloop.chat.messages import clean_messages, clean_tools, decoded
from stemloop.data.conversations import ANSWERED, ASKED, conversation_of
from stemloop.envs.base import prompt_of, with_system
from stemloop.formats.scores import as_feedback, is_feedback, number
from stemloop.records import Json
from stemloop.store.originals import Swap
from stemloop.store.rows import Row, read_rows, unwrapped
from stemloop.store.stream import Record, records
from stemloop.store.tables import plain_name
from stemloop.store.traces import check_format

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
    if not isinstance(value, dict):
        raise ValueError(f"a row must be an object, not {type(value).__name__}")
    fields = {_plain(key): item for key, item in value.items() if item is not None and item != ""}
    if fields.get("trace_format", 1) != 1:
        check_format(Row(0, where, fields))
    chat, used = Chat(where), KNOWN
    if _is_plain(fields):
        _read_messages(chat, fields)
    else:
        used = used | _read_other_shape(chat, Row(0, where, fields))
    chat.extra = {key: item for key, item in value.items() if _plain(key) not in used}
    chat.meta = _object(fields, "meta")
    chat.id, chat.task_id = _name(fields.get("id")), _name(fields.get("task_id"))
    chat.cluster = _name(fields.get("cluster")) or _scenario(chat.info)
    _read_grades(chat, fields)
    return chat


def _is_plain(fields: Json) -> bool:
    """An OpenAI chat row, which holds its own reply if it has one."""
    messages = fields.get("messages")
    if not isinstance(messages, list) or not messages or "target" in fields:
        return False
    if not all(isinstance(message, dict) and "role" in message for message in messages):
        return False
    return messages[-1]["role"] == "assistant" or fields.keys().isdisjoint(ANSWERED)


def _read_messages(chat: Chat, fields: Json) -> None:
    raw = fields["messages"]
    try:
        messages = clean_messages(raw)
    except ValueError as error:
        messages = clean_messages(raw[: _first_broken_call(raw) or len(raw)])
        chat.fail("bad_call", str(error))
    if len(messages) == len(raw):
        for message, given in zip(messages, raw, strict=True):
            if given.get("weight") == 0:
                message["weight"] = 0
    chat.messages = with_system(messages, _first(fields, SYSTEM))
    chat.tools = clean_tools(_first(fields, TOOLS))
    start = _number(fields.get("start"), "start") if "trace_format" in fields else None
    if start and start not in range(len(raw) + 1):
        raise ValueError(f"start must be a position in messages, not {start:g}")
    if start:
        chat.start = min(int(start), len(messages)) + len(chat.messages) - len(messages)


def _first_broken_call(raw: list[Json]) -> int | None:
    """What comes before a call that can't be read is still a prompt."""
    for i, message in enumerate(raw):
        try:
            clean_messages([message])
        except ValueError:
            return i if message.get("tool_calls") or message.get("function_call") else None
    return None


def _read_other_shape(chat: Chat, row: Row) -> set[str]:
    """Whatever `sft` reads, or else a bare prompt. Returns the fields that were used up."""
    asked = next((name for name in ASKED if row.has(name)), "")
    try:
        task = conversation_of(row, last_only=False)
    except ValueError as error:
        fields = row.fields | {"prompt": row.get(*ASKED), "messages": row.get("messages")}
        with suppress(ValueError):
            chat.messages = prompt_of(Row(0, row.where, fields))
        if not chat.messages or row.get(*ANSWERED) is not None:
            raise error
        chat.tools = clean_tools(row.get(*TOOLS))
        return {asked}
    chat.messages, chat.tools, trained = task.messages, task.tools, task.info["trained"]
    for i, message in enumerate(chat.messages):
        if message["role"] == "assistant" and i not in trained:
            message["weight"] = 0
    answered = next((name for name in ANSWERED if row.has(name)), "")
    # In a data set an answer is the label too. Once it has been rated, it is some model's.
    rated = row.has("scores") or row.has("passed") or any(map(is_feedback, row.fields))
    is_label = answered in ("answer", "solution") and not rated
    return {asked, "input", "context", "history", "" if is_label else answered}


def _read_grades(chat: Chat, fields: Json) -> None:
    scores = _object(fields, "scores")
    if "feedback" not in scores:
        scores = _feedback(fields) | scores
    chat.scores = {name: _number(value, f"the score {name}") for name, value in scores.items()}
    chat.reward = _number(fields.get("reward"), "reward")
    # An ungraded trace of ours says that it has not passed.
    if "passed" in fields and (chat.reward is not None or "trace_format" not in fields):
        chat.passed = bool(_number(fields["passed"], "passed"))
    turns = fields.get("turns")
    ends = [t.get("finish") for t in turns if isinstance(t, dict)] if type(turns) is list else []
    ends += [fields.get("finish_reason"), chat.meta.get("finish_reason")]
    if fields.get("status") in ("truncated", "failed", "error"):
        chat.status = fields["status"]
    elif any(end in CUT_OFF for end in ends):
        chat.status = "truncated"


def _feedback(fields: Json) -> Json:
    """From the fields that `ingest` would take it from."""
    marks = {name: number(fields[name]) for name in fields if is_feedback(name)}
    if found := [as_feedback(name, mark) for name, mark in marks.items() if mark is not None]:
        return {"feedback": min(found)}
    if "feedback" in fields and "trace_format" not in fields:  # ingest made a comment of it
        raise ValueError("the score feedback must be a number")
    return {}


def _number(value: Any, what: str) -> float | None:
    try:
        if isinstance(value, str):  # as in a CSV cell
            value = orjson.loads(value.lower())
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{what} must be a number") from None


def _object(fields: Json, name: str) -> Json:
    value = decoded(fields.get(name) or {}, name)
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object")
    return value


def _first(fields: Json, names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _name(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


def _scenario(info: Json) -> str | None:
    """Retail's public rows name a scenario's paraphrases S, S_v1, S_v2 and so on."""
    inner = info.get("metadata")
    scenario = (inner | info if isinstance(inner, dict) else info).get("scenario_id")
    return re.sub(r"_v\d+$", "", str(scenario)) if scenario else None
