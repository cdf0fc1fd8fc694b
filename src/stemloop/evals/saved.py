"""Saved rows as traces, each with the task that it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stemloop.chat.calls import any_dialect, parse_reply
from stemloop.chat.messages import call_message, clean_call, clean_messages, decoded
from stemloop.records import Json, Task, Trace, Turn
from stemloop.store.rows import Row
from stemloop.store.tables import plain_name
from stemloop.store.traces import check_format

REPLY_FIELDS = ("reply", "completion", "response", "final_text", "final_response")
CALL_FIELDS = ("tool_calls", "output_tools")


class Index:
    """Finds a row's task: by id, by a field that tells the tasks apart, or by position."""

    def __init__(self, tasks: Sequence[Task], rows: Sequence[Row], source: str) -> None:
        self.tasks, self.source, self.count = tasks, source, len(rows)
        self.by_id = {task.id: task for task in tasks}
        self.by_number = {str(i): task for i, task in enumerate(tasks)}
        self.one_split = len({str(row.get("split")) for row in rows}) == 1
        self.by_field: dict[str, dict[str | None, Task]] = {}
        for name in tasks[0].info:
            found = {_key(task.info.get(name)): task for task in tasks}
            if len(found) == len(tasks) and None not in found:
                self.by_field[plain_name(name)] = found

    def task_of(self, row: Row) -> Task:
        ids = [(name, found) for name, found in self.by_field.items() if name.endswith("_id")]
        # A log's own `id` often numbers its rows, so any other id comes first.
        ways: list[tuple[str, Mapping[Any, Task]]] = [("task_id", self.by_id), *ids]
        ways.append(("id", self.by_id))
        ways += [("row", self.by_number)] if self.one_split else []
        # Other fields come last: an `answer` in a row may be the model's own.
        if self.count != len(self.tasks):
            ways += [way for way in self.by_field.items() if way[0] not in REPLY_FIELDS]
        given = [name for name, _ in ways if row.get(name) is not None]
        for name, found in ways:
            trusted = name in given[:1] or (name in given and name.endswith("_id"))
            if trusted and (task := found.get(_key(row.get(name)))):
                return task
        if given:
            field = "" if given[0] in ("task_id", "id") else f"with the {given[0]} "
            raise ValueError(f"there is no task {field}{row.get(given[0])!r:.80} in {self.source}")
        if row.get("row") is not None:
            raise ValueError("the rows belong to several splits; keep those of the one in --data")
        if self.count != len(self.tasks):
            raise ValueError(
                f"no task_id, and {self.count} replies can't be paired in order "
                f"with {len(self.tasks)} tasks"
            )
        return self.tasks[row.number]


def _key(value: Any) -> str | None:
    return str(value).strip() if isinstance(value, str | int) else None


def trace_of(row: Row, task: Task, interactive: bool) -> Trace:
    """Raises ValueError if the row is no good."""
    check_format(row)
    if any(map(row.has, REPLY_FIELDS)):
        messages, start = [*task.messages, *_reply(row, interactive)], len(task.messages)
    elif row.get("messages") is None:
        raise ValueError(f"no reply: a row needs messages, or one of {', '.join(REPLY_FIELDS)}")
    else:
        messages = clean_messages(row.get("messages"))
        start = _start(messages, task) if interactive else len(messages) - 1
    trace = Trace(messages, task.tools, task.id, cluster=task.cluster, start=start)
    if row.has("trace_format"):  # ours: its calls were parsed in the model's own format
        return _restored(row, trace)
    if start == len(messages) or (not interactive and messages[-1]["role"] != "assistant"):
        raise ValueError("the last message must be the assistant's reply")
    return _parsed(trace, task)


def asks_the_same(task: Task, trace: Trace) -> bool:
    """Either prompt may hold more, such as the options of a question."""
    ours, theirs = (
        " ".join(word for m in messages if m["role"] == "user" for word in m["content"].split())
        for messages in (task.messages, trace.messages[: trace.start])
    )
    return ours in theirs or theirs in ours


def lacks_results(row: Row) -> bool:
    """Whether the row lists its calls beside its reply, with nothing that answered them."""
    return any(map(row.has, REPLY_FIELDS)) and bool(row.get(*CALL_FIELDS))


def _reply(row: Row, interactive: bool) -> list[Json]:
    reply = row.get(*REPLY_FIELDS)
    if isinstance(reply, list):
        return clean_messages(reply)
    (last,) = clean_messages([{"role": "assistant", "content": reply}])
    listed = decoded(row.get(*CALL_FIELDS) or [], "tool_calls")
    if not isinstance(listed, list):
        raise ValueError("tool_calls must be a list")
    calls = [clean_call(call)["function"] for call in listed]
    if interactive:
        return [*(call_message("", [call]) for call in calls), last]
    return [call_message(last["content"], calls)]


def _start(messages: list[Json], task: Task) -> int:
    """At the first of the assistant's messages that the task's prompt does not hold."""
    shown = [_said(message) for message in task.messages if message["role"] == "assistant"]
    for i, message in enumerate(messages):
        if message["role"] == "assistant" and (not shown or shown.pop(0) != _said(message)):
            return i
    return len(messages)


def _said(message: Json) -> tuple[str, list[Json]]:
    return message["content"].strip(), [c["function"] for c in message.get("tool_calls", [])]


def _restored(row: Row, trace: Trace) -> Trace:
    try:
        meta = {**(row.get("meta") or {})}
        turns = [Turn(**turn) for turn in row.get("turns") or []]
    except TypeError as error:
        raise ValueError("its turns or meta are damaged") from error
    start = trace.start if row.get("start") is None else row.get("start")
    if not isinstance(start, int) or not 0 <= start <= len(trace.messages):
        raise ValueError(f"start must be a position in messages, not {start!r:.40}")
    trace = replace(trace, meta=meta, turns=turns, group_id=row.get("group_id"), start=start)
    if meta.get("stopped") in ("error", "failed"):
        meta.setdefault("error", "the episode failed")
        return replace(trace, status=meta["stopped"])
    meta.pop("error", None)  # a reward's, which gets another try
    cut = meta.get("stopped") or any(turn.finish == "length" for turn in turns)
    return replace(trace, status="truncated") if cut else trace


def _parsed(trace: Trace, task: Task) -> Trace:
    """With the calls that were written as text."""
    messages, broken = trace.messages[: trace.start] or list(task.messages), 0
    start = len(messages)
    for message in trace.messages[trace.start :]:
        if message["role"] == "assistant" and not message.get("tool_calls"):
            parsed = parse_reply(message["content"], task.tools, any_dialect)
            message, broken = call_message(parsed.content, parsed.calls), broken + parsed.broken
        messages.append(message)
    trace = replace(trace, messages=messages, start=start, meta={"broken_calls": broken})
    return replace(trace, status="truncated") if messages[-1]["role"] == "tool" else trace
