"""`ParsedChat`, a conversation as read from a row or a span, and how two of them are merged."""

from dataclasses import dataclass, field

from stemloop.chat.json_text import dumps
from stemloop.chat.message_formats import merge_messages
from stemloop.records import Json

# Row fields that describe the whole conversation, and so never move to a single reply.
DATASET_FIELDS = ("task_id", "group_id", "cluster", "reward", "passed", "turns")
# What parsing raises when a value does not have the type that its format promises.
PARSE_ERRORS = (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)


@dataclass(slots=True)
class ParsedChat:
    """One request with its reply, or several that were merged. The prompt is `messages[:start]`.

    `scores`, `fields` and `meta["info"]` apply to all of its replies. What is known about a single
    reply is in that message's own `meta`.
    """

    messages: list[Json]
    start: int
    tools: list[Json] = field(default_factory=list)
    id: str | None = None
    status: str = "ok"
    time: float | None = None
    scores: Json = field(default_factory=dict)
    meta: Json = field(default_factory=dict)
    fields: Json = field(default_factory=dict)  # the row's other fields
    responses: list[str] = field(default_factory=list)  # the providers' response ids
    previous: str | None = None  # the id of a response whose history the provider kept
    thread: str | None = None  # the id of a thread whose history the provider kept
    whole: bool = False  # a complete conversation, which is merged with nothing
    user: str | None = None
    passed: bool | None = None  # a grader's verdict, if it was graded

    @property
    def replies(self) -> list[Json]:
        """The messages that the logged model wrote."""
        return [m for m in self.messages[self.start :] if m["role"] == "assistant"]

    @property
    def reply_metas(self) -> list[Json]:
        return [reply["meta"] for reply in self.replies if "meta" in reply]


def signature(message: Json) -> bytes:
    """The parts of a message that are unchanged when a client sends it back as history."""
    result = f"\0{message['role']}\0{message['content'].strip()}".encode()
    for call in message.get("tool_calls", ()):
        function = call["function"]
        result += dumps([function["name"], function["arguments"]], sort_keys=True)
    return result


def has_content(reply: Json) -> bool:
    return bool(reply["content"].strip() or reply.get("tool_calls"))


def first_index(messages: list[Json], role: str) -> int:
    """The index of the first message with this role or, if there is none, their number."""
    return next((i for i, m in enumerate(messages) if m["role"] == role), len(messages))


def merge_split_turns(chat: ParsedChat) -> None:
    """Merge an assistant message between a tool call and its result into the call's message."""
    messages = chat.messages
    for index in range(len(messages) - 3, -1, -1):
        if "tool_calls" in messages[index] and messages[index + 1]["role"] == "assistant":
            ids = [call.get("id") for call in messages[index]["tool_calls"]]
            following = messages[index + 2 :]
            if following[0]["role"] == "tool" and following[0].get("tool_call_id", "") in ids:
                messages[index : index + 2] = [merge_messages(*messages[index : index + 2])]
                chat.start -= chat.start > index


def count_system(messages: list[Json]) -> int:
    """How many system messages the conversation starts with."""
    return next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))


def up_to_last_reply(messages: list[Json]) -> list[Json]:
    """Drop the tool results after the last reply, which a client may send back reworded."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "tool":
        end -= 1
    return messages[:end]


def prepend_history(chat: ParsedChat, history: list[Json]) -> None:
    """Put the history in front of a chat that holds only the newest messages."""
    head = count_system(chat.messages)
    system, newest = chat.messages[:head], chat.messages[head:]
    before = up_to_last_reply(history) if newest and newest[0]["role"] != "user" else history
    if head < chat.start and before and signature(newest[0]) == signature(before[-1]):
        before = before[:-1]  # the call, sent again with its result
    messages = (system + before[count_system(before) :] if system else before) + newest
    chat.start += len(messages) - len(chat.messages)
    chat.messages = messages


def message_meta(message: Json) -> Json:
    """A message's `meta`, created if need be, to be changed in place."""
    meta: Json = message.setdefault("meta", {})
    return meta


def spread_scores(chat: ParsedChat) -> None:
    """Move the chat's scores to each of its replies. A reply's own scores win."""
    if chat.scores and (replies := chat.replies):
        for reply in replies:
            message_meta(reply)["scores"] = chat.scores | message_meta(reply).get("scores", {})
        chat.scores = {}


def _move_meta_to_replies(chat: ParsedChat) -> None:
    """Before a merge, tie this chat's scores and labels to its own replies."""
    if not (replies := chat.replies):
        return
    if chat.passed is not None:
        chat.scores["passed"] = float(chat.passed)
    spread_scores(chat)
    labels = {key: value for key, value in chat.fields.items() if key not in DATASET_FIELDS}
    if isinstance(chat.meta.get("info"), dict):
        labels |= chat.meta.pop("info")
    held = {name for reply in replies for name in reply.get("meta", {}).get("info", ())}
    if new := {key: value for key, value in labels.items() if key not in held}:
        message_meta(replies[-1]).setdefault("info", {}).update(new)
    if chat.status == "truncated" and not any("status" in r.get("meta", ()) for r in replies):
        message_meta(replies[-1])["status"] = "truncated"


def extend_chat(first: ParsedChat, later: ParsedChat) -> None:
    """Extend `first` in place with `later`, a request that contains all of its history."""
    _move_meta_to_replies(first)
    _move_meta_to_replies(later)
    shift = count_system(later.messages) - count_system(first.messages)
    for index, old in enumerate(first.messages[first.start :], first.start + shift):
        # A reply that is sent back as history has lost its reasoning and its meta.
        kept = {key: old[key] for key in ("reasoning_content", "weight", "meta") if key in old}
        if kept and index < later.start:
            later.messages[index] = later.messages[index] | kept
    replied = first.start < len(first.messages)
    # A truncated reply stays in the conversation. A failed call that was retried does not.
    if later.status != "ok" or first.status != "truncated":
        first.status = later.status
        first.meta.pop("error", None)
    first.start = first.start + shift if replied else later.start
    first.messages = later.messages
    if first.tools != later.tools:
        by_name = {tool["function"]["name"]: tool for tool in first.tools + later.tools}
        first.tools = list(by_name.values())
    first.responses += later.responses
    first.fields |= {key: value for key, value in later.fields.items() if value is not None}
    first.passed = None
    _merge_meta(first.meta, later.meta)


def _merge_meta(merged: Json, meta: Json) -> None:
    for key, value in meta.items():
        old = merged.get(key)
        if key == "usage" and isinstance(old, dict) and isinstance(value, dict):
            counts = {k: n for k, n in value.items() if isinstance(n, int)}
            sums = {k: n + old[k] for k, n in counts.items() if type(old.get(k)) is int}
            merged[key] = old | counts | sums
        elif key == "comments" and isinstance(old, list) and isinstance(value, list):
            merged[key] = old + [comment for comment in value if comment not in old]
        elif old is None or (key == "model" and value):
            merged[key] = value
