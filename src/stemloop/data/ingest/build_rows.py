"""Step 5: building each conversation's output row, with its feedback. This runs in the workers."""

from dataclasses import dataclass, field

from stemloop.chat.json_text import dumps, is_deeper, loads
from stemloop.data.ingest.database import FeedbackNote, SetAside, reply_ids
from stemloop.data.ingest.merge_turns import Step, merge_steps
from stemloop.data.ingest.summary import IngestSummary
from stemloop.errors import Unreadable
from stemloop.formats import rows, times
from stemloop.formats.feedback import Feedback, attach_feedback
from stemloop.formats.fields import Fields, normalize_name
from stemloop.formats.parsed_chat import PARSE_ERRORS, ParsedChat
from stemloop.formats.readers import MAX_DEPTH
from stemloop.formats.traces import chat_to_row


@dataclass
class BuiltRows:
    lines: list[tuple[str, bytes]] = field(default_factory=list)  # (id, JSON)
    aside: list[SetAside] = field(default_factory=list)
    summary: IngestSummary = field(default_factory=IngestSummary)


def build_rows(
    time_range: tuple[float, float] | None, feedback: str | None, conversations: list[list[Step]]
) -> BuiltRows:
    """`feedback` is the name of the score that holds users' ratings."""
    built = BuiltRows()
    for steps in conversations:
        chats = [_with_feedback(step, feedback) for step in steps]
        last_time = chats[-1].time
        chat = merge_steps(steps, chats)
        began = chat.time if chat.time and chat.time >= times.EARLIEST else None
        if time_range and began:
            since, until = time_range
            if not (since <= (last_time or began) and began < until):
                built.summary.counts["outside_range"] += 1
                continue
        row = None
        try:
            row = chat_to_row(chat)
            rows.check_learnable(chat)
            if time_range and not began:
                cause = "it has no time to compare with the range; write times as 2026-01-31T09:00Z"
                raise Unreadable("bad_time", cause)
            if is_deeper(row, MAX_DEPTH):
                raise Unreadable("unreadable", f"nested more than {MAX_DEPTH} levels deep")
            built.summary.count(chat, row, feedback)
        except PARSE_ERRORS as error:
            built.aside.append(SetAside.of(str(chat.meta["source"]), error, row or chat))
            continue
        built.lines.append((row["id"], dumps(row)))
    return built


def _with_feedback(step: Step, name: str | None) -> ParsedChat:
    """Attach feedback before merging, while the chat's id still identifies a single reply."""
    chat = ParsedChat(**loads(step.body))
    for note in map(FeedbackNote.load, step.notes):
        replies = chat.replies
        named = [reply for reply in replies if note.response in reply_ids(reply)]
        targets = named[-1:] or (replies if chat.whole else replies[-1:])
        attach_feedback(chat, targets, note.feedback, note.replaces)
    if name:
        _name_feedback(chat, name)
    return chat


def _name_feedback(chat: ParsedChat, name: str) -> None:
    """Treat the score or field of this name as the users' rating."""
    value = chat.scores.get(name, Fields(chat.fields).get(normalize_name(name)))
    feedback = _as_rating(name, value)
    chat.scores |= feedback.scores
    attach_feedback(chat, chat.replies, Feedback(unread=feedback.unread))
    for reply in chat.replies:
        value = reply.get("meta", {}).get("scores", {}).get(name, reply.get(name))
        attach_feedback(chat, [reply], _as_rating(name, value), replace=True)


def _as_rating(name: str, value: object) -> Feedback:
    (feedback := Feedback()).rate("feedback", value)
    if "feedback" in feedback.scores:
        feedback.scores[name] = feedback.scores["feedback"]
    return feedback
