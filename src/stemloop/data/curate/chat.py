"""The record that curation works on, from a row and back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stemloop.errors import InputError
from stemloop.formats import traces
from stemloop.formats import verdicts as turns
from stemloop.formats.feedback import feedback_from_fields
from stemloop.formats.fields import CHAT_FIELDS, SYSTEM_FIELDS, TOOL_FIELDS, Fields
from stemloop.formats.json_stream import Record
from stemloop.formats.originals import Swap
from stemloop.formats.parsed_chat import DATASET_FIELDS, ParsedChat, message_meta
from stemloop.formats.rows import BrokenCall, check_history, read_feedback_record, read_row
from stemloop.formats.scores import parse_number
from stemloop.formats.traces import trace_to_row
from stemloop.records import Json

Fault = tuple[str, str]  # a reason and its detail

BAD_REASONS = ("feedback", "score", "corrected", "grader")  # the reasons that say a reply is wrong
# Any other field is the row's own, and goes to its task.
NOT_LABELS = {"id", "cluster", *CHAT_FIELDS, *TOOL_FIELDS}
STANDARD_FIELDS = {
    *NOT_LABELS,
    *DATASET_FIELDS,
    *SYSTEM_FIELDS,
    "trace_format",
    "feedback",
    "finish_reason",
}
TASK_FIELDS = ("follow_up", "label_origin", "unlabelled")
SPAN_FIELDS = {
    "resourceSpans",
    "resource_spans",
    "resourceLogs",
    "batches",
    "spans",
    "observations",
}
SPAN_FIELDS |= {"spanId", "span_id", "SpanId", "customDimensions", "request", "choices", "tables"}


@dataclass
class Chat:
    """A row under curation. `reason` is set once it has nothing left to learn."""

    where: str
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    id: str | None = None
    task_id: str | None = None
    cluster: str | None = None
    start: int | None = None  # as the row gave it
    scores: dict[str, float | None] = field(default_factory=dict)  # of the whole conversation
    reward: float | None = None
    passed: bool | None = None  # None until graded
    status: str = "ok"
    meta: Json = field(default_factory=dict)
    extra: Json = field(default_factory=dict)
    raw: Any = None  # what stood in the file, if no messages could be read from it
    broken: bool = False  # whether it went on with a call that can't be read
    reason: str = ""
    detail: str = ""
    originals: list[Swap] = field(default_factory=list)  # what redaction replaced
    name: str = ""  # its id or, if it has none, what stands for one
    host: int = 0  # for a correction that curate made, how many rows back its conversation is

    # Places among the messages, which `check_structure` finds.
    stem: int = 0  # many conversations share the messages before it
    fork: int = 0  # some other conversation does
    own: int = 0  # the first reply that is no few-shot example
    cut: int = 0  # the main task's prompt is messages[:cut]
    intact: int = 0  # before it, calls and results pair up
    replies: list[int] = field(default_factory=list)  # those that might be learned
    masks: list[str] = field(default_factory=list)  # for each message, why it is not learned
    approved: list[int] = field(default_factory=list)
    graded_whole: bool = False  # as one episode, by --env

    @property
    def info(self) -> Json:
        """The labels and fields of the whole conversation."""
        return self.extra | _labels(self.meta)

    def notes(self, at: int) -> Json:
        """What is known of one reply."""
        found: Json = self.messages[at].get("meta", {}) if at < len(self.messages) else {}
        return found

    @property
    def turn_notes(self) -> list[Json]:
        return [message["meta"] for message in self.messages if "meta" in message]

    def labels(self, at: int) -> Json:
        """The labels and fields of one reply."""
        return _labels(self.notes(at))

    @property
    def first_reply(self) -> int:
        if self.start:
            return self.start
        replies = (i for i, message in enumerate(self.messages) if message["role"] == "assistant")
        return next(replies, len(self.messages))

    @property
    def may_use_tools(self) -> bool:
        """False only if it was answered with no tool on offer."""
        if self.tools:
            return True
        replies = [message for message in self.messages if message["role"] == "assistant"]
        return not replies or any(m.get("tool_calls") for m in replies)

    @property
    def is_correction(self) -> bool:
        """Whether its one reply is what a person said that another should have been."""
        if self.start != (last := len(self.messages) - 1):
            return False
        return "corrects" in self.meta or self.notes(last).get("origin") == "correction"

    @property
    def is_rated(self) -> bool:
        rated = any("scores" in own for own in self.turn_notes)
        return rated or bool(self.scores) or self.passed is not None

    def is_stock(self, at: int) -> bool:
        """A few-shot example or a stock opening, which is learned only beside a real reply."""
        return at < self.own and not self.notes(at)

    @property
    def learnable(self) -> list[int]:
        return [at for at in self.replies if not (self.masks[at] or self.is_stock(at))]

    def mask(self, faults: Mapping[int, Fault]) -> None:
        """A reply keeps its first fault. If none is left to learn, the last is the row's."""
        if not faults:
            return
        new = {at: fault for at, fault in faults.items() if not self.masks[at]}
        for at, (reason, _) in new.items():
            self.masks[at] = reason
        if new and not self.learnable:
            self.fail(*new[max(new, key=lambda at: (new[at][0] != "weight", at))])

    def fail(self, reason: str, detail: str) -> None:
        """The first fault is the one reported."""
        if not self.reason:
            self.reason, self.detail = reason, detail


