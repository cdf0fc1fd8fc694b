"""Chat messages in Stemloop's normal form.

In that form, content is text, a call's arguments are an object, and a result has the role `tool`.
"""

import json
from itertools import takewhile
from typing import Any

from stemloop.chat.message_formats import decode_json, extract_text, parse_messages
from stemloop.errors import Unreadable
from stemloop.records import Json

# The fields of a message that a model sees. Stored hashes depend on this order.
MODEL_FIELDS = ("role", "content", "name", "tool_call_id", "reasoning_content", "tool_calls")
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
