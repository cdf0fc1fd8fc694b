"""Chat messages and tool schemas as people store them, brought to one form.

Content is text, a call's arguments are an object, and a tool's reply has the role `tool`.
"""

import json
from itertools import takewhile
from typing import Any

from stemloop.errors import unknown
from stemloop.records import Json

ROLES = {"system", "user", "assistant", "tool"}
OTHER_ROLES = {"developer": "system", "function": "tool", "tool_response": "tool"}


def decoded(value: Any, what: str) -> Any:
    """The value itself, or what it spells if it is JSON text, as in a CSV cell."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from error


def clean_messages(raw: Any) -> list[Json]:
    raw = decoded(raw, "messages")
    if not isinstance(raw, list) or not raw or not all(isinstance(m, dict) for m in raw):
        raise ValueError('messages must be a list of {"role", "content"} objects')
    messages: list[Json] = []
    for entry in raw:
        message = _message(entry)
        last = messages[-1] if messages else {}
        # The legacy form holds one call a message, so a run of them is a single turn.
        if entry.get("function_call") and last.get("role") == "assistant":
            last["content"] = "\n".join(filter(None, [last["content"], message["content"]]))
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _message(raw: Json) -> Json:
    role = str(raw.get("role")).strip().lower()
    role = OTHER_ROLES.get(role, role)
    if role not in ROLES:
        raise ValueError(unknown("role", str(raw.get("role")), ROLES))
    message: Json = {"role": role, "content": _text(raw.get("content"), role)}
    for key in ("name", "tool_call_id", "reasoning_content"):
        if raw.get(key):
            message[key] = raw[key]
    for key in ("reasoning", "thinking"):
        if raw.get(key) and isinstance(raw[key], str):
            message.setdefault("reasoning_content", raw[key])
    calls = [raw["function_call"]] if raw.get("function_call") else raw.get("tool_calls")
    if calls:
        calls = decoded(calls, "tool_calls")
        if not isinstance(calls, list):
            raise ValueError("tool_calls must be a list")
        message["tool_calls"] = [clean_call(call) for call in calls]
    return message


def _text(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "".join(str(part["text"]) for part in content)
    if role == "tool" or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False)
    raise ValueError("content must be text; images and audio are not supported")


def clean_call(raw: Any) -> Json:
    function = raw.get("function", raw) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no name")
    what = f"the arguments of {function['name']}"
    given = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    arguments = decoded(next(filter(None, given), {}), what)
    if not isinstance(arguments, dict):
        raise ValueError(f"{what} must be an object")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": raw["id"], **call} if raw.get("id") else call


def clean_tools(raw: Any) -> list[Json]:
    raw = decoded(raw or [], "tools") or []
    if not isinstance(raw, list):
        raise ValueError("tools must be a list of function schemas")
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in raw]
    if not all(
        isinstance(f, dict) and isinstance(f.get("name"), str) and f["name"] for f in functions
    ):
        raise ValueError("a tool has no name")
    return [{"type": "function", "function": function} for function in functions]


def call_message(content: str, calls: list[Json]) -> Json:
    """An assistant's message, from calls of the form {"name", "arguments"}."""
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def one_call_a_turn(messages: list[Json]) -> list[tuple[int, Json]]:
    """Parallel calls as successive turns, each followed by its result.

    Each message comes with the index of the one that it was made from.
    """
    split: list[tuple[int, Json]] = []
    moved: set[int] = set()
    for i, message in enumerate(messages):
        if len(calls := message.get("tool_calls") or []) < 2:
            split += [] if i in moved else [(i, message)]
            continue
        later = range(i + 1, len(messages))
        results = list(takewhile(lambda j: messages[j]["role"] == "tool", later))
        ids = [call["id"] for call in calls if call.get("id")]
        for number, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if number else message
            split.append((i, {**turn, "tool_calls": [call]}))
            # A result that names none of the calls answers them in order.
            for j in results:
                answers = messages[j].get("tool_call_id")
                if j not in moved and (answers == call.get("id") or answers not in ids):
                    moved.add(j)
                    split.append((j, messages[j]))
                    break
    return split


def for_openai(message: Json) -> Json:
    """OpenAI's rows hold a call's arguments as JSON text."""
    calls = []
    for call in message.get("tool_calls") or []:
        function = call["function"]
        text = json.dumps(function["arguments"], ensure_ascii=False, allow_nan=False, default=str)
        calls.append({**call, "function": {**function, "arguments": text}})
    return {**message, "tool_calls": calls} if calls else message


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning with its tags, and what follows. Unfinished reasoning takes the whole text."""
    head, tag, tail = text.partition("</think>")
    if tag:
        return head + tag, tail
    return (text, "") if text.lstrip().startswith("<think>") else ("", text)
