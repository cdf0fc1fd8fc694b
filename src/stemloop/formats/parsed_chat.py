"""A conversation as it is read from a row or a span, and how two such parts are joined."""

from dataclasses import dataclass, field

from stemloop.chat.json_text import dumps
from stemloop.chat.message_formats import merge_messages
from stemloop.records import Json

# Fields of a row that name the conversation's place in a data set, whichever turn brought them.
DATASET_FIELDS = ("task_id", "group_id", "cluster", "reward", "passed", "turns")
# What code raises when a value has another type than its format gives it.
PARSE_ERRORS = (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)


@dataclass(slots=True)
class ParsedChat:
    """One request with its reply, or several that were joined. The prompt is `messages[:start]`.

    `previous` (a response's id) and `thread` name a history that the provider kept, and so is not
    in `messages`. `fields` is the rest of the row. A part that is `whole` is joined to nothing.

    `scores`, `fields` and the `info` in `meta` are about all of its replies. What is known of one
    reply is in that message's own `meta`. `passed` is a grader's verdict, if there was one.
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
    passed: bool | None = None

    @property
    def replies(self) -> list[Json]:
        """The messages that the logged model wrote."""
        return [m for m in self.messages[self.start :] if m["role"] == "assistant"]


def message_signature(message: Json) -> bytes:
    """What stays of a message when a client sends it back as history."""
    said = f"\0{message['role']}\0{message['content'].strip()}".encode()
    for call in message.get("tool_calls", ()):
        function = call["function"]
        said += dumps([function["name"], function["arguments"]], sort_keys=True)
    return said


def merge_split_turns(part: ParsedChat) -> None:
    """Text between a call and its result belongs to the call's turn."""
    messages = part.messages
    for index in range(len(messages) - 3, -1, -1):
        if "tool_calls" in messages[index] and messages[index + 1]["role"] == "assistant":
            ids = [call.get("id") for call in messages[index]["tool_calls"]]
            then = messages[index + 2 :]
            if then and then[0]["role"] == "tool" and then[0].get("tool_call_id", "") in ids:
                messages[index : index + 2] = [merge_messages(*messages[index : index + 2])]
                part.start -= part.start > index


def count_system_messages(messages: list[Json]) -> int:
    """How many system messages stand at the start."""
    return next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))


def without_trailing_results(messages: list[Json]) -> list[Json]:
    """Up to the last reply. A client may word the results that follow it differently."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "tool":
        end -= 1
    return messages[:end]


def prepend_history(part: ParsedChat, history: list[Json]) -> None:
    """Put the history before a part that holds only the newest messages."""
    head = count_system_messages(part.messages)
    system, own = part.messages[:head], part.messages[head:]
    before = without_trailing_results(history) if own and own[0]["role"] != "user" else history
    if head < part.start and before and message_signature(own[0]) == message_signature(before[-1]):
        before = before[:-1]  # the call, sent again with its result
    messages = (system + before[count_system_messages(before) :] if system else before) + own
    part.start += len(messages) - len(part.messages)
    part.messages = messages


def message_meta(message: Json) -> Json:
    """What is known of one reply, to be changed in place."""
    found: Json = message.setdefault("meta", {})
    return found


def spread_scores(part: ParsedChat) -> None:
    """Give each reply the scores of the whole part, unless it has its own."""
    if part.scores and (replies := part.replies):
        for reply in replies:
            message_meta(reply)["scores"] = part.scores | message_meta(reply).get("scores", {})
        part.scores = {}


def _move_meta_to_replies(part: ParsedChat) -> None:
    """Before a join, so that what was said of this part is not taken for all of the result."""
    if not (replies := part.replies):
        return
    if part.passed is not None:
        part.scores["passed"] = float(part.passed)
    spread_scores(part)
    labels = {key: value for key, value in part.fields.items() if key not in DATASET_FIELDS}
    if isinstance(part.meta.get("info"), dict):
        labels |= part.meta.pop("info")
    held = {name for reply in replies for name in reply.get("meta", {}).get("info", ())}
    if new := {key: value for key, value in labels.items() if key not in held}:
        message_meta(replies[-1]).setdefault("info", {}).update(new)
    if part.status == "truncated" and not any("status" in r.get("meta", ()) for r in replies):
        message_meta(replies[-1])["status"] = "truncated"


def extend_chat(first: ParsedChat, then: ParsedChat) -> None:
    """Make `first` the conversation that `then`, which holds all of its history, carries on."""
    _move_meta_to_replies(first)
    _move_meta_to_replies(then)
    shift = count_system_messages(then.messages) - count_system_messages(first.messages)
    for index, old in enumerate(first.messages[first.start :], first.start + shift):
        # A client sends a reply back without its reasoning, and without what is known of it.
        kept = {key: old[key] for key in ("reasoning_content", "weight", "meta") if key in old}
        if kept and index < then.start:
            then.messages[index] = then.messages[index] | kept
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
    first.passed = None
    _merge_meta(first.meta, then.meta)


def _merge_meta(own: Json, meta: Json) -> None:
    for key, value in meta.items():
        old = own.get(key)
        if key == "usage" and isinstance(old, dict) and isinstance(value, dict):
            counts = {k: n for k, n in value.items() if isinstance(n, int)}
            own[key] = old | {
                k: n + old[k] if type(old.get(k)) is int else n for k, n in counts.items()
            }
        elif key == "comments" and isinstance(old, list) and isinstance(value, list):
            own[key] = old + [comment for comment in value if comment not in old]
        elif old is None or (key == "model" and value):
            own[key] = value
