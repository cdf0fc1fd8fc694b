"""From an agent's separate requests to a trace that people can read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stemloop.chat.messages import to_openai_message
from stemloop.records import Json, Task, Trace, Turn


@dataclass(frozen=True)
class Replied:
    """A request's messages, with the reply at their end."""

    messages: list[Json]
    tools: list[Json]
    turn: Turn


def trace_of(task: Task, replies: Sequence[Replied]) -> Trace:
    """`messages` is the conversation that has the last reply. `turns` has every reply."""
    threads: list[Trace] = []
    for reply in replies:
        start, asked = len(reply.messages) - 1, _gist(reply.messages[:-1])
        if earlier := [t for t in threads if _gist(t.messages) == asked[: len(t.messages)]]:
            start = min(thread.start for thread in earlier)
            longest = max(earlier, key=lambda thread: len(thread.messages))
            threads = [thread for thread in threads if thread is not longest]
        threads.append(Trace(reply.messages, reply.tools, start=start))
    *others, main = threads or [Trace(list(task.messages), task.tools, start=len(task.messages))]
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


def _gist(messages: list[Json]) -> list[Any]:
    """Without what clients change as they copy a message: ids, names and outer spaces."""
    return [
        (m["role"], m["content"].strip(), [call["function"] for call in m.get("tool_calls", [])])
        for m in messages
    ]
