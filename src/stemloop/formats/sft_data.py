"""Conversations to imitate. Each is a Task whose `info["trained"]` lists the messages to learn."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from stemloop.chat.messages import strip_metadata
from stemloop.errors import InputError
from stemloop.formats.feedback import attach_feedback, feedback_from_reply
from stemloop.formats.fields import OUTPUT_FIELDS, Fields
from stemloop.formats.parsed_chat import ParsedChat, message_signature
from stemloop.formats.readers import Row, read_rows
from stemloop.formats.rows import check_history, read_row
from stemloop.formats.verdicts import (
    MinScores,
    Verdict,
    check_ratings,
    corrected_chats,
    replies_without_own_rating,
    reply_verdicts,
)
from stemloop.records import Task

log = logging.getLogger("stemloop")

RATED_BAD = ("feedback", "score", "grader", "corrected")
LEFT_OUT = {
    "error": "were cut off or failed",
    "truncated": "were cut off or failed",
    "grader": "did not pass",
    "feedback": "were rated bad",
    "score": "were scored as wrong",
    "corrected": "were corrected (each correction is learned)",
    "unread_rating": "have a rating that can't be read",
    "weight": "are marked as not to be learned",
}


def read_sft_data(
    source: str, last_only: bool, floors: MinScores | None = None, by_ratings: bool = True
) -> tuple[list[Task], dict[str, str]]:
    """The conversations, and the file and line of each by id.

    Without `by_ratings`, as for curated data, only weights and statuses keep a reply out.
    """
    read = []
    for row, part in _parts(source):
        with row.locate_errors():
            read.append((row, part, _verdicts(row, part, floors or {}, by_ratings)))
    _mark_copies(read)
    found: list[Task] = []
    lines: dict[str, str] = {}
    left_out: Counter[str] = Counter()
    for row, part, own in read:
        if last_only:
            own = {max(own): own[max(own)]}
        left_out.update(LEFT_OUT[v.reason] for v in own.values() if not v.learnable)
        taught = [(part, [i for i, verdict in own.items() if verdict.learnable])]
        if by_ratings and not part.meta.get("curated"):
            taught += [
                (fixed, [fixed.start]) for fixed in corrected_chats(part) if fixed.start in own
            ]
        cluster = Fields(part.fields).get("cluster")
        if cluster is None and len(taught) > 1:  # so that no holdout parts it from its corrections
            cluster = f"row {row.number}"
        for each, trained in taught:
            if trained:
                name = str(row.number)
                name = f"{name}.{len(found)}" if name in lines else name
                found.append(_task(name, each, trained, cluster))
                lines[name] = row.where
    total = sum(len(own) for _, _, own in read)
    if not found:
        causes = "; ".join(f"{count} {why}" for why, count in left_out.items())
        raise InputError(f"{source}: none of its replies can be imitated: {causes}")
    for why, count in left_out.items():
        log.warning("%s: left out %d of %d replies that %s", source, count, total, why)
    return _joined(found), lines


def _parts(source: str) -> list[tuple[Row, ParsedChat]]:
    """`serve` records a trace again with all its feedback. A log may add some with each copy."""
    found: dict[object, tuple[Row, ParsedChat]] = {}
    for row in read_rows(source):
        with row.locate_errors():
            for choice, part in enumerate(read_row(row.fields)):
                check_history(part)
                recorded = part.meta.keys() & {"route", "corrects"} and "source" not in part.meta
                if part.id and recorded:
                    found[part.id] = row, part
                elif part.responses and part.replies:
                    key = part.responses[-1], *_prefixes(part)
                    first = found.setdefault(key, (row, part))[1]
                    attach_feedback(
                        first, first.replies, feedback_from_reply(part.replies[-1]), replace=True
                    )
                else:
                    found[row.number, choice] = row, part
    return list(found.values())


def _verdicts(
    row: Row, part: ParsedChat, floors: MinScores, by_ratings: bool
) -> dict[int, Verdict]:
    """Of the replies that answer a user and say something."""
    messages = part.messages
    asked = next((i for i, m in enumerate(messages) if m["role"] == "user"), len(messages))
    start = max(asked, part.start)
    if by_ratings and not part.meta.get("curated"):
        check_ratings(part, floors)
        found = reply_verdicts(messages, start, part.scores, floors, part.passed, part.status)
    else:
        bare = [{"role": m["role"], "weight": m.get("weight")} for m in messages]
        found = reply_verdicts(bare, start, {}, {}, status=part.status)
    found = {i: verdict for i, verdict in found.items() if not verdict.learnable or _says(part, i)}
    if not found and part.status == "ok":
        raise ValueError(_why_nothing(row))
    # In a trace of ours, an empty message is what was logged, and no misspelt key.
    has_text = any(m["role"] == "user" and m["content"].strip() for m in messages)
    if found and not has_text and not row.has("trace_format"):
        raise ValueError("the user's message is empty; its text belongs in content")
    return found or {len(messages): Verdict("bad", "error")}


def _says(part: ParsedChat, index: int) -> bool:
    return bool(part.messages[index]["content"].strip() or part.messages[index].get("tool_calls"))


def _why_nothing(row: Row) -> str:
    if row.has("question") and row.get("choices", "options") is not None:
        return (
            "the model would not see these choices; first run: "
            "stemloop tasks --env mcq --data FILE --traces answers.jsonl"
        )
    if blank := [name for name in OUTPUT_FIELDS if row.has(name) and row.get(name) is None]:
        return f"nothing to learn: its {blank[0]} is empty"
    have = ", ".join(key for key, value in row.fields.items() if value not in (None, ""))
    return f"nothing to learn: no assistant's reply follows a user's message; it has {have[:200]}"


def _mark_copies(read: list[tuple[Row, ParsedChat, dict[int, Verdict]]]) -> None:
    """A bad reply takes its unrated copies with it, as in `curate`.

    If the rating is its own, so it does those that only share the approval of a longer row.
    """
    bad: dict[bytes, bool] = {}  # whether it was rated by itself
    for _, part, own in read:
        if places := [i for i, verdict in own.items() if verdict.reason in RATED_BAD]:
            keys, shared = (
                list(_prefixes(part)),
                replies_without_own_rating(part.messages, part.start),
            )
            for i in places:
                bad[keys[i]] = bad.get(keys[i]) or i not in shared
    for _, part, own in read if bad else ():
        shared = replies_without_own_rating(part.messages, part.start)
        for i, key in enumerate(_prefixes(part)):
            if key not in bad or i not in own or not own[i].learnable:
                continue
            if own[i].kind == "unrated" or (bad[key] and i in shared):
                own[i] = Verdict("bad", "feedback")


def _prefixes(part: ParsedChat) -> Iterator[bytes]:
    digest = hashlib.sha256(ascii(part.tools).encode())
    for message in part.messages:
        digest.update(message_signature(message))
        yield digest.digest()


def _task(name: str, part: ParsedChat, trained: list[int], cluster: object) -> Task:
    messages = [strip_metadata(message) for message in part.messages[: trained[-1] + 1]]
    named = None if cluster is None else str(cluster)
    return Task(name, messages, part.tools, {"trained": trained}, named)


def _joined(rows: Sequence[Task]) -> list[Task]:
    """Rows that each teach one turn of the same conversation become that conversation."""
    hosts: dict[bytes, list[Task]] = defaultdict(list)
    kept = []
    for row in sorted(rows, key=lambda row: -len(row.messages)):
        digest, prefixes = hashlib.sha256(ascii(row.tools).encode()), []
        for message in row.messages:
            digest.update(ascii(message).encode())
            prefixes.append(digest.digest())
        own, free = row.info["trained"], hosts[prefixes[-1]]
        host = next((h for h in reversed(free) if set(own).isdisjoint(h.info["trained"])), None)
        if host:
            host.info["trained"] = sorted(host.info["trained"] + own)
            free.remove(host)
            continue
        kept.append(row)
        for i, message in enumerate(row.messages):
            if message["role"] == "assistant" and i not in own:
                hosts[prefixes[i]].append(row)
    return sorted(kept, key=lambda row: [int(n) for n in row.id.split(".")])
