"""Converting each provider's and framework's messages to OpenAI's chat format."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stemloop.chat.json_text import loads
from stemloop.errors import Unreadable, unknown
from stemloop.records import Json

# smolagents sends its tool-call and tool-response messages as the assistant's and the user's text.
_ALIASES = {
    "system": "system developer systemmessage",
    "user": "user human humanmessage tool-response",
    "assistant": "assistant ai gpt model bot agent aimessage aimessagechunk "
    "function_call tool_call tool-call",
    "tool": "tool function observation tool_response function_response toolmessage ipython",
}
# The content of a message with one of these roles is a call.
CALL_ROLES = ("function_call", "tool_call")
MAX_LITERAL_CHARS = 2**20
ROLES = {name: role for role, names in _ALIASES.items() for name in names.split()}
TEXT_TYPES = {"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"}
REASONING_TYPES = {"reasoning", "thinking", "redacted_thinking"}
REASONING_TYPES |= {"Microsoft.Extensions.AI.TextReasoningContent"}
CALL_TYPES = {"tool_call", "tool_use", "function_call", "tool-call"}
RESULT_TYPES = {"tool_call_response", "tool_result", "function_call_output", "tool-result"}
# Gemini and Bedrock name a block by its only key.
TYPE_BY_KEY = dict.fromkeys(("function_call", "functionCall", "toolUse"), "tool_call")
TYPE_BY_KEY |= dict.fromkeys(("function_response", "functionResponse", "toolResult"), "tool_result")
ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def first_value(holder: Json, *keys: str) -> Any:
    """The value of the first of these keys that is neither missing, None nor ""."""
    for key in keys:
        if (value := holder.get(key)) is not None and value != "":
            return value
    return None


def parse_if_json(value: Any) -> Any:
    """Parse a string that holds a JSON object, list or string. Return anything else as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{", '"'):
        try:
            return loads(value)
        except ValueError:
            pass
    return value


def decode_json(value: Any, what: str) -> Any:
    """Parse a string, such as a CSV cell, as JSON or raise ValueError. Other types are kept."""
    if not isinstance(value, str):
        return value
    try:
        return loads(value)
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from error


def is_truncated_json(value: Any) -> bool:
    """Whether a string that `parse_if_json` could not parse starts like a JSON object or list."""
    return isinstance(value, str) and bool(_JSON_START.match(value))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if "role" in value or ("from" in value and "value" in value) or "lc" in value:
        return True
    kind = str(value.get("type")).lower()
    has_body = "content" in value or "data" in value
    return (kind in ROLES and has_body) or "call_id" in value or kind == "reasoning"


def has_role_and_body(value: Any) -> bool:
    """A stricter `is_message`, for JSON found inside text, which a user may have typed."""
    has_role = isinstance(value, dict) and str(value.get("role")).lower() in ROLES
    return has_role and not value.keys().isdisjoint(("content", "parts", "tool_calls"))


def parse_messages(
    raws: list[Any], role: str | None = "user", keep: Callable[[Json], Json] | None = None
) -> list[Json]:
    """Convert raw messages. `role` is the default role, and `keep` picks extra fields to copy."""
    messages: list[Json] = []
    for raw in raws:
        if not isinstance(raw, dict):
            raise Unreadable("bad_message", f"a message must be an object, not {raw!r:.60}")
        if len(raw) == 2 and str(raw.get("role")) in _ALIASES and type(raw.get("content")) is str:
            append_message(messages, {"role": raw["role"], "content": raw["content"]})
        elif plain := _fast_openai_message(raw) or _fast_otel_message(raw):
            append_message(messages, plain)
        elif result := _parse_named_result(raw, messages):
            messages.append(result)
        else:
            for message in _parse_message(raw, role):
                message = keep(raw) | message if keep else message
                append_message(messages, message, piece=_is_partial_turn(raw))
    return messages


def _fast_openai_message(raw: Json) -> Json | None:
    """A fast path for a tool call or result in OpenAI's chat format, which most logs use."""
    role, content, keys = raw.get("role"), raw.get("content"), raw.keys()
    if role == "tool" and type(content) is str and keys == {"role", "content", "tool_call_id"}:
        return make_tool_result(content, raw["tool_call_id"])
    calls = raw.get("tool_calls")
    is_call = role == "assistant" and keys == {"role", "content", "tool_calls"}
    if is_call and type(calls) is list and calls and content in (None, ""):
        return {"role": role, "content": "", "tool_calls": list(map(parse_tool_call, calls))}
    return None


def _fast_otel_message(raw: Json) -> Json | None:
    """A fast path for OpenTelemetry's usual messages, which every later span repeats."""
    parts, role = raw.get("parts"), raw.get("role")
    if type(parts) is not list or len(parts) != 1 or len(raw) != 2 + ("finish_reason" in raw):
        return None
    if type(part := parts[0]) is not dict:
        return None
    kind = part.get("type")
    if kind == "text" and role in ("system", "user", "assistant") and len(part) == 2:
        text = part.get("content")
        return {"role": role, "content": text} if type(text) is str else None
    if kind == "tool_call" and role == "assistant" and "value" not in part:
        return {"role": role, "content": "", "tool_calls": [parse_tool_call(part)]}
    is_result = kind == "tool_call_response" and role == "tool"
    if is_result and part.keys() == {"type", "id", "response"}:
        return make_tool_result(part["response"], part["id"])
    return None


def _parse_named_result(raw: Json, earlier: list[Json]) -> Json | None:
    """Langfuse's handler for LangChain JS logs a result with the tool's name as its role."""
    name = raw.get("role")
    if not isinstance(name, str) or name in ROLES:
        return None
    answered: list[str | None] = []
    for message in reversed(earlier):
        if message["role"] != "tool":
            calls = [c for c in message.get("tool_calls", ()) if c["function"]["name"] == name]
            if not (waiting := calls[answered.count(name) :]):
                return None
            return make_tool_result(raw.get("content"), waiting[0].get("id"), name)
        answered.append(message.get("name"))
    return None


def _is_partial_turn(raw: Json) -> bool:
    """The Responses API, the legacy chat form and Toucan spread one turn over several items."""
    return (
        raw.get("type") in ("function_call", "mcp_call", "message")
        or raw.get("role") == "tool_call"
        or bool(raw.get("function_call"))
    )


def merge_messages(one: Json, other: Json) -> Json:
    turn = one | other
    if "meta" in one and "meta" in other:
        turn["meta"] = one["meta"] | other["meta"]
    for key in ("content", "reasoning_content"):
        if key in turn:
            turn[key] = "\n".join(filter(None, [one.get(key), other.get(key)]))
    if "tool_calls" in turn:
        turn["tool_calls"] = one.get("tool_calls", []) + other.get("tool_calls", [])
    return turn


def append_message(messages: list[Json], message: Json, piece: bool = False) -> None:
    """Append a message, or merge it into the last one if it is a `piece` of that assistant turn.

    Text after a tool call is not merged, since that would hide that the call has no result.
    """
    last = messages[-1] if messages else {}
    thinking = "reasoning_content" in last and not last["content"] and "tool_calls" not in last
    follows_call = "tool_calls" in last and message["content"]
    same_speaker = last.get("role") == message["role"] == "assistant"
    if same_speaker and (piece or thinking) and not follows_call:
        messages[-1] = merge_messages(last, message)
    else:
        messages.append(message)


def _parse_message(raw: Json, default: str | None) -> list[Json]:
    """One raw message may give several: Anthropic and OpenTelemetry nest tool results in it."""
    if "lc" in raw and "kwargs" in raw:  # as LangChain serialises its classes
        raw = {"type": raw["id"][-1], **raw["kwargs"]}
    elif isinstance(raw.get("data"), dict) and "content" not in raw:
        raw = {"type": raw.get("type"), **raw["data"]}
    kind = str(raw.get("type")).lower()
    named = first_value(raw, "role", "from")
    if kind == "mcp_list_tools":
        return []
    if kind == "mcp_call":
        call = {"role": "assistant", "content": "", "tool_calls": [parse_tool_call(raw)]}
        return [call, make_tool_result(first_value(raw, "output", "error"), raw.get("id"))]
    if not named and "type" in raw and (kind in CALL_TYPES or kind not in {*ROLES, "message"}):
        raw, named = {"content": [raw]}, "assistant"  # an item of the Responses API
    speaker = str(named or (kind if kind in ROLES else default)).strip().lower()
    if not (role := ROLES.get(speaker)):
        absent = f"a message has no role; its fields are {', '.join(raw)[:100]}"
        cause = unknown("role", str(named)[:40], _ALIASES) if named else absent
        raise Unreadable("bad_message", cause)
    content = first_value(raw, "content", "parts", "contents", "value", "text", "refusal")
    if speaker in CALL_ROLES:
        raw, content = {"tool_calls": _parse_printed_call(content)}, None
    if role == "tool" and not _has_results(content):
        return [make_tool_result(content, first_value(raw, *ID_KEYS), raw.get("name"))]
    message: Json = {"role": role, "content": ""}
    results: list[Json] = []
    if isinstance(content, list | dict):
        for block in content if isinstance(content, list) else [content]:
            _add_block(block, message, results)
    elif content is not None:
        message["content"] = as_text(content)
    extra = raw.get("additional_kwargs") or {}
    listed = raw.get("tool_calls") or extra.get("tool_calls")
    if listed := listed or raw.get("function_call") or extra.get("function_call"):
        listed = parse_if_json(listed)
        calls = listed if type(listed) is list else [listed]
        message["tool_calls"] = list(map(parse_tool_call, calls))
    thought = first_value(raw, "reasoning_content", "reasoning", "thinking")
    thought = thought or extra.get("reasoning_content")
    if isinstance(thought, str):
        message["reasoning_content"] = thought
    if raw.get("name"):
        message["name"] = raw["name"]
    if results and not message["content"] and "tool_calls" not in message:
        return results
    return [message, *results] if "tool_calls" in message else [*results, message]


def _parse_printed_call(call: Any) -> Any:
    """Parse a tool call that is JSON or, as in the Toucan data set, a printed Python dict."""
    found = parse_if_json(call)
    if isinstance(found, str) and len(found) <= MAX_LITERAL_CHARS:
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(found)))
    if not found or isinstance(found, str):
        raise Unreadable("bad_call", "a tool call is neither JSON nor a Python dict")
    return found


