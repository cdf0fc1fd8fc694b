"""Which replies of a conversation may be learned, and the conversations that corrections make."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from stemloop.chat.messages import strip_metadata
from stemloop.formats.feedback import Feedback, feedback_from_fields
from stemloop.formats.parsed_chat import DATASET_FIELDS, ParsedChat
from stemloop.formats.scores import (
    CORRECTNESS_SCORES,
    as_feedback,
    compact_name,
    is_off_scale,
    is_thumb,
    is_user_rating,
)
from stemloop.records import Json

Scores = Mapping[str, float | None]
MinScores = Mapping[str, float]  # the lowest good value of a score, where the user gave one

DEFAULT_MIN_SCORE = 0.5  # the floor of feedback and of verdicts on a scale of 0 to 1


@dataclass(frozen=True, slots=True)
class Verdict:
    """A masked reply is not to be learned, though nothing says that it is wrong.

    `reason` is one of error, truncated, corrected, feedback, score and grader for a bad reply,
    and weight or unread_rating for a masked one. `detail` is for people.
    """

    kind: Literal["approved", "unrated", "bad", "masked"]
    reason: str = ""
    detail: str = ""

    @property
    def learnable(self) -> bool:
        return self.kind in ("approved", "unrated")


APPROVED, UNRATED = Verdict("approved"), Verdict("unrated")


def reply_verdicts(
    messages: Sequence[Json],
    start: int,
    scores: Scores,
    floors: MinScores,
    passed: bool | None = None,
    status: str = "ok",
) -> dict[int, Verdict]:
    """For each assistant message from `start` on, by its index.

    `scores`, `passed` and `status` are the whole conversation's, as a `Part` has them. A user rates
    the answer that they see, so the steps that led to it share its scores unless they have their
    own. A grader's `passed` takes the place of scores such as `reward`, but not of feedback.
    """
    if status == "truncated" and any("status" in m.get("meta", ()) for m in messages[start:]):
        status = "ok"  # it is known which reply was cut off
    found: dict[int, Verdict] = {}
    answer: Json | None = None
    for index in range(len(messages) - 1, start - 1, -1):
        message = messages[index]
        if message["role"] == "user":
            answer = None
        elif message["role"] == "assistant":
            own = message.get("meta", {})
            answer = own if answer is None else answer
            known = {**scores, **answer.get("scores", {}), **own.get("scores", {})}
            verdict = _failure_verdict(own, status) or _score_verdict(known, floors, passed)
            unread = own.get("unread") or answer.get("unread")
            is_settled = known.get("feedback") is not None or "rejected" in own
            if unread and verdict.learnable and not is_settled:
                detail = f"can't read the rating {unread[0]!r:.80}"
                verdict = Verdict("masked", "unread_rating", detail)
            elif verdict.learnable and message.get("weight") == 0:
                verdict = Verdict("masked", "weight", "it is marked as not to be learned")
            found[index] = verdict
    return dict(reversed(found.items()))


def _failure_verdict(own: Json, status: str) -> Verdict | None:
    if status in ("failed", "error"):
        return Verdict("bad", "error", "the episode failed")
    if "truncated" in (status, own.get("status")):
        return Verdict("bad", "truncated", "the reply was cut off")
    return Verdict("bad", "corrected", "a person corrected it") if "correction" in own else None


def _score_verdict(scores: Scores, floors: MinScores, passed: bool | None) -> Verdict:
    if passed is None and scores.get("passed") is not None:
        passed = bool(scores["passed"])
    approved = bool(passed)
    if floors.get("feedback", 0) > 1 and any(map(is_thumb, scores)):
        # The floor is for stars. `feedback`, the lowest of stars and thumbs, is on neither scale.
        scores = {name: value for name, value in scores.items() if name != "feedback"}
        for name in filter(is_user_rating, scores):
            scores[name] = as_feedback(name, scores[name] or 0)
        own = {
            n: DEFAULT_MIN_SCORE if is_thumb(n) else floors["feedback"]
            for n in filter(is_user_rating, scores)
        }
        floors = {**own, **floors}
    for name, value in scores.items():
        if value is None:
            continue
        if name in floors or name == "feedback":
            floor, reason = (
                floors.get(name, DEFAULT_MIN_SCORE),
                "feedback" if is_user_rating(name) else "score",
            )
        elif passed is None and compact_name(name) in CORRECTNESS_SCORES:
            floor, reason = DEFAULT_MIN_SCORE, "score"
        elif passed is None and name == "reward" and not 0 < value < 1:  # part marks say neither
            floor, reason = 1, "score"
        else:
            continue
        if value < floor:
            return Verdict("bad", reason, f"{name} is {value:g}, below {floor:g}")
        approved = True
    if passed is False:
        return Verdict("bad", "grader", "it did not pass")
    return APPROVED if approved else UNRATED


def replies_without_own_rating(messages: Sequence[Json], start: int) -> set[int]:
    """The replies to earlier requests that have no rating but that of the whole conversation."""
    found: set[int] = set()
    answer: Json | None = None
    requests = 0  # that were answered, counting from the end
    for index in range(len(messages) - 1, start - 1, -1):
        if (message := messages[index])["role"] == "user":
            answer = None
        elif message["role"] == "assistant":
            own = message.get("meta", {})
            requests, answer = (requests + 1, own) if answer is None else (requests, answer)
            if requests > 1 and {"scores", "correction"}.isdisjoint(own | answer):
                found.add(index)
    return found


def is_approval(found: Feedback) -> bool:
    """Whether some feedback says nothing against its reply, whatever the scale of ratings."""
    against = found.correction or found.masked or found.unread
    return (
        not against
        and _score_verdict(found.scores, {}, None).learnable
        and ((found.scores.get("feedback") or 0) <= 1)
    )


def check_ratings(part: ParsedChat, floors: MinScores) -> None:
    """Raises ValueError for a rating whose meaning only the user can give."""
    turns = [reply["meta"] for reply in part.replies if "meta" in reply]
    for scores in (part.scores, *(turn.get("scores", {}) for turn in turns)):
        for name, value in scores.items():
            if name in floors or not is_off_scale(name, value):
                continue
            if is_user_rating(name) and "feedback" not in floors:
                raise ValueError(
                    f"a feedback of {value:g} is not on a scale of 0 to 1; give the lowest that is "
                    "good as min_feedback (--min-feedback 4, for five stars)"
                )
            if compact_name(name) in CORRECTNESS_SCORES and part.passed is None:
                raise ValueError(
                    f"a {name} of {value:g} is not on a scale of 0 to 1; give the lowest that is "
                    f"good: --set min_scores.{name}=N"
                )
    # In a log that ingest has read, such a reply is masked and counted, since nobody can edit it.
    if "source" in part.meta or not any("unread" in turn for turn in turns):
        return
    found = reply_verdicts(part.messages, part.start, part.scores, floors, part.passed)
    for verdict in found.values():
        if verdict.reason == "unread_rating":
            raise ValueError(
                f"{verdict.detail}; write a number, up or down, or 2/5. "
                "If that field is no rating, rename it"
            )


def corrected_chats(part: ParsedChat) -> Iterator[ParsedChat]:
    """For each corrected reply, its history and then the right reply, which alone is learned.

    That reply has `meta.origin` "correction", and the wrong one as its `meta.rejected`. The
    conversation has `passed`, its id is the response's with "/corrected", and its `meta.corrects`
    is the part's id.
    """
    for index in range(part.start, len(part.messages)):
        wrong = part.messages[index]
        if "correction" not in (known := wrong.get("meta", {})):
            continue
        own = {key: known[key] for key in ("response_format", "tool_choice") if key in known}
        if labels := _without_ratings(known.get("info", {})):
            own["info"] = labels
        own |= {"origin": "correction", "rejected": strip_metadata(wrong)}
        name = known.get("id") or (part.id and f"{part.id}:{index}")
        kept = {k: v for k, v in part.meta.items() if k not in ("usage", "comments", "highest")}
        is_last = wrong is part.replies[-1]  # the row's own labels are about its last request
        if not is_last:
            kept.pop("info", None)
        yield replace(
            part,
            messages=[
                *map(strip_metadata, part.messages[:index]),
                known["correction"] | {"meta": own},
            ],
            start=index,
            id=name and f"{name}/corrected",
            status="ok",
            scores={},
            passed=True,
            meta=kept | {"corrects": part.id},
            fields=_without_ratings(
                {k: v for k, v in part.fields.items() if is_last or k in DATASET_FIELDS}
            ),
        )


def _without_ratings(fields: Json) -> Json:
    """Without what was said of the wrong reply."""
    return {
        k: v for k, v in fields.items() if k != "turns" and not feedback_from_fields({k: v}).scores
    }
