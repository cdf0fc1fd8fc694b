"""The one reader of a row: a conversation, a prompt and its reply, or a logged call."""

from typing import Any

from stemloop.chat.message_formats import first_value, parse_if_json, parse_messages
from stemloop.chat.messages import MODEL_FIELDS, decode_messages, with_system
from stemloop.chat.tool_schemas import parse_tools
from stemloop.errors import Unreadable
from stemloop.formats import public_datasets as datasets
from stemloop.formats import traces
from stemloop.formats.feedback import (
    CORRECTION_FIELDS,
    RESPONSE_ID_FIELDS,
    Feedback,
    attach_feedback,
    feedback_from_fields,
    feedback_from_record,
    write_feedback,
)
from stemloop.formats.fields import (
    AMBIGUOUS_FIELDS,
    CHAT_FIELDS,
    CHOSEN_FIELDS,
    INPUT_FIELDS,
    OUTPUT_FIELDS,
    QUESTION_FIELDS,
    REPLY_FIELDS,
    SYSTEM_FIELDS,
    TOOL_FIELDS,
    Fields,
    normalize_name,
)
from stemloop.formats.logged_calls import is_api_log, is_call, read_call, read_prompt, unwrap
from stemloop.formats.parsed_chat import (
    PARSE_ERRORS,
    ParsedChat,
    count_system_messages,
    message_meta,
)
from stemloop.formats.providers import parse_usage, status_from_finish
from stemloop.formats.row_feedback import keep_last_reply, rate_call, rate_conversation, rate_trace
from stemloop.formats.scores import compact_name, parse_number
from stemloop.formats.times import parse_time
from stemloop.records import Json

# Where a task has a plain prompt, these are further columns.
NOT_PROMPT_FIELDS = {*AMBIGUOUS_FIELDS, "system_instruction"}
STATUSES = ("ok", "truncated", "failed", "error")
TIME_FIELDS = ("timestamp", "time", "ts", "created", "created_at", "start_time", "starttime")
SESSION_FIELDS = ("session", "session_id", "conversation_id", "thread_id")
# The fields that a message's own form is made from.
MESSAGE_FIELDS = {
    *MODEL_FIELDS,
    "from",
    "value",
    "parts",
    "type",
    "data",
    "kwargs",
    "lc",
    "function_call",
}
MESSAGE_FIELDS |= {"additional_kwargs", "reasoning"}


class BrokenCall(Unreadable):
    """`before` is the conversation up to the call that can't be read, which is still a prompt."""

    before: ParsedChat | None = None


def read_row(raw: Any, keep_unknown: bool = False) -> list[ParsedChat]:
    """What a row holds: one conversation, or one for each choice of a logged call.

    A row with only a prompt gives a part with no replies. Raises ValueError, which is `Unreadable`
    if it has a `reason`. With `keep_unknown`, messages keep the fields that mean nothing to us.
    """
    if not isinstance(raw, dict | Fields):
        raise ValueError(f"a row must be an object, not {type(raw).__name__}")
    try:
        return _read(raw if isinstance(raw, Fields) else Fields(raw), keep_unknown)
    except ValueError:
        raise
    except PARSE_ERRORS as error:
        raise Unreadable("malformed", f"it is not as its format says ({error})") from error


def read_task_prompt(raw: Json) -> tuple[list[Json], list[Json]]:
    """A task's row as messages, with its reply if it is a whole conversation; and its tools.

    Only the prompt has to be readable: the other fields are labels, for rewards to read.
    """
    row = Fields(raw)
    if row.name("messages", *QUESTION_FIELDS) and not is_api_log(row):
        row.given = {k: v for k, v in row.given.items() if k not in NOT_PROMPT_FIELDS}
    try:
        unwrap(row)
        datasets.read_xlam(row)
        if row.name(*CHAT_FIELDS, *INPUT_FIELDS) is None:
            datasets.read_preference(row)
        tools = parse_tools(row.get(*TOOL_FIELDS))
        if row.name(*CHAT_FIELDS):
            messages = _convert_tool_markup(
                row, parse_messages(decode_messages(row.get(*CHAT_FIELDS)), None), tools
            )
            messages = with_system(messages, row.get(*SYSTEM_FIELDS))
        else:
            # Beside a label, `input` and `context` may be meant for the rewards alone.
            whole = (
                row.name(*REPLY_FIELDS) not in (None, "target")
                or row.name(*INPUT_FIELDS) == "instruction"
            )
            messages, tools = read_prompt(row, whole)
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"it is not as its format says ({error})") from error
    datasets.refuse_media(row, messages, answered=False)
    return messages, tools


