"""The built-in `toolcall` environment: in one turn, make the expected calls, or none if none is."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from stemloop.chat.message_formats import decode_json, parse_tool_call
from stemloop.chat.messages import call_message, strip_metadata
from stemloop.envs import Row, make_task, read_prompt
from stemloop.envs.env import Env, row_id
from stemloop.formats.fields import CHAT_FIELDS, CHOSEN_FIELDS, REPLY_FIELDS, Fields
from stemloop.formats.rows import BrokenCall, read_row
from stemloop.formats.verdicts import check_ratings, reply_verdicts
from stemloop.records import Json, Task, Trace

log = logging.getLogger("stemloop")

T = TypeVar("T")
DECLINE = "I can't help with that."


def name_match(task: Task, trace: Trace) -> float:
    return _score_calls(task, trace, arguments=False)


def full_match(task: Task, trace: Trace) -> float:
    return _score_calls(task, trace, arguments=True)


def _score_calls(task: Task, trace: Trace, arguments: bool) -> float:
    offered = [tool["function"]["name"] for tool in task.tools]

    def is_match(made: Json, wanted: Json) -> bool:
        name = resolve_tool_name(made["name"], offered)
        if name not in offered or name != resolve_tool_name(wanted["name"], offered):
            return False
        if not arguments:
            return True
        if "accepted" in wanted and _is_accepted(made["arguments"], wanted["accepted"]):
            return True
        return "arguments" in wanted and json_equal(made["arguments"], wanted["arguments"])

    answer = trace.answer
    # An empty reply, an echo or a malformed call does not count as choosing to make no call.
    named = re.findall(r"""["']name["']\s*:\s*["'](.*?)["']""", answer)
    attempted = any(name in offered for name in named)
    user_turns = [m["content"].split() for m in task.messages if m["role"] == "user"]
    empty_or_echo = answer.split() in [[], *user_turns[-1:]]
    if trace.meta.get("broken_calls") or (not trace.tool_calls and (attempted or empty_or_echo)):
        return 0.0
    made, wanted = trace.tool_calls, task.info["expected_calls"]
    return float(len(made) == len(wanted) == len(pair_calls(made, wanted, is_match)))


def _reference(task: Task) -> list[Json] | str:
    """The expected calls. Like a model, it declines if one of the tools is not offered."""
    if labels := task.info["expected_calls"]:
        calls = [{"name": c["name"], "arguments": _minimal_arguments(c)} for c in labels]
        return calls if _can_be_solved(task) else DECLINE
    given = task.info.get("reference")  # as curate writes it
    return (given.get("content") if isinstance(given, dict) else None) or DECLINE


def _minimal_arguments(label: Json) -> Json:
    if "accepted" in label and _is_accepted({}, label["accepted"]):
        return {}
    accepted = label.get("accepted", {})
    required = {key: values[0] for key, values in accepted.items() if values and "" not in values}
    return label.get("arguments") or required


def _extra_call_probe(task: Task) -> list[Json]:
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
            probes={"one call too many": _extra_call_probe},
        )

    def tasks_from_rows(self, rows: Sequence[Row]) -> list[Task]:
        tasks: list[Task] = []
        skipped: list[Row] = []
        for row in rows:
            with row.locate_errors():
                tasks += (row_tasks := self.tasks_from_row(row))
            skipped += [] if row_tasks else [row]
        if skipped and tasks:
            note = "%d of %d conversations have no label or call, and give no task, such as %s"
            log.warning(note, len(skipped), len(rows), skipped[0].where)
        if unsolvable := [task.id for task in tasks if not _can_be_solved(task)]:
            note = "%d tasks expect a tool that is not on offer, so no reply passes, such as %s"
            log.warning(note, len(unsolvable), unsolvable[0])
        return tasks

    def tasks_from_row(self, row: Row) -> list[Task]:
        if row.get("unlabelled") is True:  # set by curate: its calls are not labels
            return []
        labelled = row.get("expected_calls", "target_tool_name") is not None
        answered = Fields(row.fields).name(*CHAT_FIELDS, *REPLY_FIELDS, "answers", *CHOSEN_FIELDS)
        tasks = _tasks_from_conversation(row) if answered and not labelled else []
        if not tasks and (labelled or row.has("target_tool_name")):
            tasks = [make_task(row, read_prompt(row), expected_calls=_read_labels(row))]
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
    wanted = [resolve_tool_name(call["name"], offered) for call in task.info["expected_calls"]]
    return set(wanted) <= set(offered)


