"""Chat messages and tool schemas as people store them, brought to one form.

Content is text, a call's arguments are an object, and a tool's reply has the role `tool`.
"""

import json
from itertools import takewhile
from typing import Any

from stemloop.chat.message_formats import decode_json, extract_text, parse_messages
from stemloop.chat.tool_schemas import parse_tools
from stemloop.errors import Unreadable
from stemloop.records import Json

# What a model is shown of a message. Runs store hashes that depend on this order.
MODEL_FIELDS = ("role", "content", "name", "tool_call_id", "reasoning_content", "tool_calls")
_as_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode


def clean_messages(raw: Any) -> list[Json]:
    """Raises ValueError for what is no conversation."""
    try:
        return [
            strip_metadata(message) for message in parse_messages(decode_messages(raw), role=None)
        ]
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"a message is not as its format says ({error})") from error


def decode_messages(raw: Any) -> list[Json]:
    """Raw messages, which a table holds as JSON text."""
    raw = decode_json(raw, "messages")
    if not isinstance(raw, list) or not raw or not all(isinstance(m, dict) for m in raw):
        cause = 'messages must be a list of {"role", "content"} objects'
        raise Unreadable("bad_message", cause)
    return raw


def strip_metadata(message: Json) -> Json:
    """Without its weight, ratings and other notes."""
    return {key: message[key] for key in MODEL_FIELDS if key == "content" or message.get(key)}


def with_system(messages: list[Json], system: Any) -> list[Json]:
    if system and messages[0]["role"] != "system":
        text = extract_text(system) if isinstance(system, list | dict) else str(system)
        return [{"role": "system", "content": text}, *messages]
    return messages


def clean_tools(raw: Any) -> list[Json]:
    """Unlike a log, a task or a request may hold only tools that a model can be shown."""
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


def call_message(content: str, calls: list[Json]) -> Json:
    """An assistant's message, from calls of the form {"name", "arguments"}."""
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def split_parallel_calls(messages: list[Json]) -> list[tuple[int, Json]]:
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


def to_openai_message(message: Json) -> Json:
    """OpenAI's rows hold a call's arguments as JSON text."""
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
    """The reasoning with its tags, and what follows. Unfinished reasoning takes the whole text."""
    head, tag, tail = text.partition("</think>")
    if tag:
        return head + tag, tail
    return (text, "") if text.lstrip().startswith("<think>") else ("", text)