def has_conversation(raw: Json) -> bool:
    return Fields(raw).holds_conversation


def read_feedback_record(row: Fields, rating: str | None = None) -> tuple[str, Feedback] | None:
    """For a row that only says something about a response: that response's id, and what it says.

    `rating` names a further field that holds a score.
    """
    if row.name(*CHAT_FIELDS, *CHOSEN_FIELDS) or (name := row.get(*RESPONSE_ID_FIELDS)) is None:
        return None
    if row.name(*INPUT_FIELDS) and row.name(*OUTPUT_FIELDS, "choices", "answers"):
        return None
    found = feedback_from_record(row.given)
    if rating and (value := row.get(normalize_name(rating))) is not None:
        found.rate(rating, value)
        if rating not in found.scores:
            found.rate("feedback", value)  # so that it counts as unread
    return (str(name).strip().removesuffix(".0"), found) if found else None  # as pandas writes it


def _read(row: Fields, keep_unknown: bool) -> list[ParsedChat]:
    if (version := row.take("trace_format")) is not None:
        traces.check_trace_version(version)
        return [_read_conversation(row, keep_unknown, ours=True)]
    unwrap(row)
    datasets.read_xlam(row)
    rejected = datasets.read_preference(row)
    if is_call(row):
        parts = read_call(row)
        for index, part in enumerate(parts):
            _read_metadata(part, row)
            if not index:  # the choice that the user saw
                rate_call(part, row, is_api_log(row) or bool(row.name(*RESPONSE_ID_FIELDS[:-1])))
    elif row.name(*CHAT_FIELDS):
        parts = [_read_conversation(row, keep_unknown, ours=False)]
    elif read_feedback_record(row):
        cause = "it is feedback on a response; join the two first: stemloop ingest LOG FEEDBACK"
        raise Unreadable("unpaired", cause)
    else:
        raise Unreadable(
            "unknown_format",
            "a row needs messages, conversations, prompt and completion, instruction and output, "
            f"or input and target; this one has {', '.join(row.given)[:200]}",
        )
    part = parts[0]
    datasets.refuse_media(row, part.messages, answered=bool(part.replies))
    if rejected and part.replies:
        if part.whole:
            keep_last_reply(part)
        attach_feedback(part, part.replies, Feedback({"correct": 1.0}))
        message_meta(part.replies[0])["rejected"] = rejected
    return parts


def _read_conversation(row: Fields, keep_unknown: bool, ours: bool) -> ParsedChat:
    """A trace of ours, a chat row, or ShareGPT."""
    raws = decode_messages(row.take(*CHAT_FIELDS))
    start = parse_number(row.take("start") or 0) if ours else 0
    if start is None or start not in range(len(raws) + 1):
        raise ValueError(f"start must be a position in messages, not {row.get('start')!r:.40}")
    tools = parse_tools(row.take(*TOOL_FIELDS))

    def build(raws: list[Json]) -> ParsedChat:
        prompt = _read_messages(raws[:cut], keep_unknown, ours) if cut else []
        own = _read_messages(raws[cut:], keep_unknown, ours)
        messages = prompt + own if ours else _convert_tool_markup(row, own, tools)
        whole = with_system(messages, row.take(*SYSTEM_FIELDS)) if messages else []
        replies = (i for i, message in enumerate(whole) if message["role"] == "assistant")
        begins = len(prompt) + len(whole) - len(messages) if cut else next(replies, len(whole))
        part = ParsedChat(whole, begins, tools, whole=not ours or row.get("task_id") is not None)
        _read_metadata(part, row)
        (rate_trace if ours else rate_conversation)(part, row)
        part.meta.setdefault("format", "stemloop" if ours else _format_name(raws))
        return part

    cut = int(start)
    try:
        return build(raws)
    except Unreadable as error:
        if error.reason != "bad_call":
            raise
        broken = BrokenCall(error.reason, str(error))
        broken.before = build(raws[: next(i for i, m in enumerate(raws) if _is_broken(m))])
        raise broken from error


def _format_name(raws: list[Json]) -> str:
    return "sharegpt" if raws and "from" in raws[0] else "chat"


