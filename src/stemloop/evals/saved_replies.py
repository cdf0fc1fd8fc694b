"""Reading a saved reply or episode, in any supported row format, as a `Trace`."""

from dataclasses import replace

from stemloop.chat.message_formats import decode_json, parse_tool_call
from stemloop.chat.messages import call_message, clean_messages, strip_metadata
from stemloop.chat.tool_parsers import parse_any_format, parse_reply
from stemloop.formats.fields import LABEL_FIELDS, Fields, normalize_name
from stemloop.formats.logged_calls import is_api_log
from stemloop.formats.readers import Row
from stemloop.formats.rows import has_conversation, read_row, read_task_prompt
from stemloop.formats.traces import check_trace_format
from stemloop.records import Json, Task, Trace, Turn
from stemloop.rollout.openai_messages import withheld_reason

REPLY_FIELDS = ("reply", "completion", "response", "final_text", "final_response")
CALL_FIELDS = ("tool_calls", "output_tools")


def parse_saved_reply(row: Row, task: Task, interactive: bool) -> Trace:
    """The row as an ungraded trace of `task`. Raises ValueError if it holds no valid reply."""
    check_trace_format(row)
    if (messages := _read_conversation(row)) is not None:
        start = reply_start(messages, task) if interactive else len(messages) - 1
    elif any(map(row.has, REPLY_FIELDS)):
        messages, start = [*task.messages, *_read_bare_reply(row, interactive)], len(task.messages)
    else:
        raise ValueError(f"no reply: a row needs messages, or one of {', '.join(REPLY_FIELDS)}")
    trace = Trace(messages, task.tools, task.id, cluster=task.cluster, start=start)
    if row.has("trace_format"):  # Stemloop wrote it, so its tool calls are already parsed
        return _restore_stored_fields(row, trace)
    if reason := withheld_reason(row.get("finish_reason", "stop_reason")):
        return replace(trace, status="error", meta={"stopped": "error", "error": reason})
    if start == len(messages) or (not interactive and messages[-1]["role"] != "assistant"):
        raise ValueError("the last message must be the assistant's reply")
    return _parse_text_calls(trace, task)


def _read_conversation(row: Row) -> list[Json] | None:
    """The row's messages, or None if it holds only a reply to the task's prompt."""
    logged = is_api_log(Fields(row.fields))
    if any(map(row.has, REPLY_FIELDS)) and not logged:
        return None
    if row.has("trace_format"):
        return clean_messages(row.get("messages"))
    if row.has("messages") and not logged:
        return [strip_metadata(message) for message in read_task_prompt(row.fields)[0]]
    # An answer is the task's label, and never the reply to grade.
    labels = (*LABEL_FIELDS, "target")
    fields = {k: v for k, v in row.fields.items() if normalize_name(k) not in labels}
    if not has_conversation(fields):
        return None
    part = read_row(fields)[0]
    return list(map(strip_metadata, part.messages)) if part.whole or part.replies else None


def lacks_tool_results(row: Row) -> bool:
    """Whether the row lists tool calls beside its reply, and so has no results for them."""
    return any(map(row.has, REPLY_FIELDS)) and bool(row.get(*CALL_FIELDS))


def _read_bare_reply(row: Row, interactive: bool) -> list[Json]:
    reply = row.get(*REPLY_FIELDS)
    if isinstance(reply, list):
        return clean_messages(reply)
    (last,) = clean_messages([{"role": "assistant", "content": reply}])
    listed = decode_json(row.get(*CALL_FIELDS) or [], "tool_calls")
    if not isinstance(listed, list):
        raise ValueError("tool_calls must be a list")
    calls = [parse_tool_call(call)["function"] for call in listed]
    if interactive:
        return [*(call_message("", [call]) for call in calls), last]
    return [call_message(last["content"], calls)]


def reply_start(messages: list[Json], task: Task) -> int:
    """The index of the first assistant message that is not part of the task's prompt."""
    in_prompt = [_content(m) for m in task.messages if m["role"] == "assistant"]
    for i, message in enumerate(messages):
        is_reply = message["role"] == "assistant"
        if is_reply and (not in_prompt or in_prompt.pop(0) != _content(message)):
            return i
    return len(messages)


def _content(message: Json) -> tuple[str, list[Json]]:
    return message["content"].strip(), [c["function"] for c in message.get("tool_calls", [])]


def _restore_stored_fields(row: Row, trace: Trace) -> Trace:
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
    meta.pop("error", None)  # it came from a reward, which is tried again
    cut = meta.get("stopped") or any(turn.finish == "length" for turn in turns)
    return replace(trace, status="truncated") if cut else trace


def _parse_text_calls(trace: Trace, task: Task) -> Trace:
    """Turn the tool calls that the replies spell out as text into structured ones."""
    messages, broken = trace.messages[: trace.start] or list(task.messages), 0
    start = len(messages)
    for message in trace.messages[trace.start :]:
        if message["role"] == "assistant" and not message.get("tool_calls"):
            parsed = parse_reply(message["content"], task.tools, parse_any_format)
            message, broken = call_message(parsed.content, parsed.calls), broken + parsed.broken
        messages.append(message)
    trace = replace(trace, messages=messages, start=start, meta={"broken_calls": broken})
    return replace(trace, status="truncated") if messages[-1]["role"] == "tool" else trace
