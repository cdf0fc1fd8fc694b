"""Reward functions written for verl, which take the reply as text and the row's ground truth."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from stemloop.chat.message_formats import decode_json
from stemloop.errors import InputError
from stemloop.records import Json, Task, Trace
from stemloop.utils.files import to_json

Parameters = Mapping[str, inspect.Parameter]
ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def is_verl(parameters: Parameters) -> bool:
    return is_batch(parameters) or _reply_parameter(parameters) is not None


def is_batch(parameters: Parameters) -> bool:
    """The form of verl's batch reward manager: each argument is plural, and a list."""
    return "solution_strs" in parameters


def _reply_parameter(parameters: Parameters) -> str | None:
    """verl's own scorers also name the reply `model_output` or `predict_str`, and put it first."""
    if "solution_str" in parameters:
        return "solution_str"
    names = list(parameters)
    return names[0] if names[1:2] == ["ground_truth"] and names[0] != "task" else None


def keyword_map(parameters: Parameters) -> dict[str, str]:
    """Map each keyword that the function takes to the name of verl's argument for it."""
    if is_batch(parameters):
        offered = {f"{name}s": name for name in ARGUMENTS}
    else:
        renamed = {"solution_str": _reply_parameter(parameters) or ""}
        offered = {renamed.get(name, name): name for name in ARGUMENTS}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {key: name for key, name in offered.items() if takes_any or key in parameters}


def make_keywords(parameters: Parameters, task: Task, traces: Sequence[Trace]) -> Json:
    """The arguments of one call. Only the batch form gets more than one trace."""
    wanted = keyword_map(parameters)
    row = {
        "data_source": task.info.get("data_source"),
        "ground_truth": _ground_truth(task, required=_needs_truth(parameters)),
        "extra_info": _parse_object(task.info.get("extra_info") or {}),
    }
    each = [copy.deepcopy(row) | {"solution_str": _solution_text(trace)} for trace in traces]
    if is_batch(parameters):
        return {key: [values[name] for values in each] for key, name in wanted.items()}
    return {key: each[0][name] for key, name in wanted.items()}


def parse_result(result: Any) -> Any:
    """Convert verl's result. In a dict, `score` is the reward and other numbers are only logged."""
    if not isinstance(result, Mapping):
        return result
    if "score" not in result:
        raise ValueError(f'it returned {result!r:.80}, which has no "score"')
    logged = {key: x for key, x in result.items() if key != "score" and hasattr(x, "__float__")}
    return logged | {"reward": result["score"]}


def _needs_truth(parameters: Parameters) -> bool:
    return "ground_truth" in parameters or "ground_truths" in parameters


def _ground_truth(task: Task, required: bool) -> Any:
    for holder in (_parse_object(task.info.get("reward_model")), task.info):
        if isinstance(holder, Mapping) and "ground_truth" in holder:
            return holder["ground_truth"]
    if required and "answer" not in task.info:
        raise InputError(
            f"task {task.id} has no ground truth for a verl reward; "
            "give its row reward_model.ground_truth, ground_truth or answer"
        )
    return task.info.get("answer")


def _parse_object(cell: Any) -> Any:
    """A CSV file holds an object as JSON text."""
    with suppress(ValueError):
        return decode_json(cell, "the cell")
    return cell


def _solution_text(trace: Trace) -> str:
    """As in verl, all that follows the prompt: replies, tool calls and tool results."""
    parts = []
    for message in trace.messages[trace.start :]:
        text = message["content"]
        parts.append(
            f"<tool_response>\n{text}\n</tool_response>" if message["role"] == "tool" else text
        )
        for call in message.get("tool_calls", []):
            parts.append(f"<tool_call>\n{to_json(call['function'])}\n</tool_call>")
    return "\n".join(filter(None, parts))