def _has_results(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(block, dict)
        and (block.get("type") in RESULT_TYPES or TYPE_BY_KEY.keys() & block.keys())
        for block in content
    )


def _add_block(block: Any, message: Json, results: list[Json]) -> None:
    if isinstance(block, str):
        _append_text(message, block)
        return
    kind = block.get("type")
    if kind in CALL_TYPES and "value" in block:  # LLaMA-Factory
        block = _parse_printed_call(block["value"])
    elif kind is None:
        if key := next((key for key in TYPE_BY_KEY if block.get(key)), None):
            kind, block = TYPE_BY_KEY[key], block[key]
        elif block.get("text") is not None:
            kind = "reasoning" if block.get("thought") else "text"
    if kind in TEXT_TYPES:
        text = first_value(block, "text", "content", "refusal", "value") or ""
        _append_text(message, as_text(text.get("value", text) if type(text) is dict else text))
    elif kind in REASONING_TYPES:
        text = block.get("content") or first_value(block, "thinking", "text", "summary", "value")
        if text := extract_text(text or ""):
            message["reasoning_content"] = message.get("reasoning_content", "") + text
    elif kind in CALL_TYPES:
        message.setdefault("tool_calls", []).append(parse_tool_call(block))
    elif kind in RESULT_TYPES:
        value = first_value(block, "response", "result", "output", "content")
        if kind == "tool-result" and isinstance(value, dict) and value.keys() >= {"type", "value"}:
            # The Vercel AI SDK's wrapper, which the model never saw.
            value = extract_text(value["value"]) if value["type"] == "content" else value["value"]
        call_id, name = first_value(block, *ID_KEYS), first_value(block, "name", "toolName")
        results.append(make_tool_result(value, call_id, name))
    else:
        what = kind or next((key for key, value in block.items() if value), "empty")
        cause = f"content must be text, but holds a part of type {what!r:.40}"
        raise Unreadable("not_text", f"{cause}; images and audio are not supported")


