"""Attaching the feedback in a row's fields to the replies that it is about."""

from dataclasses import replace

from stemloop.formats import traces
from stemloop.formats.feedback import (
    CORRECTION_FIELDS,
    Feedback,
    attach_feedback,
    feedback_from_fields,
    feedback_from_record,
)
from stemloop.formats.fields import Fields, normalize_name
from stemloop.formats.parsed_chat import ParsedChat, spread_scores
from stemloop.formats.scores import compact_name, is_user_rating, parse_number
from stemloop.records import Json, Trace

TRACE_FIELDS = {"trace_format", "id", "finish_reason", *vars(Trace([]))}


def _feedback_fields(chat: ParsedChat, row: Fields) -> Json:
    fields = {k: v for k, v in row.values.items() if k not in row.used or k == "scores"}
    label = fields.get("label")
    if label is not None and parse_number(chat.messages[-1]["content"]) == parse_number(label):
        del fields["label"]  # it is a classifier's answer, and not a grade
    listed = fields.get("scores", {})
    if not isinstance(listed, dict) and not feedback_from_fields({"scores": listed}):
        chat.meta["scores"] = listed  # they have no names
    return fields


def rate_call(chat: ParsedChat, row: Fields, logged: bool) -> None:
    """In an API log, `score` is a user's rating. In a data set it may be anything."""
    fields = _feedback_fields(chat, row)
    if logged:
        if isinstance(extra := fields.get("metadata"), dict):
            fields = {k: v for k, v in extra.items() if is_user_rating(k)} | fields
        chat.fields = {k: v for k, v in chat.fields.items() if normalize_name(k) != "score"}
        record = {k: v for k, v in fields.items() if k not in ("name", "key", "value")}
        feedback = feedback_from_record(record)
    else:
        feedback = feedback_from_fields(fields)
    attach_feedback(chat, chat.replies, feedback)
    if not chat.replies:
        _rate_chat(chat, feedback)


def rate_conversation(chat: ParsedChat, row: Fields) -> None:
    feedback = feedback_from_fields(_feedback_fields(chat, row))
    if ("correct" in feedback.scores and row.name("label")) or "kto_tag" in feedback.scores:
        keep_last_reply(chat)
    _rate_chat(chat, feedback)


def keep_last_reply(chat: ParsedChat) -> None:
    """Make earlier replies part of the prompt, as they are in KTO and preference data."""
    replies = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
    chat.start = replies[-1] if replies else chat.start


def _rate_chat(chat: ParsedChat, feedback: Feedback) -> None:
    chat.scores = feedback.scores | chat.scores
    if feedback.comments:
        old = chat.meta.get("comments", [])
        chat.meta["comments"] = old + [text for text in feedback.comments if text not in old]
    if feedback.info:
        chat.meta.setdefault("info", feedback.info)
    replies = chat.replies
    attach_feedback(chat, replies, replace(feedback, scores={}, comments=[], info={}))
    if chat.scores and any("scores" in reply.get("meta", ()) for reply in replies):
        spread_scores(chat)


def rate_trace(chat: ParsedChat, row: Fields) -> None:
    """Read the scores of a Stemloop trace, and any rating that a user has added as a field."""
    pending = traces.restore_chat(chat, row.get("scores"))
    if row.values.keys() <= TRACE_FIELDS and not pending:
        return
    scores, _ = traces.summarize_replies(chat)
    known = {"reward", "passed", "info", "comment", *map(normalize_name, scores)}
    added = {k: v for k, v in Fields(chat.fields).values.items() if k not in known}
    added |= {k: v for k, v in row.values.items() if compact_name(k) in CORRECTION_FIELDS}
    added |= {name: value for name, value in pending.items() if name not in added}
    if feedback := feedback_from_fields(added):
        # A grade above 1 that is not a user's rating stays an ordinary field.
        feedback.scores = {
            name: value
            for name, value in feedback.scores.items()
            if name not in known and (is_user_rating(name) or (value or 0) <= 1)
        }
        if "feedback" in known:
            feedback.unread = []
        _rate_chat(chat, feedback)
