"""Ratings, labels, corrections and "do not learn" flags, wherever they were logged.

`Feedback` is read from a row, a message, a record of its own or a span's event. `attach` gives it
to replies, so every source has the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from stemloop.chat.message_formats import as_text, first_value, has_role_and_body, parse_if_json
from stemloop.chat.messages import clean_messages
from stemloop.errors import Unreadable
from stemloop.formats.parsed_chat import ParsedChat, message_meta, message_signature, spread_scores
from stemloop.formats.scores import (
    CORRECTNESS_SCORES,
    as_feedback,
    compact_name,
    is_blank,
    is_user_rating,
    parse_number,
)
from stemloop.records import Json

EVALUATION_EVENT = "gen_ai.evaluation.result"
# The names below are without case and punctuation.
CORRECTION_FIELDS = {"correction", "corrected", "usercorrection", "humancorrection"}
CORRECTION_FIELDS |= {
    f"{how}{what}"
    for how in ("corrected", "edited")
    for what in ("response", "reply", "output", "answer", "completion", "text")
}
# How databases and spreadsheets write an empty cell. "none" in lower case may be a class.
EMPTY_CELLS = {
    "",
    "-",
    "[]",
    "{}",
    "\\N",
    "N/A",
    "n/a",
    "#N/A",
    "None",
    "NULL",
    "null",
    "NaN",
    "nan",
}
COMMENT_FIELDS = {"comment", "feedbackcomment", "feedbacktext", "usercomment"}
# A flag that says "do not learn" when it is off, and one that says so when it is on.
LEARN_FLAGS = {"weight", "lossweight", "lossmask", "steplossmask", "lossscale"}
LEARN_SWITCHES = {"loss", "train", "training", "trainable", "learn"}
SKIP_FLAGS = {"masked", "donotlearn", "donottrain", "notrain", "excludefromtraining"}
# As a row's field these may hold the answer, such as an option's number. Only a boolean grades.
BOOLEAN_GRADES = {"label", "correct", "resolved"}
RESPONSE_ID_FIELDS: tuple[str, ...] = ("response_id", "completion_id", "message_id", "reply_id")
RESPONSE_ID_FIELDS += ("generation_id", "request_id", "call_id", "log_id", "id")
# Where a record is known to be feedback, these names are ratings too.
RECORD_RATINGS = {"stars": "star_rating", "verdict": "feedback"}


@dataclass(slots=True)
class Feedback:
    """`unread` holds ratings that are no number or known word. They never count as no rating."""

    scores: dict[str, float | None] = field(default_factory=dict)
    comments: list[str] = field(default_factory=list)
    info: Json = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    correction: Json | None = None
    masked: bool = False

    def __bool__(self) -> bool:
        said = self.scores or self.comments or self.info or self.unread
        return bool(said or self.correction or self.masked)

    def rate(self, name: str, value: Any, comment: Any = None) -> None:
        """Add a score. A value that is no number becomes a comment."""
        from_user = is_user_rating(name)
        if isinstance(value, list) and from_user:
            for item in value:
                self.rate(name, item)
        elif isinstance(value, dict):
            for key, item in value.items():
                if key in ("comment", "text", "reason"):
                    comment = comment or item
                elif from_user and compact_name(key) in CORRECTION_FIELDS:
                    self.correct(item)
                elif from_user and is_user_rating(key):
                    self.rate(key if compact_name(key).endswith("down") else name, item)
                elif from_user and key in ("type", "sentiment") and parse_number(item) is not None:
                    self.rate(name, item)
                else:
                    self.rate(name if key in ("score", "value") else f"{name}.{key}", item)
        elif (found := parse_number(value)) is not None:
            if name != "feedback":
                self._lower(name, found)
            if from_user and (mark := as_feedback(name, found)) is not None:
                self._lower("feedback", mark)
        elif not is_blank(value):
            self.comments.append(f"{name}: {as_text(value)}")
            if from_user or compact_name(name) in CORRECTNESS_SCORES:
                self.unread.append(f"{name}: {as_text(value)}")
        if comment:
            self.comments.append(as_text(comment) if from_user else f"{name}: {as_text(comment)}")

    def correct(self, given: Any) -> None:
        """`given` is the right reply: as text, as a message, or as the JSON that was asked for."""
        if given is None or isinstance(given, bool) or as_text(given).strip() in EMPTY_CELLS:
            return
        spelt = parse_if_json(given)
        spelt = spelt[0] if isinstance(spelt, list) and len(spelt) == 1 else spelt
        keys = spelt.keys() if isinstance(spelt, dict) else {""}
        is_reply = "tool_calls" in keys or has_role_and_body(spelt)
        is_reply |= isinstance(given, dict) and keys == {"content"}
        raw = spelt if is_reply else {"content": as_text(given)}
        (message,) = clean_messages([raw | {"role": "assistant"}])
        if not (message["content"].strip() or message.get("tool_calls")):
            raise Unreadable("bad_message", "a correction needs content or tool_calls")
        self.correction = message

    def _lower(self, name: str, value: float) -> None:
        old = self.scores.get(name)
        self.scores[name] = value if old is None else min(old, value)


def feedback_from_fields(fields: Json) -> Feedback:
    """From among the other fields of a row or a message."""
    found = Feedback()
    scores = parse_if_json(fields.get("scores"))
    if isinstance(scores, list):
        scores = {s["name"]: s.get("value") for s in scores if isinstance(s, dict) and "name" in s}
    for name, value in scores.items() if isinstance(scores, dict) else ():
        found.rate(name, parse_if_json(value))
    for key, value in fields.items():
        if is_feedback_field(key) and value is not None and value != "":
            _read_field(found, key, value)
    return found


def _read_field(found: Feedback, key: str, value: Any) -> None:
    name = compact_name(key)
    if is_user_rating(key):
        found.rate(key, parse_if_json(value))
    elif name in BOOLEAN_GRADES:
        if _is_boolean(value):
            found.rate("correct", value)
    elif name in CORRECTNESS_SCORES:
        found.rate(key, value)
    elif name in ("reward", "passed"):
        found.rate(name, value)
    elif name == "corrected" and _is_flag(value):
        if parse_number(value):
            found.rate("correct", 0)
    elif name in CORRECTION_FIELDS:
        found.correct(value)
    elif name in COMMENT_FIELDS:
        found.comments.append(as_text(value))
    elif name in LEARN_FLAGS or (name in LEARN_SWITCHES and _is_boolean(value)):
        found.masked |= parse_number(value) == 0
    elif name in SKIP_FLAGS:
        found.masked |= parse_number(value) == 1
    elif name == "info" and isinstance(info := parse_if_json(value), dict):
        found.info |= info


@lru_cache(4096)
def is_feedback_field(key: str) -> bool:
    """Whether a field of this name means something to us, in a record of feedback."""
    known = (
        CORRECTNESS_SCORES
        | CORRECTION_FIELDS
        | COMMENT_FIELDS
        | LEARN_FLAGS
        | LEARN_SWITCHES
        | SKIP_FLAGS
        | BOOLEAN_GRADES
    )
    known |= {
        *RECORD_RATINGS,
        "reward",
        "passed",
        "info",
        "score",
        "scores",
        "name",
        "key",
        "value",
    }
    return is_user_rating(key) or compact_name(key) in known


def _is_boolean(value: Any) -> bool:
    return isinstance(value, bool | str) and str(value).lower() in ("true", "false")


def _is_flag(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "false", "yes", "no", "y", "n", "0", "1")


def feedback_from_record(record: Json) -> Feedback:
    """From a record that holds nothing else, such as the body of `/v1/feedback`.

    Its `score` is a user's rating, unless `name` says otherwise.
    """
    found = feedback_from_fields(record)
    for name, ours in RECORD_RATINGS.items():
        value = record.get(name)  # "2 stars" names its scale, and a bare 2 does not
        found.rate(
            ours if str(value)[-1:].isdigit() and "/" not in str(value) else "feedback", value
        )
    if _is_flag(record.get("correct")):
        found.rate("correct", record["correct"])
    if (value := first_value(record, "score", "value")) is not None:
        if (
            compact_name(name := str(first_value(record, "name", "key") or "feedback"))
            in CORRECTION_FIELDS
        ):
            found.correct(value)
        else:
            found.rate(name, parse_if_json(value))
    return found


def evaluation_event(name: Any, value: Any, comment: Any = None, **more: Any) -> list[Any]:
    """A score as an event of a span, in the words of OpenTelemetry."""
    named = {"name": name, "score.value": value, "explanation": comment}
    return [0, EVALUATION_EVENT, {f"gen_ai.evaluation.{k}": v for k, v in named.items()} | more]


def feedback_from_event(attributes: Json) -> Feedback:
    """From such an event. With `expected`, its value is a label or a correction."""
    name, value, label, comment = (
        attributes.get(f"gen_ai.evaluation.{key}")
        for key in ("name", "score.value", "score.label", "explanation")
    )
    value = attributes.get("gen_ai.evaluation.score", label) if value is None else value
    found, name = Feedback(), str(name or "score")
    if compact_name(name) in (*CORRECTION_FIELDS, "expectedresponse"):
        found.correct(value)
    if attributes.get("expected"):
        found.info[name] = value
    elif not found.correction:
        found.rate(name, value, comment)
        found.masked = compact_name(name) in SKIP_FLAGS and parse_number(value) == 1
    return found


def feedback_from_reply(reply: Json) -> Feedback:
    """What `note` has written on a message, other than its labels."""
    own = reply.get("meta", {})
    said = {key: own[key] for key in ("scores", "comments", "unread", "correction") if key in own}
    return Feedback(**said, masked=reply.get("weight") == 0)


def attach_feedback(
    part: ParsedChat, replies: Sequence[Json], found: Feedback, replace: bool = False
) -> None:
    """Give feedback to some of a part's replies. Labels and a correction go to the last of them.

    Of two scores with one name the lower counts or, with `replace`, the newer.
    """
    if not replies or not found:
        return
    spread_scores(part)
    for reply in replies:
        write_feedback(reply, found, replace, last=reply is replies[-1])


def write_feedback(reply: Json, found: Feedback, replace: bool = False, last: bool = True) -> None:
    """Write feedback on one message."""
    own, scores = reply.get("meta", {}), dict(found.scores)
    if found.masked:
        reply["weight"] = 0
    if last and found.correction:
        if message_signature(found.correction) != message_signature(reply):
            own["correction"] = found.correction
            if replace or "feedback" not in own.get("scores", ()):
                scores.setdefault("feedback", 0.0)
        else:  # one that changes nothing says that the reply was right, on no scale
            scores["correct"] = 1.0
            if own.pop("correction", None):
                own.get("scores", {}).pop("feedback", None)
    if replace and found.unread and not scores and own.get("scores", {}).get("feedback"):
        del own["scores"]["feedback"]  # the rating was changed, and we can't tell to what
    if replace and "feedback" in found.scores and "scores" in own:
        own["scores"] = {k: v for k, v in own["scores"].items() if not is_user_rating(k)}
    for name, value in scores.items():
        old = own.setdefault("scores", {}).get(name)
        if old is None or (value is not None and (replace or value < old)):
            own["scores"][name] = value
        if not replace and old is not None and value is not None and old != value:
            highest = own.setdefault("highest", {})
            highest[name] = max(old, value, highest.get(name, value))
    said = {"unread": found.unread, "comments": found.comments if last else []}
    for key, texts in said.items():
        if new := [text for text in texts if text not in own.get(key, ())]:
            own[key] = own.get(key, []) + new
    if last and found.info:
        own["info"] = own.get("info", {}) | found.info
    if own:
        message_meta(reply).update(own)