def _append_text(message: Json, text: str) -> None:
    """Blocks get a newline between them, except a model's, which may split at a citation."""
    before = message["content"]
    needs_break = before[-1:].strip() and text[:1].strip() and message.get("role") != "assistant"
    message["content"] = f"{before}\n{text}" if needs_break else before + text


def extract_text(content: Any) -> str:
    """The text of a message's content, which is a string or a list of blocks."""
    if isinstance(content, str):
        return content
    blocks = content if isinstance(content, list) else [content]
    holders = [block if isinstance(block, dict) else {"text": block} for block in blocks]
    message = {"content": ""}
    for holder in holders:
        for block in holder.get("parts") or [holder]:
            _add_block(block, message, [])
    return message["content"]


def parse_tool_call(raw: Any) -> Json:
    function = raw if isinstance(raw, dict) else {}
    function = function["function"] if isinstance(function.get("function"), dict) else function
    name = first_value(function, "name", "toolName", "tool.name")
    if not isinstance(name, str):
        raise Unreadable("bad_call", "a tool call has no name")
    given = map(function.get, ("arguments", "args", "input", "parameters", "tool.args"))
    try:
        arguments = decode_json(next(filter(None, given), {}), f"the arguments of {name}")
    except ValueError as error:
        raise Unreadable("bad_call", str(error)) from error
    if not isinstance(arguments, dict):
        raise Unreadable("bad_call", f"the arguments of {name} must be an object")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if (call_id := first_value(raw, *ID_KEYS)) else call


def make_tool_result(value: Any, call_id: Any = None, name: Any = None) -> Json:
    # Microsoft's Agent Framework logs its own wrapper, which the model never saw.
    if isinstance(value, str) and value.startswith('{"type": "function_result"'):
        value = inner.get("result") if isinstance(inner := parse_if_json(value), dict) else value
    if isinstance(value, list) and value and all(isinstance(block, dict) for block in value):
        kinds = {str(block.get("type")) for block in value}
        bare = all(block.keys() == {"text"} for block in value)  # Bedrock's
        if len(value) == 1 and value[0].keys() == {"json"}:
            value = value[0]["json"]
        elif bare or kinds <= TEXT_TYPES | {"image", "input_image", "image_url"}:
            value = extract_text(value)
    message = {"role": "tool", "content": "" if value is None else as_text(value)}
    return message | {k: v for k, v in (("tool_call_id", call_id), ("name", name)) if v}
