"""Assembling an agent's separate requests into one readable trace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stemloop.chat.messages import to_openai_message
from stemloop.records import Json, Task, Trace, Turn


@dataclass(frozen=True)
class AnsweredRequest:
    """A request's messages, with the reply at their end."""

    messages: list[Json]
    tools: list[Json]
    turn: Turn


def assemble_trace(task: Task, replies: Sequence[AnsweredRequest]) -> Trace:
    """Join the requests that continue one another into conversations.

    The trace's `messages` are the conversation with the last reply, and `meta.conversations` has
    the others. Its `turns` hold every reply.
    """
    chats: list[Trace] = []
    for reply in replies:
        start, prompt = len(reply.messages) - 1, _normalise(reply.messages[:-1])
        if earlier := [c for c in chats if _normalise(c.messages) == prompt[: len(c.messages)]]:
            start = min(chat.start for chat in earlier)
            longest = max(earlier, key=lambda chat: len(chat.messages))
            chats = [chat for chat in chats if chat is not longest]
        chats.append(Trace(reply.messages, reply.tools, start=start))
    *others, main = chats or [Trace(list(task.messages), task.tools, start=len(task.messages))]
    meta: Json = {"calls": len(replies)}
    if others:
        meta["conversations"] = [
            {
                "messages": [to_openai_message(m) for m in t.messages],
                "tools": t.tools,
                "start": t.start,
            }
            for t in others
        ]
    turns = [reply.turn for reply in replies]
    return replace(main, task_id=task.id, cluster=task.cluster, turns=turns, meta=meta)


def _normalise(messages: list[Json]) -> list[Any]:
    """Leave out what clients change as they copy a message: ids, names and outer spaces."""
    return [
        (m["role"], m["content"].strip(), [call["function"] for call in m.get("tool_calls", [])])
        for m in messages
    ]
