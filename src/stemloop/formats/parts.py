"""A conversation as it is read from a row or a span, and how two such parts are joined."""

from dataclasses import dataclass, field

import orjson

from stemloop.chat.dialects import one_turn
from stemloop.records import Json

# What code raises when a value has another type than its format gives it.
MALFORMED = (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)


@dataclass(slots=True)
class Part:
    """One request with its reply, or several that were joined. The prompt is `messages[:start]`.

    `previous` (a response's id) and `thread` name a history that the provider kept, and so is not
    in `messages`. `fields` is the rest of the row. A part that is `whole` is joined to nothing.
    """

    messages: list[Json]
    start: int
    tools: list[Json] = field(default_factory=list)
    id: str | None = None
    status: str = "ok"
    time: float | None = None
    scores: Json = field(default_factory=dict)
    meta: Json = field(default_factory=dict)
    fields: Json = field(default_factory=dict)
    responses: list[str] = field(default_factory=list)
    previous: str | None = None
    thread: str | None = None
    whole: bool = False
    user: str | None = None


def signature(message: Json) -> bytes:
    """What stays of a message when a client sends it back as history."""
    said = f"\0{message['role']}\0{message['content'].strip()}".encode()
    for call in message.get("tool_calls", ()):
        function = call["function"]
        spelt = [function["name"], orjson.loads(function["arguments"])]
        said += orjson.dumps(spelt, option=orjson.OPT_SORT_KEYS)
    return said


def close_turns(part: Part) -> None:
    """Text between a call and its result belongs to the call's turn."""
    messages = part.messages
    for index in range(len(messages) - 3, -1, -1):
        if "tool_calls" in messages[index] and messages[index + 1]["role"] == "assistant":
            ids = [call.get("id") for call in messages[index]["tool_calls"]]
            then = messages[index + 2 :]
            if then and then[0]["role"] == "tool" and then[0].get("tool_call_id", "") in ids:
                messages[index : index + 2] = [one_turn(*messages[index : index + 2])]
                part.start -= part.start > index


def preamble(messages: list[Json]) -> int:
    """How many system messages stand at the start."""
    return next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))


def said(messages: list[Json]) -> list[Json]:
    """Up to the last reply. A client may word the results that follow it differently."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "tool":
        end -= 1
    return messages[:end]


def complete(part: Part, history: list[Json]) -> None:
    """Put the history before a part that holds only the newest messages."""
    head = preamble(part.messages)
    system, own = part.messages[:head], part.messages[head:]
    before = said(history) if own and own[0]["role"] != "user" else history
    if head < part.start and before and signature(own[0]) == signature(before[-1]):
        before = before[:-1]  # the call, sent again with its result
    messages = (system + before[preamble(before) :] if system else before) + own
    part.start += len(messages) - len(part.messages)
    part.messages = messages


def extend(first: Part, then: Part) -> None:
    """Make `first` the conversation that `then`, which holds all of its history, carries on."""
    shift = preamble(then.messages) - preamble(first.messages)
    for index, old in enumerate(first.messages[first.start :], first.start + shift):
        if "reasoning_content" in old and index < then.start:  # clients leave it out
            then.messages[index] = old | then.messages[index]
    replied = first.start < len(first.messages)
    # A reply that was cut off is still there. A call that failed and was repeated is not.
    if then.status != "ok" or first.status != "truncated":
        first.status = then.status
        first.meta.pop("error", None)
    first.start = first.start + shift if replied else then.start
    first.messages = then.messages
    if first.tools != then.tools:
        by_name = {tool["function"]["name"]: tool for tool in first.tools + then.tools}
        first.tools = list(by_name.values())
    first.responses += then.responses
    first.fields |= {key: value for key, value in then.fields.items() if value is not None}
    remark(first, then.scores, then.meta)


def remark(part: Part, scores: Json, meta: Json) -> None:
    """Add to what is known of a part. Of two scores with one name, the lower counts."""
    own = part.meta
    for name, value in [*scores.items(), *meta.get("highest", {}).items()]:
        if (old := part.scores.get(name)) is None:
            part.scores[name] = value
        elif value is not None and value != old:
            part.scores[name] = min(old, value)
            highest = own.setdefault("highest", {})
            highest[name] = max(old, value, highest.get(name, value))
    for key, value in meta.items():
        old = own.get(key)
        if key == "usage" and isinstance(old, dict) and isinstance(value, dict):
            counts = {k: n for k, n in value.items() if isinstance(n, int)}
            own[key] = old | {
                k: n + old[k] if type(old.get(k)) is int else n for k, n in counts.items()
            }
        elif key == "comments" and isinstance(old, list) and isinstance(value, list):
            own[key] = old + [comment for comment in value if comment not in old]
        elif key == "info" and isinstance(old, dict) and isinstance(value, dict):
            own[key] = old | value
        elif key != "highest" and (old is None or (key == "model" and value)):
            own[key] = value
