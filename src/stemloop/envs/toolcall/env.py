"""One turn of tool use: make the expected calls, or none where none is right."""

import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stemloop.chat.message_formats import decode_json, parse_tool_call
from stemloop.chat.messages import call_message, split_reasoning, strip_metadata
from stemloop.envs.env import Env, make_task, read_prompt, row_id
from stemloop.envs.toolcall.matching import accepts, pair_up, resolve_tool_name, same
from stemloop.formats.fields import CHAT_FIELDS, CHOSEN_FIELDS, REPLY_FIELDS, Fields
from stemloop.formats.readers import Row
from stemloop.formats.rows import BrokenCall, read_row
from stemloop.formats.verdicts import check_ratings, reply_verdicts
from stemloop.records import Json, Task, Trace

log = logging.getLogger("stemloop")

DECLINE = "I can't help with that."


def name_match(task: Task, trace: Trace) -> float:
    return _match(task, trace, arguments=False)


def full_match(task: Task, trace: Trace) -> float:
    return _match(task, trace, arguments=True)


def _match(task: Task, trace: Trace, arguments: bool) -> float:
    offered = [tool["function"]["name"] for tool in task.tools]

    def fits(made: Json, wanted: Json) -> bool:
        name = resolve_tool_name(made["name"], offered)
        if name not in offered or name != resolve_tool_name(wanted["name"], offered):
            return False
        if not arguments or (
            "accepted" in wanted and accepts(made["arguments"], wanted["accepted"])
        ):
            return True
        return "arguments" in wanted and same(made["arguments"], wanted["arguments"])

    expected = task.info["expected_calls"]
    answer = split_reasoning(trace.reply)[1]
    # Silence, an echo or a call in the wrong format is no decision to make no call.
    tried = any(
        name in offered for name in re.findall(r"""["']name["']\s*:\s*["'](.*?)["']""", answer)
    )
    asked = [m["content"].split() for m in task.messages if m["role"] == "user"]
    idle = answer.split() in [[], *asked[-1:]]
    if trace.meta.get("broken_calls") or (not trace.tool_calls and (tried or idle)):
        return 0.0
    return float(pair_up(trace.tool_calls, expected, fits))


def _reference(task: Task) -> list[Json] | str:
    """Like a model, it can call only what is on offer."""
    calls = [{"name": c["name"], "arguments": _arguments(c)} for c in task.info["expected_calls"]]
    if calls:
        return calls if _can_be_solved(task) else DECLINE
    given = task.info.get("reference")  # as curate writes it
    return (given.get("content") if isinstance(given, dict) else None) or DECLINE


def _arguments(label: Json) -> Json:
    """The fewest that the label accepts."""
    if "accepted" in label and accepts({}, label["accepted"]):
        return {}
    given: Json = label.get("arguments") or {
        key: values[0]
        for key, values in label.get("accepted", {}).items()
        if values and "" not in values
    }
    return given


def _one_call_more(task: Task) -> list[Json]:
    right = _reference(task)
    extra = {"name": task.tools[-1]["function"]["name"], "arguments": {}}
    return [*right, extra] if isinstance(right, list) else [extra]


