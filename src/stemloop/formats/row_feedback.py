"""Which replies the feedback in a row's own fields is about."""

from stemloop.formats import traces
from stemloop.formats.feedback import (
    CORRECTION_FIELDS,
    Feedback,
    attach_feedback,
    feedback_from_fields,
    feedback_from_record,
)
from stemloop.formats.fields import (
    Fields,
    normalize_name,
)
from stemloop.formats.parsed_chat import ParsedChat, spread_scores
from stemloop.formats.scores import compact_name, is_user_rating, parse_number
from stemloop.records import Json, Trace

TRACE_FIELDS = {"trace_format", "id", "finish_reason", *vars(Trace([]))}


def _feedback_fields(part: ParsedChat, row: Fields) -> Json:
    given = {k: v for k, v in row.given.items() if k not in row.used or k == "scores"}
    if "label" in given and parse_number(part.messages[-1]["content"]) == parse_number(
        given["label"]
    ):
        del given["label"]  # a classifier's answer, and no verdict on the reply
    listed = given.get("scores", {})
    if not isinstance(listed, dict) and not feedback_from_fields({"scores": listed}):
        part.meta["scores"] = listed  # they have no names
    return given


def rate_call(part: ParsedChat, row: Fields, logged: bool) -> None:
    """In a log, `score` is a rating, as in a feedback file. In a data set it may be anything."""
    given = _feedback_fields(part, row)
    if logged:
        if isinstance(extra := given.get("metadata"), dict):
            given = {k: v for k, v in extra.items() if is_user_rating(k)} | given
        part.fields = {k: v for k, v in part.fields.items() if normalize_name(k) != "score"}
        found = feedback_from_record(
            {k: v for k, v in given.items() if k not in ("name", "key", "value")}
        )
    else:
        found = feedback_from_fields(given)
    attach_feedback(part, part.replies, found)
    if not part.replies:
        _rate_chat(part, found)


def rate_conversation(part: ParsedChat, row: Fields) -> None:
    found = feedback_from_fields(_feedback_fields(part, row))
    if ("correct" in found.scores and row.name("label")) or "kto_tag" in found.scores:
        keep_last_reply(part)
    _rate_chat(part, found)


def keep_last_reply(part: ParsedChat) -> None:
    """In KTO and preference data, earlier replies are part of the prompt."""
    replies = [i for i, message in enumerate(part.messages) if message["role"] == "assistant"]
    part.start = replies[-1] if replies else part.start


def _rate_chat(part: ParsedChat, found: Feedback) -> None:
    part.scores = found.scores | part.scores
    if found.comments:
        old = part.meta.get("comments", [])
        part.meta["comments"] = old + [text for text in found.comments if text not in old]
    if found.info:
        part.meta.setdefault("info", found.info)
    replies = part.replies
    own = Feedback(unread=found.unread, correction=found.correction, masked=found.masked)
    attach_feedback(part, replies, own)
    if part.scores and any("scores" in reply.get("meta", ()) for reply in replies):
        spread_scores(part)


def rate_trace(part: ParsedChat, row: Fields) -> None:
    """Its scores are numbers already. A user may have added a rating as a field."""
    traces.restore_chat(part, row.get("scores"))
    if row.given.keys() <= TRACE_FIELDS and "info" not in part.meta:
        return
    known = {
        "reward",
        "passed",
        "info",
        "comment",
        *map(normalize_name, traces.summarize_replies(part)[0]),
    }
    added = {k: v for k, v in Fields(part.fields).given.items() if k not in known}
    added |= {k: v for k, v in row.given.items() if compact_name(k) in CORRECTION_FIELDS}
    info = part.meta.get("info")
    one_request = not any(m["role"] == "user" for m in part.messages[part.start :])
    if one_request and isinstance(info, dict) and "correction" in info:  # Langfuse's, by 0.1.0
        added.setdefault("correction", info["correction"])
    if found := feedback_from_fields(added):
        # A grade on a scale of its own is only a field that the trace has kept.
        found.scores = {
            name: value
            for name, value in found.scores.items()
            if name not in known and (is_user_rating(name) or (value or 0) <= 1)
        }
        if "feedback" in known:
            found.unread = []
        _rate_chat(part, found)
