"""Reshaping a conversation's tool calls and results, for templates that need them otherwise."""

from collections.abc import Iterable
from typing import Any

from stemloop.records import Json


def count_calls(messages: Iterable[Json]) -> int:
    return sum(len(message.get("tool_calls") or []) for message in messages)


def with_call_ids(messages: list[Json], count: int) -> list[Json]:
    """Give tool calls and their results ids of nine characters, as Mistral's template requires."""
    numbered: list[Json] = []
    waiting: list[tuple[Any, str]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), f"call{count + i:05}") for i, call in enumerate(calls)]
            count += len(calls)
            fresh = [{**call, "id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = {**message, "tool_calls": fresh}
        elif message["role"] == "tool" and waiting:
            hits = [i for i, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")]
            message = {**message, "tool_call_id": waiting.pop(hits[0] if hits else 0)[1]}
        numbered.append(message)
    return numbered


def merge_orphan_results(messages: list[Json]) -> list[Json]:
    """Fold tool messages that answer no call, which strict templates reject, into other turns.

    The error message for a malformed call is such a message.
    """
    merged: list[Json] = []
    for message in messages:
        if message["role"] != "tool" or "tool_call_id" in message:
            merged.append(message)
        elif merged and merged[-1]["role"] == "tool":
            content = f"{merged[-1]['content']}\n{message['content']}"
            merged[-1] = {**merged[-1], "content": content}
        else:
            merged.append({"role": "user", "content": message["content"]})
    return merged


def split_preambles(messages: list[Json]) -> list[Json]:
    """Make the text beside tool calls a message of its own, before them."""
    split: list[Json] = []
    for message in messages:
        if (calls := message.get("tool_calls")) and message["content"].strip():
            split.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": calls}
        split.append(message)
    return split


def drop_preambles(messages: list[Json]) -> list[Json]:
    return [m | {"content": ""} if m.get("tool_calls") else m for m in messages]
