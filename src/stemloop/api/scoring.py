"""`score` and `tasks`: the stages that need no model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stemloop.api.console import reporting
from stemloop.api.failures import explained
from stemloop.api.setup import GENERATED, configure
from stemloop.chat.calls import any_dialect, parse_reply
from stemloop.chat.messages import call_message, clean_messages
from stemloop.config import EnvConfig, ScoreConfig
from stemloop.envs.base import unscored
from stemloop.envs.loading import read_tasks
from stemloop.envs.scorer import Scorer
from stemloop.errors import InputError, unknown
from stemloop.evals.summary import summarise
from stemloop.records import TRACE_FORMAT, Json, Task, Trace, Turn
from stemloop.store import files
from stemloop.store.rows import Row, read_rows
from stemloop.store.traces import task_row

REPLY_FIELDS = ("reply", "completion", "response")
MAX_GENERATED = 1_000_000


def score(traces: str | Path, *, config: str | Path | None = None, **options: Any) -> Json:
    """Grade saved replies against the tasks in `data`.

    Writes the same rows to `out`, with `reward`, `scores` and `passed`, and returns a summary.
    """
    with reporting(), explained():
        settings, env = configure(ScoreConfig, config, options)
        if settings.data is None:
            raise InputError("data is required: pass --data, the tasks that the replies answer")
        out = _jsonl_target(settings.out)
        if out.exists() and Path(settings.data).exists() and out.samefile(settings.data):
            raise InputError(f"--out would overwrite the tasks in {out}; choose another file")
        in_order = read_tasks(env, settings.data)
        by_id = {task.id: task for task in in_order}
        rows = read_rows(str(traces))
        pairs = []
        for row in rows:
            with row.blamed():
                task = _task_of(row, in_order, by_id, len(rows), settings.data)
                pairs.append((task, _trace_of(row, task)))
        with Scorer(env, settings) as scorer:
            scored = scorer.score(pairs)
        files.write_jsonl(out, map(_graded, rows, scored))
    return summarise(scored)


def _task_of(
    row: Row, in_order: list[Task], by_id: Mapping[str, Task], rows: int, source: str
) -> Task:
    key = row.get("task_id", "id")
    if key is None and rows != len(by_id):
        raise ValueError(
            f"no task_id, and {rows} replies can't be paired in order with {len(by_id)} tasks"
        )
    if key is None:
        return in_order[row.number]
    if str(key).strip() not in by_id:
        raise ValueError(f"there is no task {key!r} in {source}")
    return by_id[str(key).strip()]


def _trace_of(row: Row, task: Task) -> Trace:
    if str(row.get("trace_format") or TRACE_FORMAT) != str(TRACE_FORMAT):
        raise ValueError("this trace was written by a newer Stemloop; upgrade to read it")
    given = row.get("messages")
    if given is None or any(map(row.has, REPLY_FIELDS)):
        if not any(map(row.has, REPLY_FIELDS)):
            raise ValueError(f"no reply: a row needs messages, or one of {', '.join(REPLY_FIELDS)}")
        reply = row.get(*REPLY_FIELDS)
        text = "" if reply is None else reply
        added = clean_messages(
            reply if isinstance(reply, list) else [{"role": "assistant", "content": text}]
        )
        messages = [*task.messages, *added]
    else:
        messages = clean_messages(given)
    if (last := messages[-1])["role"] != "assistant":
        raise ValueError("the last message must be the assistant's reply")
    trace = replace(unscored(task, last), messages=messages)
    if row.has("trace_format"):  # ours: its calls were parsed in the model's own format
        try:
            meta = {k: v for k, v in (row.get("meta") or {}).items() if k != "error"}
            turns = [Turn(**turn) for turn in row.get("turns") or []]
        except (TypeError, AttributeError) as error:
            raise ValueError("its turns or meta are damaged") from error
        cut = any(turn.finish == "length" for turn in turns)
        trace = replace(trace, meta=meta, turns=turns, group_id=row.get("group_id"))
        return replace(trace, status="truncated") if cut else trace
    if last.get("tool_calls"):
        return trace
    parsed = parse_reply(last["content"], task.tools, any_dialect)
    messages = [*messages[:-1], call_message(parsed.content, parsed.calls)]
    return replace(trace, messages=messages, meta={"broken_calls": parsed.broken})


def _graded(row: Row, trace: Trace) -> Json:
    graded = {**row.fields, "reward": trace.reward, "scores": trace.scores, "passed": trace.passed}
    if row.has("trace_format"):
        return graded | {"status": trace.status, "meta": trace.meta}
    return graded | {"error": trace.meta["error"]} if trace.reward is None else graded


def tasks(
    *,
    env: Any,
    split: str = "train",
    count: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    env_args: Json | None = None,
) -> list[Task]:
    """Generate tasks and, if `out` is given, write them there as JSONL."""
    with explained():
        _, source = configure(EnvConfig, None, {"env": env, "env_args": env_args})
        if not source._splits:
            raise InputError(f"the environment {env} reads its tasks from a file; triage generates")
        if split not in source._splits:
            raise InputError(unknown("split", split, source._splits))
        if count is not None and not 1 <= count <= MAX_GENERATED:
            raise InputError(f"count must be between 1 and {MAX_GENERATED:,}; got {count}")
        target = None if out is None else _jsonl_target(out)
        made = source._generate(split, count or GENERATED[split], seed)
        if target:
            files.write_jsonl(target, map(task_row, made))
    return made


def _jsonl_target(out: str | Path) -> Path:
    path = Path(out).expanduser()
    files.check_writable(path, folder=False)
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
        raise InputError(f"{path}: the output is JSONL; give it a name that ends in .jsonl")
    return path
