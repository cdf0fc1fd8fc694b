"""Traces and tasks as rows: OpenAI-style chat rows with extra fields."""

import hashlib
import re
from collections.abc import Iterable

from stemloop.chat.messages import for_openai
from stemloop.errors import version_fault
from stemloop.formats.readers import Row
from stemloop.records import TRACE_FORMAT, Json, Task, Trace


def format_fault(given: object) -> str | None:
    found = str(TRACE_FORMAT if given is None else given).removesuffix(".0")  # text in a table
    fault = version_fault(int(found) if re.fullmatch("[1-9][0-9]*", found) else found, TRACE_FORMAT)
    return fault and f"this trace {fault}"


def check_format(row: Row) -> None:
    if fault := format_fault(row.get("trace_format") or None):
        raise ValueError(fault)


def trace_row(trace: Trace) -> Json:
    turns = [
        {**vars(turn), "logprobs": [round(x, 6) for x in turn.logprobs]} for turn in trace.turns
    ]
    messages = [for_openai(message) for message in trace.messages]
    return {"trace_format": TRACE_FORMAT, **vars(trace), "messages": messages, "turns": turns}


def task_row(task: Task) -> Json:
    row = {"id": task.id, "messages": task.messages, "tools": task.tools, "cluster": task.cluster}
    return {**{key: value for key, value in row.items() if value}, **task.info}


def tasks_hash(tasks: Iterable[Task]) -> str:
    """Of what was read, so moving the file or changing its line endings makes no difference."""
    digest = hashlib.sha256()
    for task in tasks:
        # By name: a field that Task gains must not change the hashes that runs have stored.
        names = ("id", "messages", "tools", "info", "cluster")
        digest.update(ascii({name: getattr(task, name) for name in names}).encode())
    return digest.hexdigest()
