"""From the parts of each conversation and their feedback to its row. Workers run this."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stemloop.chat.json_text import dumps, is_deeper, loads
from stemloop.data.ingest.merge_turns import Step, merge_steps
from stemloop.data.ingest.parsed_batch import FeedbackNote, SetAside, reply_ids
from stemloop.data.ingest.summary import IngestSummary
from stemloop.errors import Unreadable
from stemloop.formats import rows, times
from stemloop.formats.feedback import Feedback, attach_feedback
from stemloop.formats.fields import Fields, normalize_name
from stemloop.formats.parsed_chat import PARSE_ERRORS, ParsedChat
from stemloop.formats.readers import MAX_DEPTH
from stemloop.formats.traces import chat_to_row


class RowOptions(NamedTuple):
    """The range of time, if one was given, and the score that is users' feedback."""

    span: tuple[float, float] | None
    feedback: str | None


@dataclass
class BuiltRows:
    lines: list[tuple[str, bytes]] = field(default_factory=list)  # each with its id
    aside: list[SetAside] = field(default_factory=list)
    overview: IngestSummary = field(default_factory=IngestSummary)


def build_rows(wanted: RowOptions, conversations: list[list[Step]]) -> BuiltRows:
    done = BuiltRows()
    for steps in conversations:
        chats = [_with_feedback(step, wanted.feedback) for step in steps]
        last_time = chats[-1].time
        chat = merge_steps(steps, chats)
        began = chat.time if chat.time and chat.time >= times.EARLIEST else None
        if wanted.span and began:
            since, until = wanted.span
            if not (since <= (last_time or began) and began < until):
                done.overview.counts["outside_range"] += 1
                continue
        row = None
        try:
            row = chat_to_row(chat)
            rows.check_learnable(chat)
            if wanted.span and not began:
                cause = "a range needs its time; write times as 2026-01-31T09:00Z"
                raise Unreadable("bad_time", cause)
            if is_deeper(row, MAX_DEPTH):
                raise Unreadable("unreadable", f"nested more than {MAX_DEPTH} levels deep")
            done.overview.see(chat, row, wanted.feedback)
        except PARSE_ERRORS as error:
            done.aside.append(SetAside.of(str(chat.meta["source"]), error, row or chat))
            continue
        done.lines.append((row["id"], dumps(row)))
    return done


def _with_feedback(step: Step, name: str | None) -> ParsedChat:
    """Before the join, while the part's own id still tells which reply is meant."""
    chat = ParsedChat(**loads(step.body))
    for note in map(FeedbackNote.load, step.notes):
        replies = chat.replies
        named = [reply for reply in replies if note.response in reply_ids(reply)]
        meant = named[-1:] or (replies if chat.whole else replies[-1:])
        attach_feedback(chat, meant, note.feedback, note.replaces)
    if name:
        _name_feedback(chat, name)
    return chat


def _name_feedback(chat: ParsedChat, name: str) -> None:
    """Make the score or field of that name the users' feedback."""
    found = _as_rating(name, chat.scores.get(name, Fields(chat.fields).get(normalize_name(name))))
    chat.scores |= found.scores
    attach_feedback(chat, chat.replies, Feedback(unread=found.unread))
    for reply in chat.replies:
        given = reply.get("meta", {}).get("scores", {}).get(name, reply.get(name))
        attach_feedback(chat, [reply], _as_rating(name, given), replace=True)


def _as_rating(name: str, value: object) -> Feedback:
    (found := Feedback()).rate("feedback", value)
    if "feedback" in found.scores:
        found.scores[name] = found.scores["feedback"]
    return found