class ToolCall(Env):
    pass_reward_name = "full_match"

    def __init__(self) -> None:
        super().__init__(
            rewards=[name_match, full_match],
            weights={"name_match": 0.5, "full_match": 0.5},
            reference=_reference,
            probes={"one call too many": _one_call_more},
        )

    def tasks_from_rows(self, rows: Sequence[Row]) -> list[Task]:
        tasks: list[Task] = []
        idle: list[Row] = []
        for row in rows:
            with row.locate_errors():
                tasks += (own := self.tasks_from_row(row))
            idle += [] if own else [row]
        if idle and tasks:
            note = "%d of %d conversations have no label or call, and give no task, such as %s"
            log.warning(note, len(idle), len(rows), idle[0].where)
        if odd := [task.id for task in tasks if not _can_be_solved(task)]:
            note = "%d tasks expect a tool that is not on offer, so no reply passes, such as %s"
            log.warning(note, len(odd), odd[0])
        return tasks

    def tasks_from_row(self, row: Row) -> list[Task]:
        if row.get("unlabelled") is True:  # by curate: the calls in its prompt are no labels
            return []
        labelled = row.get("expected_calls", "target_tool_name") is not None
        answered = (
            Fields(row.fields).name(*CHAT_FIELDS, *REPLY_FIELDS, "answers", *CHOSEN_FIELDS)
            is not None
        )
        tasks = _calling_turns(row) if answered and not labelled else []
        if not tasks and (labelled or row.has("target_tool_name")):
            tasks = [make_task(row, read_prompt(row), expected_calls=_labels(row))]
        elif not answered:
            raise ValueError("a row needs target_tool_name, expected_calls, or messages with calls")
        if tasks and not tasks[0].tools:
            raise ValueError("no tools: a row needs `tools`, a list of function schemas")
        return tasks

    def constant_replies(self, tasks: Sequence[Task]) -> list[Json]:
        labels = Counter(
            json.dumps([{"name": c["name"], "arguments": c.get("arguments", {})} for c in calls])
            for calls in (task.info["expected_calls"] for task in tasks)
        )
        common = [json.loads(label) for label, _ in labels.most_common(100)]
        return [call_message("" if calls else DECLINE, calls) for calls in common]


def _can_be_solved(task: Task) -> bool:
    offered = [tool["function"]["name"] for tool in task.tools]
    return all(
        resolve_tool_name(call["name"], offered) in offered for call in task.info["expected_calls"]
    )


def _labels(row: Row) -> list[Json]:
    if row.get("expected_calls") is not None:
        calls = decode_json(row.get("expected_calls"), "expected_calls")
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise ValueError("expected_calls must be a list of calls; [] means no call")
        return [_label(call.get("function", call)) for call in calls]
    if (name := row.get("target_tool_name")) is None:
        return []
    arguments, accepted = row.get("target_arguments"), row.get("accepted_arguments")
    return [_label({"name": name, "arguments": arguments, "accepted": accepted})]


def _label(call: Json) -> Json:
    label: Json = parse_tool_call(call)["function"]
    accepted = decode_json(call.get("accepted"), "the accepted arguments")
    if accepted is None:
        return label
    if not isinstance(accepted, dict) or not all(isinstance(v, list) for v in accepted.values()):
        raise ValueError("accepted arguments must give a list of values for each argument")
    if call.get("arguments") is None and not label["arguments"]:
        del label["arguments"]
    return {**label, "accepted": accepted}


def _calling_turns(row: Row) -> list[Task]:
    """A task for each turn that makes calls. They share a cluster, so no split parts them.

    A call that is known to be bad is no label, and its correction is.
    """
    try:
        part = read_row(row.fields)[0]
    except ValueError as error:
        # Toucan is a public set of model output: a bad row can't be mended, so it is counted.
        in_sft_config = isinstance(error, BrokenCall) and '"tool_call"' in str(row.get("messages"))
        if row.has("available_tools") or in_sft_config:
            return []
        raise
    if not part.meta.get("curated"):
        try:
            check_ratings(part, {})
        except ValueError as error:
            raise ValueError(f"first run stemloop curate, since {error}") from error
    found = reply_verdicts(part.messages, part.start, part.scores, {}, part.passed, part.status)
    messages = [strip_metadata(message) for message in part.messages]
    whole, tasks = replace(make_task(row, messages), tools=part.tools), []
    for i, message in enumerate(part.messages):
        fixed = message.get("meta", {}).get("correction")
        calls = (fixed or message).get("tool_calls", [])
        if not i or i not in found or not (found[i].learnable or fixed):
            continue
        if calls or (fixed and part.tools) or row.has("answers"):
            info = {**whole.info, "expected_calls": [call["function"] for call in calls]}
            name, cluster = f"{row_id(row)}:{i}", whole.cluster or row_id(row)
            tasks.append(replace(whole, id=name, messages=messages[:i], info=info, cluster=cluster))
    return tasks
