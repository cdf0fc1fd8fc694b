"""Parsing a row into a conversation. Every command reads rows through `read_row`."""

from typing import Any

from stemloop.chat.message_formats import first_value, parse_if_json, parse_messages
from stemloop.chat.messages import MODEL_FIELDS, decode_messages, with_system
from stemloop.chat.tool_schemas import parse_tools
from stemloop.errors import Unreadable
from stemloop.formats import row_formats, traces
from stemloop.formats.feedback import (
    CERTAIN_ID_FIELDS,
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
from stemloop.formats.logged_calls import is_api_log, is_call, read_call, read_prompt
from stemloop.formats.parsed_chat import (
    PARSE_ERRORS,
    ParsedChat,
    count_system,
    first_index,
    has_content,
    message_meta,
)
from stemloop.formats.providers import parse_usage, status_from_finish
from stemloop.formats.row_feedback import keep_last_reply, rate_call, rate_conversation, rate_trace
from stemloop.formats.scores import compact_name, parse_number
from stemloop.formats.times import parse_time
from stemloop.records import Json

# If a task has a plain prompt, these are ordinary columns.
NOT_PROMPT_FIELDS = {*AMBIGUOUS_FIELDS, "system_instruction"}
STATUSES = ("ok", "truncated", "failed", "error")
TIME_FIELDS = ("timestamp", "time", "ts", "created", "created_at", "start_time", "starttime")
SESSION_FIELDS = ("session", "session_id", "conversation_id", "thread_id")
# The fields that make up a message itself. Any others are metadata.
MESSAGE_FIELDS = {*MODEL_FIELDS, "from", "value", "parts", "type", "data", "kwargs", "lc"}
MESSAGE_FIELDS |= {"function_call", "additional_kwargs", "reasoning"}


class BrokenCall(Unreadable):
    """A tool call can't be parsed. `before` is the conversation up to it, still a valid prompt."""

    before: ParsedChat | None = None


def read_row(raw: Any, keep_unknown: bool = False) -> list[ParsedChat]:
    """Parse a row into one chat, or one for each choice of a logged call.

    A row with only a prompt gives a chat with no replies. With `keep_unknown`, messages keep their
    unrecognized fields. Raises ValueError, or its subclass `Unreadable`, which has a `reason`.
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
    """The messages and tools of a task's row. A whole conversation keeps its reply.

    Only the prompt has to be readable. The other fields are labels, for rewards to read.
    """
    row = Fields(raw)
    if row.name("messages", *QUESTION_FIELDS) and not is_api_log(row):
        row.values = {k: v for k, v in row.values.items() if k not in NOT_PROMPT_FIELDS}
    try:
        if row_format := row_formats.find_row_format(row):
            row_format.convert(row)
        if row.name(*CHAT_FIELDS, *INPUT_FIELDS) is None:
            row_formats.read_preference(row)
        tools = parse_tools(row.get(*TOOL_FIELDS))
        if row.name(*CHAT_FIELDS):
            messages = parse_messages(decode_messages(row.get(*CHAT_FIELDS)), None)
            messages = row_formats.convert_tool_markup(row, messages, tools)
            messages = with_system(messages, row.get(*SYSTEM_FIELDS))
        else:
            # If the row has a label, `input` and `context` may be meant only for the rewards.
            has_reply = row.name(*REPLY_FIELDS) not in (None, "target")
            with_context = has_reply or row.name(*INPUT_FIELDS) == "instruction"
            messages, tools = read_prompt(row, with_context)
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"it is not as its format says ({error})") from error
    row_formats.refuse_media(row, messages, answered=False)
    return messages, tools


def has_conversation(raw: Json) -> bool:
    return (row := Fields(raw)).holds_conversation or row_formats.find_row_format(row) is not None


def read_feedback_record(row: Fields, rating: str | None = None) -> tuple[str, Feedback] | None:
    """If the row is only feedback on a response, return that response's id and the feedback.

    `rating` names an extra field that holds a score.
    """
    if row.name(*CHAT_FIELDS, *CHOSEN_FIELDS) or (name := row.get(*RESPONSE_ID_FIELDS)) is None:
        return None
    if row.name(*INPUT_FIELDS) and row.name(*OUTPUT_FIELDS, "choices", "answers"):
        return None
    feedback = feedback_from_record(row.values)
    if rating and (value := row.get(normalize_name(rating))) is not None:
        feedback.rate(rating, value)
        if rating not in feedback.scores:
            feedback.rate("feedback", value)  # so that it counts as unread
    return (str(name).strip().removesuffix(".0"), feedback) if feedback else None  # pandas adds .0


def _read(row: Fields, keep_unknown: bool) -> list[ParsedChat]:
    if (version := row.take("trace_format")) is not None:
        traces.check_trace_version(version)
        return [_read_conversation(row, keep_unknown, is_trace=True)]
    if row_format := row_formats.find_row_format(row):
        row_format.convert(row)
    rejected = row_formats.read_preference(row)
    if is_call(row):
        chats = read_call(row)
        for index, chat in enumerate(chats):
            _read_metadata(chat, row)
            if not index:  # the choice that the user saw
                rate_call(chat, row, is_api_log(row) or bool(row.name(*CERTAIN_ID_FIELDS)))
    elif row.name(*CHAT_FIELDS):
        chats = [_read_conversation(row, keep_unknown, is_trace=False)]
    elif read_feedback_record(row):
        cause = "it is feedback on a response; join the two first: stemloop ingest LOG FEEDBACK"
        raise Unreadable("unpaired", cause)
    else:
        raise Unreadable(
            "unknown_format",
            "a row needs messages, conversations, prompt and completion, instruction and output, "
            f"or input and target; this one has {', '.join(row.values)[:200]}",
        )
    chat = chats[0]
    row_formats.refuse_media(row, chat.messages, answered=bool(chat.replies))
    if rejected and chat.replies:
        if chat.whole:
            keep_last_reply(chat)
        attach_feedback(chat, chat.replies, Feedback({"correct": 1.0}))
        message_meta(chat.replies[0])["rejected"] = rejected
    return chats


def _read_conversation(row: Fields, keep_unknown: bool, is_trace: bool) -> ParsedChat:
    """Read a row that has a list of messages: a Stemloop trace, a chat row or ShareGPT."""
    raws = decode_messages(row.take(*CHAT_FIELDS))
    start = parse_number(row.take("start") or 0) if is_trace else 0
    if start is None or start not in range(len(raws) + 1):
        raise ValueError(f"start must be a position in messages, not {row.get('start')!r:.40}")
    cut, tools = int(start), parse_tools(row.take(*TOOL_FIELDS))

    def build(raws: list[Json]) -> ParsedChat:
        prompt = _read_messages(raws[:cut], keep_unknown, is_trace) if cut else []
        rest = _read_messages(raws[cut:], keep_unknown, is_trace)
        messages = prompt + rest if is_trace else row_formats.convert_tool_markup(row, rest, tools)
        full = with_system(messages, row.take(*SYSTEM_FIELDS)) if messages else []
        begins = len(prompt) + len(full) - len(messages) if cut else first_index(full, "assistant")
        chat = ParsedChat(full, begins, tools, whole=not is_trace or row.get("task_id") is not None)
        _read_metadata(chat, row)
        (rate_trace if is_trace else rate_conversation)(chat, row)
        layout = "sharegpt" if raws and "from" in raws[0] else "chat"
        chat.meta.setdefault("format", "stemloop" if is_trace else layout)
        return chat

    try:
        return build(raws)
    except Unreadable as error:
        if error.reason != "bad_call":
            raise
        broken = BrokenCall(error.reason, str(error))
        broken.before = build(raws[: next(i for i, m in enumerate(raws) if _is_broken(m))])
        raise broken from error


def _is_broken(raw: Json) -> bool:
    try:
        return not _read_messages([raw], False, False)
    except Unreadable:
        return True


def _read_messages(raws: list[Json], keep_unknown: bool, is_trace: bool) -> list[Json]:
    def keep(raw: Json) -> Json:
        if raw.keys() <= MESSAGE_FIELDS:
            return {}
        return {"more": {k: v for k, v in raw.items() if k not in MESSAGE_FIELDS and v is not None}}

    messages = parse_messages(raws, None, keep)
    for message in messages:
        if not (more := message.pop("more", None)):
            continue
        if message["role"] == "assistant":
            meta = more.pop("meta", None)
            if is_trace and meta:
                message["meta"] = traces.parse_reply_meta(meta)
            elif isinstance(meta, dict):
                more = meta | more
            if (name := first_value(more, *RESPONSE_ID_FIELDS)) is not None:
                message_meta(message).setdefault("id", str(name))
            write_feedback(message, feedback_from_fields(more))
        if keep_unknown:
            message |= {k: v for k, v in more.items() if k not in message and k != "meta"}
    return messages


def _read_metadata(chat: ParsedChat, row: Fields) -> None:
    """Read the row's id, meta, status, time and other fields, but not its feedback."""
    if chat.id is None and (name := row.take("id")) is not None:
        chat.id = str(name).strip() or None
    meta = parse_if_json(row.take("meta"))
    chat.meta |= meta if isinstance(meta, dict) else {} if meta is None else {"meta": meta}
    if not all(isinstance(chat.meta.get(key, []), list) for key in ("joined", "comments")):
        raise ValueError("meta.joined and meta.comments must be lists")
    if not all(isinstance(value, int | float) for value in chat.meta.get("highest", {}).values()):
        raise ValueError("meta.highest must hold numbers")
    if (status := row.take("status")) not in STATUSES and status is not None:
        chat.meta["status"] = status
    if chat.status == "ok":
        # A trace's own status already says whether one of its turns was cut off.
        turns = row.get("turns") if status is None and type(row.get("turns")) is list else ()
        ends = [row.get("finish_reason"), chat.meta.get("finish_reason")]
        ends += [turn.get("finish") for turn in turns if isinstance(turn, dict)]
        statuses = [status if status in STATUSES else "ok"]
        statuses += map(status_from_finish, filter(None, ends))
        chat.status = next((one for one in statuses if one != "ok"), "ok")
    chat.time = chat.time or parse_time(chat.meta.get("time") or row.get(*TIME_FIELDS))
    row.used |= {"id", "scores", "start", "status", "meta", *CHAT_FIELDS, *TOOL_FIELDS}
    unused = row.unused()
    chat.fields = {k: v for k, v in unused.items() if compact_name(k) not in CORRECTION_FIELDS}
    if "trace_format" in row.used:
        return
    extra = row.get("metadata")
    session = isinstance(extra, dict) and first_value(extra, *SESSION_FIELDS)
    logged = {"session": session or row.get(*SESSION_FIELDS), "model": row.get("model")}
    logged["usage"] = parse_usage(row.get("usage"))
    chat.meta = {key: value for key, value in logged.items() if value} | chat.meta


def check_learnable(chat: ParsedChat) -> None:
    """Raise `Unreadable` if no command could learn from the chat."""
    check_history(chat)
    if chat.status == "error":
        return
    messages = chat.messages
    if (first_user := first_index(messages, "user")) == len(messages):
        raise Unreadable("no_prompt", "it has no message from a user")
    replies = (m for m in messages[max(first_user, chat.start) :] if m["role"] == "assistant")
    usable = (has_content(reply) or "correction" in reply.get("meta", ()) for reply in replies)
    if chat.status == "ok" and not any(usable):
        raise Unreadable("no_reply", "it has no reply from the model, or only an empty one")


def check_history(chat: ParsedChat) -> None:
    """Raise `Unreadable` if the start of the conversation is missing. Call it after merging."""
    messages, head = chat.messages, count_system(chat.messages)
    if chat.previous or (head < len(messages) and messages[head]["role"] == "tool"):
        raise Unreadable("no_history", "it continues a conversation whose start was not logged")