def _labels(meta: Json) -> Json:
    if not isinstance(given := meta.get("info"), dict):
        return {}
    return {key: value for key, value in given.items() if key not in NOT_LABELS}


def read_chats(record: Record, floors: turns.MinScores | None = None) -> list[Chat]:
    """One, unless a logged call has several choices. With `floors`, its ratings must be clear."""
    where, row = record.where, record.value
    if record.error:
        return [Chat(where, raw=record.text, reason="unreadable", detail=record.error)]
    try:
        parts, broken = _parse_row(row)
    except ValueError as error:
        if floors is not None and _is_feedback(row):
            raise InputError(
                f"{where} is feedback on another row; first join them with stemloop ingest"
            ) from None
        return [Chat(where, raw=row, reason="unreadable", detail=str(error))]
    chats = []
    for part in parts:
        try:
            if floors is not None:
                turns.check_ratings(part, floors)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        _mark_truncated_reply(part, bool(broken))
        chats.append(chat := _from_parsed(where, part))
        chat.broken, chat.detail = bool(broken), broken
        # Unless the row says where the prompt ends, its main task is its last request.
        if not ("trace_format" in row and parse_number(row.get("start"))):
            given = any(m["role"] == "assistant" for m in part.messages[: part.start])
            chat.start = part.start if given else None
        if not row.keys().isdisjoint(TASK_FIELDS) and part.messages[-1]["role"] != "assistant":
            chat.start = len(part.messages)  # one of our tasks, whose history may hold bad replies
    return chats


def _parse_row(row: Any) -> tuple[list[ParsedChat], str]:
    """With what is wrong, if they stop before a call that can't be read."""
    try:
        parts = read_row(row)
    except BrokenCall as error:
        if not (part := error.before) or not part.messages:
            raise
        if part.replies and feedback_from_fields(row).correction:  # it is that of the broken reply
            message_meta(part.replies[-1]).pop("correction", None)
        return [part], str(error)
    for part in parts:
        check_history(part)
    return parts, ""


def _is_feedback(row: Any) -> bool:
    try:
        return (
            isinstance(row, dict)
            and SPAN_FIELDS.isdisjoint(row)
            and bool(read_feedback_record(Fields(row)))
        )
    except ValueError:
        return False


def _mark_truncated_reply(part: ParsedChat, broken: bool) -> None:
    """It is the last reply that was cut off, unless ingest joined calls without saying which."""
    if part.status != "truncated" or broken or len(replies := part.replies) < 2:
        return
    joined = "source" in part.meta and part.meta.get("format") not in ("chat", "sharegpt")
    if not joined and not any("status" in reply.get("meta", ()) for reply in replies):
        message_meta(replies[-1])["status"] = "truncated"


def _from_parsed(where: str, part: ParsedChat) -> Chat:
    fields = part.fields
    chat = Chat(where, part.messages, part.tools, part.id, _clean_id(fields.get("task_id")))
    chat.start, chat.status, chat.meta = part.start, part.status, part.meta
    chat.scores, chat.reward, chat.passed = (
        part.scores,
        parse_number(fields.get("reward")),
        part.passed,
    )
    chat.extra = {key: value for key, value in fields.items() if key not in STANDARD_FIELDS}
    chat.cluster = _clean_id(fields.get("cluster")) or _scenario(chat)
    return chat


def _to_parsed(chat: Chat) -> ParsedChat:
    place = {"task_id": chat.task_id, "cluster": chat.cluster, "reward": chat.reward}
    part = ParsedChat(chat.messages, chat.first_reply, chat.tools, chat.id, chat.status)
    part.scores, part.passed = chat.scores, chat.passed
    part.meta, part.fields = chat.meta, chat.extra | place
    return part


def correction_chats(chat: Chat) -> list[Chat]:
    """A row for each of its corrected replies, to stand right after it."""
    if not any("correction" in own for own in chat.turn_notes):
        return []
    found = [_from_parsed(chat.where, part) for part in turns.corrected_chats(_to_parsed(chat))]
    for back, correction in enumerate(found, 1):
        correction.host, correction.originals = back, chat.originals
    return found


def curated_row(chat: Chat) -> Json:
    """Without `turns`: token ids would spell out what was redacted."""
    return {"id": chat.id} | trace_to_row(traces.chat_to_trace(_to_parsed(chat))) | chat.extra


def looks_like_spans(chat: Chat) -> bool:
    """Whether an unreadable row looks like an export of telemetry, or a provider's log."""
    if not isinstance(chat.raw, dict):
        return False
    inner = chat.raw.get("data")
    return not SPAN_FIELDS.isdisjoint([*chat.raw, *(inner if isinstance(inner, dict) else ())])


def _clean_id(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


def _scenario(chat: Chat) -> str | None:
    """Retail's public rows name a scenario's paraphrases S, S_v1, S_v2 and so on."""
    info = chat.info | chat.labels(len(chat.messages) - 1)
    inner = info.get("metadata")
    scenario = (inner | info if isinstance(inner, dict) else info).get("scenario_id")
    return re.sub(r"_v\d+$", "", str(scenario)) if scenario else None
