"""Reading, grouping and filtering a step's rollouts, or the traces of any other file."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

from stemloop.chat.messages import clean_messages
from stemloop.errors import InputError
from stemloop.evals.results import MAX_REWARD
from stemloop.formats import json_stream as stream
from stemloop.formats.rows import read_row
from stemloop.formats.traces import chat_to_trace, trace_to_row
from stemloop.records import TRACE_FORMAT, Json, Trace
from stemloop.rollout.metrics import mean
from stemloop.ui.readers.folders import TRACE_ENDINGS, cached, without_secrets
from stemloop.utils.files import to_json

PAGE_ROWS = 5000  # rows of a file that are in memory at once
FIELDS = ("messages", "task_id", "group_id", "scores", "reward", "passed", "status", "meta")
STATUSES = ("passed", "not passed", "failed", "cut off", "masked", "unscored")
_TASK_ID = re.compile(rb'"task_id": ?("(?:[^"\\]|\\.)*"), ?"group_id":')


@dataclass(frozen=True)
class Rollout:
    """A trace without its token ids. `row` counts from 1, and `tokens` is the number sampled."""

    trace: Trace
    row: int = 0
    tokens: int | None = None

    @property
    def status(self) -> str:
        """One of STATUSES. "failed" means that the reward or a tool raised."""
        trace = self.trace
        if trace.reward is None:
            return {"error": "masked", "truncated": "cut off"}.get(trace.status, "unscored")
        if trace.passed:
            return "passed"
        return {"failed": "failed", "truncated": "cut off"}.get(trace.status, "not passed")

    @property
    def advantage(self) -> float | None:
        return _to_number(self.trace.meta.get("advantage"))

    @property
    def question(self) -> str:
        """The last user message of the prompt."""
        prompt = reversed(self.trace.messages[: self.trace.start])
        return next((str(m["content"]) for m in prompt if m["role"] == "user"), "")

    @cached_property
    def others(self) -> list[Trace]:
        """The other conversations that a user's agent had in the same episode."""
        rows = self.trace.meta.get("conversations")
        rows = [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
        return list(filter(None, map(parse_trace, rows)))

    @cached_property
    def text(self) -> str:
        """The text to search. It omits system prompts and examples, which always match."""
        traces = [self.trace, *self.others]
        replies = [message for trace in traces for message in trace.messages[trace.start :]]
        calls = [call for trace in traces for call in trace.tool_calls]
        parts = [self.trace.task_id, self.question, self.trace.meta.get("error")]
        parts += [m.get(key) for m in replies for key in ("reasoning_content", "content")]
        parts += [f"{call['name']}({to_json(call['arguments'])})" for call in calls]
        return "\n".join(str(part) for part in parts if part).casefold()


@dataclass(frozen=True)
class Group:
    """The rollouts of one task. `key` is its id, numbered if the task recurs in the same file."""

    key: str
    rollouts: list[Rollout]

    @property
    def task_id(self) -> str | None:
        return self.rollouts[0].trace.task_id

    @property
    def reward(self) -> float | None:
        return mean(rollout.trace.reward for rollout in self.rollouts)

    @property
    def spread(self) -> float:
        rewards = [r.trace.reward for r in self.rollouts if r.trace.reward is not None]
        return max(rewards, default=0) - min(rewards, default=0)

    @property
    def passed(self) -> int:
        return sum(rollout.trace.passed for rollout in self.rollouts)


@dataclass(frozen=True)
class Page:
    """Up to PAGE_ROWS rows of a file. `skipped` has the numbers of those that are not traces."""

    groups: list[Group]
    skipped: list[int]
    has_more: bool

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group.rollouts]


def list_steps(run: Path, phase: str) -> dict[int, Path]:
    try:
        names = os.listdir(run / "rollouts")
    except OSError:
        return {}
    found = filter(None, (re.fullmatch(rf"{phase}-([0-9]+)\.jsonl", name) for name in names))
    return dict(sorted((int(name[1]), run / "rollouts" / name[0]) for name in found))


@cached(8)
def read_page(file: Path, number: int = 0) -> Page:
    """Read one page of a file. Rows that are not conversations are never kept or quoted."""
    if not file.name.lower().endswith(TRACE_ENDINGS) or not os.path.isfile(file):
        raise InputError("There is no such trace file. Its name must end in .jsonl or .json.")
    first, rows = number * PAGE_ROWS, []
    for record in islice(stream.read_json_records(str(file)), first, first + PAGE_ROWS + 1):
        row = record.value if isinstance(record.value, dict) else {}
        if row.get("messages") and (_to_number(row.get("trace_format")) or 0) > TRACE_FORMAT:
            raise InputError("These traces were written by a newer Stemloop; upgrade to read them.")
        if "trace_format" not in row:
            row = _to_trace_row(row)
        rows.append({key: row.get(key) for key in (*FIELDS, "start")} | {"n": _count_tokens(row)})
        no_scores = row.get("scores") == {} and row.get("status") != "failed"
        if rows[-1]["n"] and no_scores and row.get("reward") == 0:
            rows[-1]["reward"] = None  # pure distillation: no reward graded it
    found, skipped = [], []
    for row_number, row in enumerate(without_secrets(rows[:PAGE_ROWS]), first + 1):
        if trace := parse_trace(row):
            found.append(Rollout(trace, row_number, row["n"]))
        else:
            skipped.append(row_number)
    return Page(group_by_task(found), skipped, len(rows) > PAGE_ROWS)