def _read_labels(row: Row) -> list[Json]:
    if row.get("expected_calls") is not None:
        calls = decode_json(row.get("expected_calls"), "expected_calls")
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise ValueError("expected_calls must be a list of calls; [] means no call")
        return [_read_label(call.get("function", call)) for call in calls]
    if (name := row.get("target_tool_name")) is None:
        return []
    arguments, accepted = row.get("target_arguments"), row.get("accepted_arguments")
    return [_read_label({"name": name, "arguments": arguments, "accepted": accepted})]


def _read_label(call: Json) -> Json:
    label: Json = parse_tool_call(call)["function"]
    accepted = decode_json(call.get("accepted"), "the accepted arguments")
    if accepted is None:
        return label
    if not isinstance(accepted, dict) or not all(isinstance(v, list) for v in accepted.values()):
        raise ValueError("accepted arguments must give a list of values for each argument")
    if call.get("arguments") is None and not label["arguments"]:
        del label["arguments"]
    return {**label, "accepted": accepted}


def _tasks_from_conversation(row: Row) -> list[Task]:
    """A task for each turn with tool calls. They share a cluster, so no split separates them.

    A call with a bad rating gives no task, unless it has a correction, which is then the label.
    """
    try:
        part = read_row(row.fields)[0]
    except ValueError as error:
        # Toucan is a public set of model output: a bad row can't be fixed, so it is skipped.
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
        correction = message.get("meta", {}).get("correction")
        calls = (correction or message).get("tool_calls", [])
        if not i or i not in found or not (found[i].learnable or correction):
            continue
        if calls or (correction and part.tools) or row.has("answers"):
            info = {**whole.info, "expected_calls": [call["function"] for call in calls]}
            name, cluster = f"{row_id(row)}:{i}", whole.cluster or row_id(row)
            tasks.append(replace(whole, id=name, messages=messages[:i], info=info, cluster=cluster))
    return tasks


def _short_names(name: str) -> set[str]:
    """A tool's name without its server prefix. Dots and single underscores belong to the name."""
    cuts = [m.end() for m in re.finditer(r"::|__|^[\w.-]+[:/](?!:)|\b(?:server|mcp)-", name)]
    # In notes-app-add_note the change of style shows where the server ends; in get-time none does.
    if styled := re.search(r"-([a-z0-9]+[_A-Z]\w*)$", name):
        cuts.append(styled.start(1))
    return {name[cut:] for cut in cuts if not re.match(r"(server|mcp)-", name[cut:])} - {""}


def resolve_tool_name(name: str, offered: Sequence[str]) -> str:
    """The offered tool that `name` means: itself, or the only one it is short for."""
    owners = {tool for tool in offered if name in _short_names(tool)}
    return owners.pop() if name not in offered and len(owners) == 1 else name


def json_equal(made: Any, wanted: Any, inner: Callable[[Any, Any], bool] | None = None) -> bool:
    """Equality of JSON values: 2 is 2.0, but not "2", and 1 is not true."""
    if isinstance(wanted, dict) and isinstance(made, dict):
        return made.keys() == wanted.keys() and all(json_equal(made[k], wanted[k]) for k in wanted)
    if isinstance(wanted, list) and isinstance(made, list):
        return len(made) == len(wanted) and all(map(inner or json_equal, made, wanted))
    if isinstance(made, bool) or isinstance(wanted, bool):
        return made is wanted
    if isinstance(made, float) and isinstance(wanted, float):
        return made == wanted or abs(made - wanted) <= 4 * max(math.ulp(made), math.ulp(wanted))
    return bool(made == wanted)


def _is_accepted(made: Json, accepted: dict[str, list[Any]]) -> bool:
    """BFCL's labels: each key lists its accepted values, and "" lets it be left out."""
    return made.keys() <= accepted.keys() and all(
        any(_matches_alternative(made[key], value) for value in values)
        if key in made
        else "" in values or not values
        for key, values in accepted.items()
    )


def _matches_alternative(made: Any, wanted: Any) -> bool:
    listed = isinstance(wanted, dict) and all(isinstance(v, list) for v in wanted.values())
    if listed and isinstance(made, dict) and _is_accepted(made, wanted):
        return True
    return json_equal(made, wanted, _matches_alternative)


def pair_calls(
    made: Sequence[T], wanted: Sequence[T], is_match: Callable[[T, T], bool]
) -> dict[int, int]:
    """Pair as many calls as possible, in any order: bipartite matching by augmenting paths.

    Returns the index in `made` for each index in `wanted` that has a partner.
    """
    partner: dict[int, int] = {}

    def place(i: int, attempted: set[int]) -> bool:
        for j, target in enumerate(wanted):
            if j not in attempted and is_match(made[i], target):
                attempted.add(j)
                if j not in partner or place(partner[j], attempted):
                    partner[j] = i
                    return True
        return False

    for i in range(len(made)):
        place(i, set())
    return partner
