"""Feedback and evaluations as numbers."""

import math
import re
from functools import lru_cache
from typing import Any

from stemloop.chat.dialects import as_text
from stemloop.formats.parts import Part, remark
from stemloop.records import Json

EVALUATION = "gen_ai.evaluation.result"
WORDS = dict.fromkeys(("true", "yes", "pass", "up", "thumbsup", "good", "positive", "like"), 1.0)
WORDS |= dict.fromkeys(("false", "no", "fail", "down", "thumbsdown", "bad", "negative"), 0.0)
WORDS |= {"dislike": 0.0, "\N{THUMBS UP SIGN}": 1.0, "\N{THUMBS DOWN SIGN}": 0.0}
_FEEDBACK = re.compile(
    r"(end)?(user|customer|human)?(feedback|thumbs?(up|down|updown)?|rating|liked?|vote|csat)"
    r"|(end)?(user|customer)(satisfaction|satisfied|score)"
)


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache(4096)
def is_feedback(name: str) -> bool:
    return bool(_FEEDBACK.fullmatch(_squeezed(name)))


def as_feedback(name: str, value: float) -> float:
    """A true thumbs_down is a bad mark."""
    against = re.search(r"(?<!up)down$", _squeezed(name))
    return float(not value) if against else max(value, 0.0)


def evaluation(name: Any, value: Any, comment: Any = None, **more: Any) -> list[Any]:
    """A score as an event of a span, in the words of OpenTelemetry."""
    named = {"name": name, "score.value": value, "explanation": comment}
    return [0, EVALUATION, {f"gen_ai.evaluation.{k}": v for k, v in named.items()} | more]


def assess(part: Part, attributes: Json) -> None:
    """Apply such an event."""
    name, value, label, comment = (
        attributes.get(f"gen_ai.evaluation.{key}")
        for key in ("name", "score.value", "score.label", "explanation")
    )
    value = attributes.get("gen_ai.evaluation.score", label) if value is None else value
    if attributes.get("expected"):
        remark(part, {}, {"info": {name: value}})
    else:
        score(part, str(name or "score"), value, comment)


def score(part: Part, name: str, value: Any, comment: Any = None) -> None:
    """A value that is no number becomes a comment."""
    from_user = is_feedback(name)
    if isinstance(value, dict):
        for key, item in value.items():
            if key in ("comment", "text", "reason"):
                comment = comment or item
            else:
                own = key in ("score", "value") or (from_user and _FEEDBACK.fullmatch(key))
                score(part, name if own else f"{name}.{key}", item)
        value = None
    scores, comments = {}, []
    if (found := number(value)) is not None:
        scores[name] = found
        if from_user:
            scores["feedback"] = as_feedback(name, found)
    elif value is not None:
        comments.append(f"{name}: {as_text(value)}")
    if comment:
        comments.append(as_text(comment) if from_user else f"{name}: {as_text(comment)}")
    remark(part, scores, {"comments": comments} if comments else {})


def number(value: Any) -> float | None:
    if isinstance(value, str) and re.fullmatch(r"-?\d+,\d\d?", value):  # a decimal comma
        value = value.replace(",", ".")
    try:
        return found if math.isfinite(found := float(value)) else None
    except (ValueError, TypeError):
        return WORDS.get(re.sub(r"[\s_-]", "", value.lower())) if isinstance(value, str) else None