def _to_trace_row(row: Json) -> Json:
    """Parse a row of any format as the other commands do. If that fails, return it unchanged."""
    with suppress(ValueError):
        if (part := read_row(row)[0]).whole or part.replies:
            return trace_to_row(chat_to_trace(part))
    return row


def _count_tokens(row: Json) -> int | None:
    with suppress(TypeError, KeyError):
        return sum(len(turn["tokens"]) for turn in row["turns"]) or None
    return None


def parse_trace(row: Json) -> Trace | None:
    """Parse a trace more leniently than training does, so that a broken one can be inspected."""
    raw = row.get("messages")
    try:
        messages = clean_messages(raw)
    except ValueError:
        if not isinstance(raw, list) or not all(isinstance(m, dict) and "role" in m for m in raw):
            return None
        messages = [_keep_message(message) for message in raw]
    if not messages:
        return None
    start = row.get("start")
    if not isinstance(start, int) or not 0 < start <= len(messages):
        roles = [message["role"] for message in messages]
        start = roles.index("assistant") if "assistant" in roles else len(roles)
    parts: Json = {k: row[k] if isinstance(row.get(k), dict) else {} for k in ("scores", "meta")}
    task, group = (None if row.get(k) is None else str(row[k]) for k in ("task_id", "group_id"))
    return Trace(
        messages,
        task_id=task,
        group_id=group,
        scores={name: _to_number(value) for name, value in parts["scores"].items()},
        reward=_to_number(row.get("reward")),
        passed=str(row.get("passed")).lower() in ("true", "1", "1.0"),
        status=row["status"] if row.get("status") in ("truncated", "failed", "error") else "ok",
        meta=parts["meta"],
        start=start,
    )


def _keep_message(message: Json) -> Json:
    try:
        return clean_messages([message])[0]
    except ValueError:
        rest = {key: value for key, value in message.items() if key != "role"}
        return {"role": str(message["role"]), "content": to_json(rest)}


def _to_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return number if abs(number := float(value)) <= MAX_REWARD else None
    return None


def group_by_task(rollouts: Iterable[Rollout]) -> list[Group]:
    members: dict[tuple[str, str | None], list[Rollout]] = {}
    for rollout in rollouts:
        task = rollout.trace.task_id or rollout.trace.group_id or f"row {rollout.row}"
        members.setdefault((task, rollout.trace.group_id), []).append(rollout)
    groups, counts = [], dict[str, int]()
    for (task, _), found in members.items():
        counts[task] = counts.get(task, 0) + 1
        groups.append(Group(task if counts[task] == 1 else f"{task} ({counts[task]})", found))
    return groups


@dataclass(frozen=True)
class Filter:
    """A rollout must meet every condition. Of several values of one slice, any will do."""

    low: float | None = None
    high: float | None = None
    statuses: Sequence[str] = ()
    slices: Sequence[tuple[str, str]] = ()
    text: str = ""

    def allows(self, rollout: Rollout, slices: Mapping[str, str]) -> bool:
        reward = rollout.trace.reward
        return (
            (self.low is None or (reward is not None and reward >= self.low))
            and (self.high is None or (reward is not None and reward <= self.high))
            and (not self.statuses or rollout.status in self.statuses)
            and all((name, slices.get(name)) in self.slices for name, _ in self.slices)
            and (not self.text or self.text.casefold() in rollout.text)
        )


def find_group(file: Path, task_id: str | None) -> Group:
    """A task's first group, on whichever page of the file it is."""
    for at in count():
        page = read_page(file, at)
        if found := [group for group in page.groups if group.task_id == task_id]:
            return found[0]
        if not page.has_more:
            break
    raise InputError(f"{file.name} has no rollout of the task {task_id!r}.")


def steps_with_task(run: Path, phase: str, task_id: str) -> dict[int, Path]:
    steps = list_steps(run, phase)
    return {step: file for step, file in steps.items() if task_id in _task_ids(file)}


@cached(2**14)
def _task_ids(file: Path) -> frozenset[str]:
    """Search by regex and skip JSON parsing, since a run's rollouts can fill gigabytes."""
    with suppress(OSError, ValueError), file.open("rb", buffering=2**20) as lines:
        return frozenset(json.loads(found[1]) for found in map(_TASK_ID.search, lines) if found)
    return frozenset()