def _is_broken(raw: Json) -> bool:
    try:
        return not _read_messages([raw], False, False)
    except Unreadable:
        return True


def _read_messages(raws: list[Json], keep_unknown: bool, ours: bool) -> list[Json]:
    def keep(raw: Json) -> Json:
        if raw.keys() <= MESSAGE_FIELDS:
            return {}
        return {"more": {k: v for k, v in raw.items() if k not in MESSAGE_FIELDS and v is not None}}

    messages = parse_messages(raws, None, keep)
    for message in messages:
        if not (more := message.pop("more", None)):
            continue
        if message["role"] == "assistant":
            given = more.pop("meta", None)
            if ours and given:
                message["meta"] = traces.parse_reply_meta(given)
            elif isinstance(given, dict):
                more = given | more
            if (name := first_value(more, *RESPONSE_ID_FIELDS)) is not None:
                message_meta(message).setdefault("id", str(name))
            write_feedback(message, feedback_from_fields(more))
        if keep_unknown:
            message |= {k: v for k, v in more.items() if k not in message and k != "meta"}
    return messages


def _convert_tool_markup(row: Fields, messages: list[Json], tools: list[Json]) -> list[Json]:
    return datasets.parse_hermes_tags(datasets.without_tool_listing(row, messages, tools), tools)


def _read_metadata(part: ParsedChat, row: Fields) -> None:
    """What a row says about its conversation, other than how good it is."""
    if part.id is None and (name := row.take("id")) is not None:
        part.id = str(name).strip() or None
    meta = parse_if_json(row.take("meta"))
    part.meta |= meta if isinstance(meta, dict) else {} if meta is None else {"meta": meta}
    if not all(isinstance(part.meta.get(key, []), list) for key in ("joined", "comments")):
        raise ValueError("meta.joined and meta.comments must be lists")
    if not all(isinstance(value, int | float) for value in part.meta.get("highest", {}).values()):
        raise ValueError("meta.highest must hold numbers")
    if (status := row.take("status")) not in STATUSES and status is not None:
        part.meta["status"] = status
    if part.status == "ok":
        # A trace's own status already says whether one of its turns was cut off.
        turns = row.get("turns") if status is None and type(row.get("turns")) is list else ()
        ends = [row.get("finish_reason"), part.meta.get("finish_reason")]
        ends += [turn.get("finish") for turn in turns if isinstance(turn, dict)]
        found = [
            status if status in STATUSES else "ok",
            *map(status_from_finish, filter(None, ends)),
        ]
        part.status = next((one for one in found if one != "ok"), "ok")
    part.time = part.time or parse_time(part.meta.get("time") or row.get(*TIME_FIELDS))
    row.used |= {"id", "scores", "start", "status", "meta", *CHAT_FIELDS, *TOOL_FIELDS}
    part.fields = {k: v for k, v in row.rest().items() if compact_name(k) not in CORRECTION_FIELDS}
    if "trace_format" in row.used:
        return
    extra = row.get("metadata")
    found_meta = {
        "session": (isinstance(extra, dict) and first_value(extra, *SESSION_FIELDS))
        or row.get(*SESSION_FIELDS),
        "model": row.get("model"),
        "usage": parse_usage(row.get("usage")),
    }
    part.meta = {key: value for key, value in found_meta.items() if value} | part.meta


def check_learnable(part: ParsedChat) -> None:
    """Refuse what no command could learn from, so that one row can't spoil a file of traces."""
    check_history(part)
    if part.status == "error":
        return
    messages = part.messages
    asked = next((i for i, message in enumerate(messages) if message["role"] == "user"), None)
    if asked is None:
        raise Unreadable("no_prompt", "it has no message from a user")
    replies = (m for m in messages[max(asked, part.start) :] if m["role"] == "assistant")
    if part.status == "ok" and not any(map(_has_content, replies)):
        raise Unreadable("no_reply", "it has no reply from the model, or only an empty one")


def check_history(part: ParsedChat) -> None:
    """For a part that nothing more will be joined to."""
    messages, head = part.messages, count_system_messages(part.messages)
    if part.previous or (head < len(messages) and messages[head]["role"] == "tool"):
        raise Unreadable("no_history", "it carries on a conversation whose start was not logged")


def _has_content(reply: Json) -> bool:
    return bool(
        reply["content"].strip() or "tool_calls" in reply or "correction" in reply.get("meta", ())
    )
