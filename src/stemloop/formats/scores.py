"""Parsing ratings such as "4/5" or "thumbs up" into numbers, and classifying score names."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import Any

_GOOD = (
    "true t yes y pass passed up thumbsup thumbup upvote upvoted good great positive like liked "
    "helpful correct right accept accepted approve approved satisfied \N{THUMBS UP SIGN} :+1:"
)
_BAD = (
    "false f no n fail failed down thumbsdown thumbdown downvote downvoted bad poor negative "
    "dislike disliked unhelpful nothelpful incorrect wrong reject rejected unsatisfied "
    "dissatisfied \N{THUMBS DOWN SIGN} :1:"
)
WORDS = dict.fromkeys(_GOOD.split(), 1.0) | dict.fromkeys(_BAD.split(), 0.0)
NO_RATING = {"", "none", "null", "nan", "n/a", "na", "unrated", "notrated", "neutral", "skipped"}
# Names of scores that say whether a reply is right, from 0 to 1.
CORRECTNESS_SCORES = {"correct", "iscorrect", "correctness", "accuracy", "exactmatch"}
CORRECTNESS_SCORES |= {"resolved", "ktotag"}
_FEEDBACK = re.compile(
    r"(end)?(user|customer|human)?"
    r"(feedback|thumbs?(up|down|updown)?|rating|starrating|(dis)?liked?|vote|(up|down)voted?|csat|(was|is)?helpful)"
    r"(score|value|rating)?"
    r"|(end)?(user|customer)(satisfaction|satisfied|score)"
)
_OUT_OF = re.compile(r"(\d+(?:\.\d+)?)(?:(?:/|outof|of)(\d+))?(stars?|%)?")
_STARS = re.compile("[\N{BLACK STAR}\N{WHITE MEDIUM STAR}]{1,5}\N{WHITE STAR}{0,4}")
_DECORATION = re.compile(r"[\s_!\-\ufe0f\U0001f3fb-\U0001f3ff]")  # with an emoji's skin tone


@lru_cache(4096)
def compact_name(name: str) -> str:
    """A name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


@lru_cache(4096)
def is_user_rating(name: str) -> bool:
    """Whether a score of this name is a user's rating."""
    return bool(_FEEDBACK.fullmatch(compact_name(name)))


@lru_cache(4096)
def is_thumb(name: str) -> bool:
    """Whether a rating of this name is a yes or no, such as a thumb, and so has no scale."""
    return is_user_rating(name) and bool(re.search("thumb|like|vote|helpful", compact_name(name)))


def is_off_scale(name: str, value: float | None) -> bool:
    """Whether a score is not on a scale of 0 to 1. A star rating never is: one star is bad."""
    return value is not None and (value > 1 or compact_name(name) == "starrating")


def is_decisive(name: str) -> bool:
    """Whether a score of this name decides if a reply is good, even with no minimum given."""
    return is_user_rating(name) or compact_name(name) in {*CORRECTNESS_SCORES, "reward", "passed"}


def as_feedback(name: str, value: float) -> float | None:
    """Convert a rating to `feedback`. A true thumbs_down is 0, and a false one is no rating."""
    if re.search(r"(?<!up)down$|downvote|dislike", compact_name(name)):
        return 0.0 if value else None
    return max(value, 0.0)


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and _strip_decoration(value[:100]) in NO_RATING)


def parse_number(value: Any) -> float | None:
    """Parse a score. One that names its scale, such as "2/5" or "4 stars", becomes a fraction."""
    if value is None:
        return None
    if isinstance(value, str) and re.fullmatch(r"-?\d+,\d\d?", value):  # a decimal comma
        value = value.replace(",", ".")
    try:
        return found if math.isfinite(found := float(value)) else None
    except (ValueError, TypeError, OverflowError):
        return _parse_words(value) if isinstance(value, str) and len(value) < 40 else None


def _strip_decoration(text: str) -> str:
    return _DECORATION.sub("", unicodedata.normalize("NFKC", text).lower()).removesuffix(".")


def _parse_words(text: str) -> float | None:
    if _STARS.fullmatch(text := _strip_decoration(text)):
        return len(text.rstrip("\N{WHITE STAR}")) / 5
    if (found := _OUT_OF.fullmatch(text)) and (found[2] or found[3]):
        scale = int(found[2] or (100 if found[3] == "%" else 5))
        return float(found[1]) / scale if float(found[1]) <= scale > 0 else None
    return WORDS.get(text.replace("very", ""))
