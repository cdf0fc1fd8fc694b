"""Messages and tool schemas in Stemloop's normal form.

In that form, content is text, a call's arguments are an object, and a result has the role `tool`.
Tool schemas are in OpenAI's chat format, and each provider's are converted to it.
"""

import json
from itertools import takewhile
from typing import Any

from stemloop.chat.message_formats import (
    decode_json,
    extract_text,
    first_value,
    parse_if_json,
    parse_messages,
)
from stemloop.errors import Unreadable
from stemloop.records import Json

# The fields of a message that a model sees. Stored hashes depend on this order.
MODEL_FIELDS = ("role", "content", "name", "tool_call_id", "reasoning_content", "tool_calls")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")
_NON_OPENAI_KEYS = {"type", *_SCHEMA_KEYS}
_as_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode


def clean_messages(raw: Any) -> list[Json]:
    """Convert messages in any supported format to the normal form, or raise ValueError."""
    try:
        return list(map(strip_metadata, parse_messages(decode_messages(raw), role=None)))
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"a message is malformed ({error})") from error


def decode_messages(raw: Any) -> list[Json]:
    """Check that this is a list of messages. A table's cell may hold it as JSON text."""
    raw = decode_json(raw, "messages")
    if not isinstance(raw, list) or not raw or not all(isinstance(m, dict) for m in raw):
        raise Unreadable("bad_message", 'messages must be a list of {"role", "content"} objects')
    return raw


def strip_metadata(message: Json) -> Json:
    """The message without its weight, ratings and other fields that a model does not see."""
    return {key: message[key] for key in MODEL_FIELDS if key == "content" or message.get(key)}


def with_system(messages: list[Json], system: Any) -> list[Json]:
    if system and messages[0]["role"] != "system":
        text = extract_text(system) if isinstance(system, list | dict) else str(system)
        return [{"role": "system", "content": text}, *messages]
    return messages


def call_message(content: str, calls: list[Json]) -> Json:
    """An assistant's message, from calls of the form {"name", "arguments"}."""
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def split_parallel_calls(messages: list[Json]) -> list[tuple[int, Json]]:
    """Split parallel tool calls into one turn each, followed by its result.

    Each message is returned with the index of the message that it came from.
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


def to_openai_message(message: Json) -> Json:
    """The message with its calls' arguments as JSON text, as OpenAI's format has them."""
    for key in ("correction", "rejected") if "meta" in message else ():
        if other := message["meta"].get(key):
            message = message | {"meta": message["meta"] | {key: to_openai_message(other)}}
    calls = []
    for call in message.get("tool_calls") or []:
        function = call["function"]
        text = _as_json(function["arguments"])
        calls.append({**call, "function": {**function, "arguments": text}})
    return {**message, "tool_calls": calls} if calls else message


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a reply into its reasoning, with tags, and its answer, which may be empty."""
    head, tag, tail = text.partition("</think>")
    if tag:
        return head + tag, tail
    return (text, "") if text.lstrip().startswith("<think>") else ("", text)


def clean_tools(raw: Any) -> list[Json]:
    """Convert tool schemas to OpenAI's form. Unlike `parse_tools`, reject any that has no name."""
    raw = decode_json(raw or [], "tools") or []
    if not isinstance(raw, list):
        raise ValueError("tools must be a list of function schemas")
    try:
        each = [parse_tools([tool]) if isinstance(tool, dict) else [] for tool in raw]
    except (TypeError, AttributeError) as error:
        raise ValueError("a tool has no name") from error
    if not all(each):
        raise ValueError("a tool has no name")
    return [tool for tools in each for tool in tools]


def parse_tools(raws: Any) -> list[Json]:
    """The schemas of function tools. A provider's built-in ones, like web search, are skipped."""
    raws = parse_if_json(raws) or []
    if isinstance(raws, str) and not raws.startswith(("[", "{")):
        return []  # how a logger prints an SDK's NOT_GIVEN
    if isinstance(raws, str):
        raise Unreadable("cut_off", "the tools' schemas are not valid JSON; were they cut off?")
    tools: list[Json] = []
    for raw in raws if isinstance(raws, list) else [raws]:
        if isinstance(raw, str) and isinstance(raw := parse_if_json(raw), str):
            raise Unreadable("cut_off", "a tool's schema is not valid JSON; was it cut off?")
        inner = raw.get("function")
        if type(inner) is dict and inner.get("name") and _is_openai_function(inner):
            tools.append({"type": "function", "function": inner})
        elif spec := raw.get("toolSpec"):  # Bedrock
            schema = spec.get("inputSchema") or {}
            tools += parse_tools(spec | {"input_schema": schema.get("json", schema)})
        elif declared := first_value(raw, "function_declarations", "functionDeclarations"):
            tools += parse_tools(lowercase_types(declared))
        elif raw.get("type") == "namespace":
            tools += parse_tools(raw.get("tools"))
        elif str(raw.get("type"))[-8:].isdigit():  # Anthropic's, such as web_search_20250305
            continue
        elif (function := raw.get("function") or raw).get("name"):
            tools.append({"type": "function", "function": _to_openai_function(function)})
    if not all(isinstance(tool["function"]["name"], str) for tool in tools):
        raise ValueError("a tool's name must be text")
    return tools


def _is_openai_function(function: Json) -> bool:
    return type(function.get("parameters", {})) is dict and _NON_OPENAI_KEYS.isdisjoint(function)


def _to_openai_function(raw: Json) -> Json:
    if _is_openai_function(raw):
        return raw
    kept = {key: raw[key] for key in ("name", "description") if raw.get(key) is not None}
    if (schema := first_value(raw, "parameters", *_SCHEMA_KEYS)) is not None:
        kept["parameters"] = parse_if_json(schema)
        if not isinstance(kept["parameters"], dict):
            raise Unreadable("cut_off", f"the schema of {kept['name']} is not valid JSON")
    return kept if raw.get("strict") is None else kept | {"strict": raw["strict"]}


def lowercase_types(schema: Any) -> Any:
    """Gemini writes types in capitals."""
    if isinstance(schema, list):
        return [lowercase_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else lowercase_types(value)
        for key, value in schema.items()
    }
