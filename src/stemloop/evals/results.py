"""Reading an evaluation's folder, ours or made by hand."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, check_version, first_line
from stemloop.formats.readers import Row, read_rows, read_text
from stemloop.formats.traces import check_trace_format
from stemloop.provenance import Provenance, evaluation_provenance
from stemloop.records import Json, Trace

SUMMARY, TRACES, PROGRESS, GATE = "summary.json", "traces.jsonl", "progress.jsonl", "gate.json"
HEADER: Json = {"format": 1, "kind": "eval"}
GATE_FORMAT = 1
MAX_REWARD = 1e100
STATUSES = ("ok", "truncated", "error")


@dataclass(frozen=True)
class Outcome:
    """How one episode ended. `reward` is None if it errored."""

    task_id: str
    cluster: str | None
    reward: float | None
    passed: bool
    slices: dict[str, str]
    prompt: str | None = None  # a hash
    failed: bool = False  # a reward or tool raised or hung
    cut: str | None = None  # by which limit; "reasoning" if the tokens ran out while it reasoned

    @property
    def family(self) -> tuple[str, str]:
        """What it is resampled with. A task in no cluster stands alone."""
        return ("task", self.task_id) if self.cluster is None else ("cluster", self.cluster)


class Evaluation:
    def __init__(self, folder: str | Path) -> None:
        path = Path(folder).expanduser()
        self.path = path.parent if path.name in (TRACES, SUMMARY) else path
        self.summary = read_summary(self.path)
        if (self.path / PROGRESS).exists() or self.summary.get("incomplete"):
            raise InputError(f"the evaluation in {folder} is unfinished; repeat its command")
        if not (self.path / TRACES).is_file():
            raise InputError(f"{folder} is not an evaluation: it has no {TRACES}")
        self.model: Json = {"name": None, "sha256": None} | self.part("model")
        self.too_long: int = self.summary.get("too_long") or 0

    def part(self, name: str) -> Json:
        return self.summary.get(name) or {}

    @cached_property
    def provenance(self) -> Provenance:
        return evaluation_provenance(self.summary)

    @cached_property
    def rows(self) -> list[Row]:
        rows = read_rows(str(self.path / TRACES))
        if (n := self.summary.get("n", len(rows))) != len(rows):
            raise InputError(
                f"{self.path}: {SUMMARY} describes {n} episodes, but {TRACES} has {len(rows)}"
            )
        return rows

    @cached_property
    def outcomes(self) -> list[Outcome]:
        outcomes = []
        for row in self.rows:
            with row.locate_errors():
                outcomes.append(parse_outcome(row))
        return outcomes

    @property
    def is_ours(self) -> bool:
        """Was it made by `eval`?"""
        return bool(self.part("config")) and all(row.has("trace_format") for row in self.rows)

    @property
    def by_task(self) -> dict[str, list[Outcome]]:
        tasks: dict[str, list[Outcome]] = {}
        for outcome in self.outcomes:
            tasks.setdefault(outcome.task_id, []).append(outcome)
        return tasks

    def take_grades(self, traces: Sequence[Trace]) -> None:
        """Use these, one for each row, in place of the stored grades."""
        self.outcomes = [
            replace(old, reward=new.reward, passed=new.passed, failed=new.status == "failed")
            for old, new in zip(self.outcomes, traces, strict=True)
        ]


def read_summary(folder: Path) -> Json:
    """Empty if the folder has none."""
    if not (path := folder / SUMMARY).is_file():
        return {}
    try:
        summary = dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from error
    check_version(summary.get("format", 1), HEADER["format"], path)
    kinds = dict.fromkeys(("model", "data", "grader", "config", "code"), dict) | {"too_long": int}
    for key, kind in kinds.items():
        if summary.get(key) is not None and not isinstance(summary[key], kind):
            raise InputError(f"{path} is damaged: {key} is {summary[key]!r:.60}")
    return summary


def parse_outcome(row: Row) -> Outcome:
    check_trace_format(row)
    if (task_id := row.get("task_id")) is None:
        raise ValueError("no task_id, so it can't be paired")
    status = str(row.get("status") or "ok").strip().lower()
    failed = status == "failed" and row.has("trace_format")  # others may mean an error by it
    if status not in STATUSES and not failed:
        raise ValueError(
            f"status {status[:40]!r} could be an error or not; use {', '.join(STATUSES)}"
        )
    errored = status == "error" or isinstance(row.get("error"), str)
    if not errored and not row.has("reward"):
        raise ValueError("no reward; grade the traces with `stemloop score`")
    reward = None if errored else _number("reward", row.get("reward"))
    passed = _number("passed", row.get("passed"))
    if passed not in (None, 0, 1):
        raise ValueError(f"passed must be true or false, not {row.get('passed')!r}")
    cluster, meta, start = row.get("cluster"), row.get("meta"), row.get("start")
    slices = meta.get("slices") if isinstance(meta, dict) else None
    # A row made by hand may hold its difficulty beside its reward.
    labels = slices if isinstance(slices, dict) else row.fields
    messages = row.get("messages")
    prompt = messages[:start] if isinstance(messages, list) and isinstance(start, int) else None
    return Outcome(
        to_label(task_id),
        None if cluster is None else to_label(cluster),
        reward,
        reward is not None and (reward >= 1 - 1e-9 if passed is None else bool(passed)),
        {key: to_label(value) for key, value in labels.items() if is_label(value)},
        hash_json(prompt) if prompt else None,
        failed,
        _cut(row, status),
    )


def _cut(row: Row, status: str) -> str | None:
    meta, messages = row.get("meta"), row.get("messages")
    limit = meta.get("stopped") if isinstance(meta, dict) else None
    if limit in ("error", "failed") or not (limit or status == "truncated"):
        return None
    last = str(messages[-1]) if isinstance(messages, list) and messages else ""
    return "reasoning" if last.count("<think>") > last.count("</think>") else str(limit or "tokens")


def is_label(value: Any) -> bool:
    return isinstance(value, str | int | float) and bool(str(value).strip())


def to_label(value: Any) -> str:
    """7, 7.0 and "7" are one id, as pandas may write any of them."""
    whole = isinstance(value, float) and value.is_integer()
    return (
        json.dumps(value)
        if isinstance(value, bool)
        else str(int(value) if whole else value).strip()
    )


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= MAX_REWARD:
        raise ValueError(f"{name} can't be {value!r:.60}")
    return number
