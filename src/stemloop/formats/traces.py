"""Traces and tasks as rows: OpenAI-style chat rows with extra fields."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from stemloop.chat.message_formats import parse_if_json, parse_messages
from stemloop.chat.messages import to_openai_message
from stemloop.errors import Unreadable, version_fault
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.formats.readers import Row
from stemloop.formats.scores import parse_number
from stemloop.formats.times import EARLIEST, format_time
from stemloop.records import TRACE_FORMAT, Json, Task, Trace


def _format_problem(given: object) -> str | None:
    found = str(TRACE_FORMAT if given is None else given).removesuffix(".0")  # text in a table
    fault = version_fault(int(found) if re.fullmatch("[1-9][0-9]*", found) else found, TRACE_FORMAT)
    return fault and f"this trace {fault}"


def check_trace_format(row: Row) -> None:
    if fault := _format_problem(row.get("trace_format") or None):
        raise ValueError(fault)


def trace_to_row(trace: Trace) -> Json:
    turns = [
        {**vars(turn), "logprobs": [round(x, 6) for x in turn.logprobs]} for turn in trace.turns
    ]
    messages = [to_openai_message(message) for message in trace.messages]
    return {"trace_format": TRACE_FORMAT, **vars(trace), "messages": messages, "turns": turns}


def task_to_row(task: Task) -> Json:
    row = {"id": task.id, "messages": task.messages, "tools": task.tools, "cluster": task.cluster}
    return {**{key: value for key, value in row.items() if value}, **task.info}


def hash_tasks(tasks: Iterable[Task]) -> str:
    """Of what was read, so moving the file or changing its line endings makes no difference."""
    digest = hashlib.sha256()
    for task in tasks:
        # By name: a field that Task gains must not change the hashes that runs have stored.
        names = ("id", "messages", "tools", "info", "cluster")
        digest.update(ascii({name: getattr(task, name) for name in names}).encode())
    return digest.hexdigest()


UNGRADED: Json = dict.fromkeys(("task_id", "group_id", "cluster", "reward")) | {"passed": False}


NOTE_TYPES = dict.fromkeys(("scores", "highest", "info", "correction", "rejected"), dict)


LIST_NOTES = ("comments", "unread")


def chat_to_row(part: ParsedChat) -> Json:
    scores, meta = summarize_replies(part)
    if part.passed is None and part.fields.get("reward") is not None:
        scores.pop("reward", None)  # it is a field of the row; with a score it would look graded
    if part.time and part.time >= EARLIEST and "time" not in meta:
        meta["time"] = format_time(part.time)
    messages = [to_openai_message(message) for message in part.messages]
    row = {"trace_format": TRACE_FORMAT, "id": part.id, "messages": messages, "tools": part.tools}
    own = {"scores": scores, "status": part.status, "meta": meta, "start": part.start}
    return row | UNGRADED | {"turns": []} | part.fields | own


def chat_to_trace(part: ParsedChat) -> Trace:
    scores, meta = summarize_replies(part)
    names = ("task_id", "group_id", "cluster")
    given = (part.fields.get(name) for name in names)
    task, group, cluster = (None if value is None else str(value) for value in given)
    return Trace(
        part.messages,
        part.tools,
        task,
        group,
        cluster,
        scores=scores,
        reward=parse_number(part.fields.get("reward")),
        passed=bool(scores.get("passed") if part.passed is None else part.passed),
        status=part.status,  # type: ignore[arg-type]
        meta=meta,
        start=part.start,
    )


def summarize_replies(part: ParsedChat) -> tuple[Json, Json]:
    """The scores and `meta` of the whole. Of several scores with one name, the lowest counts."""
    scores, meta = dict(part.scores), dict(part.meta)
    highest = dict(meta.get("highest", {}))
    for own in _turns(part):
        for name, value in [*own.get("scores", {}).items(), *own.get("highest", {}).items()]:
            if (old := scores.get(name)) is None:
                scores[name] = value
            elif value is not None and value != old:
                scores[name] = min(old, value)
                highest[name] = max(old, value, highest.get(name, value))
        if labels := {k: v for k, v in own.get("info", {}).items() if k not in part.fields}:
            meta["info"] = _as_dict(meta.get("info")) | labels
        old = meta.get("comments", [])
        if new := [text for text in own.get("comments", ()) if text not in old]:
            meta["comments"] = old + new
    return scores, meta | {"highest": highest} if highest else meta


def check_trace_version(given: Any) -> None:
    if given != TRACE_FORMAT and (fault := _format_problem(given)):
        is_newer = (parse_number(given) or 0) > TRACE_FORMAT
        raise Unreadable("newer_format" if is_newer else "malformed", fault)


def parse_reply_meta(given: Any) -> Json:
    """A reply's `meta`, as we wrote it."""
    own = dict(given)
    kinds: dict[str, type] = NOTE_TYPES | dict.fromkeys(LIST_NOTES, list)
    for key, value in own.items():
        if not isinstance(value, kinds.get(key, object)):
            raise ValueError(f"a message's meta.{key} is damaged")
    for key in own.keys() & {"correction", "rejected"}:
        (own[key],) = parse_messages([own[key]], "assistant")
    for key in own.keys() & {"scores", "highest"}:
        own[key] = _parse_scores(own[key])
    return own


def restore_chat(part: ParsedChat, scores: Any) -> None:
    """Read the row's scores and grade, and take out of the summary what its replies hold."""
    part.scores, fields = _parse_scores(parse_if_json(scores) or {}), part.fields
    # A trace that was never graded also says that it has not passed, and may have a reward of 0.
    if (reward := parse_number(fields.get("reward"))) is not None:
        by_us, passed = (
            part.meta.get("format") in (None, "stemloop"),
            parse_number(fields.get("passed")),
        )
        if (by_us and part.scores) or (passed and "passed" not in part.scores):
            part.passed = bool(passed)
        elif not (by_us and parse_if_json(fields.get("turns"))):
            part.scores.setdefault("reward", reward)
    if not (turns := _turns(part)):
        return
    scored = {name for own in turns for name in own.get("scores", ())}
    labelled = {name for own in turns for name in own.get("info", ())}
    said = [text for own in turns for text in own.get("comments", ())]
    part.scores = {name: value for name, value in part.scores.items() if name not in scored}
    part.fields = {name: value for name, value in fields.items() if name not in labelled}
    if labelled and (info := _as_dict(part.meta.pop("info", None))).keys() - labelled:
        part.meta["info"] = {name: value for name, value in info.items() if name not in labelled}
    if said and (others := [text for text in part.meta.pop("comments", ()) if text not in said]):
        part.meta["comments"] = others


def _turns(part: ParsedChat) -> list[Json]:
    return [reply["meta"] for reply in part.replies if "meta" in reply]


def _as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _parse_scores(given: Any) -> Json:
    if not isinstance(given, dict):
        raise ValueError("scores must be an object")
    scores = {
        name: value if type(value) is int else parse_number(value) for name, value in given.items()
    }
    for name, value in scores.items():
        if value is None and given[name] is not None:
            raise ValueError(f"the score {name} must be a number")
    return scores
