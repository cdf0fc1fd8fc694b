"""Reading SFT data as Tasks, each with the indices of the replies to learn in `info["trained"]`."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from stemloop.chat.messages import strip_metadata
from stemloop.errors import InputError
from stemloop.formats.feedback import attach_feedback, feedback_from_reply
from stemloop.formats.fields import OUTPUT_FIELDS, Fields
from stemloop.formats.parsed_chat import ParsedChat, first_index, has_content, signature
from stemloop.formats.readers import Row, read_rows
from stemloop.formats.rows import check_history, read_row
from stemloop.formats.verdicts import (
    BAD_REASONS,
    MinScores,
    Verdict,
    check_ratings,
    corrected_chats,
    replies_without_own_rating,
    reply_verdicts,
)
from stemloop.records import Task

log = logging.getLogger("stemloop")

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
    source: str, last_only: bool, min_scores: MinScores | None = None, by_ratings: bool = True
) -> tuple[list[Task], dict[str, str]]:
    """Read the conversations to train on, and the file and line of each by id.

    Bad replies are left out, and corrections are added. With `by_ratings` off, and for curated
    rows, only a reply's `weight` and status can leave it out.
    """
    rated = []
    for row, chat in _read_chats(source):
        with row.locate_errors():
            rated.append((row, chat, _reply_verdicts(row, chat, min_scores or {}, by_ratings)))
    _mask_copies_of_bad(rated)
    tasks: list[Task] = []
    lines: dict[str, str] = {}
    left_out: Counter[str] = Counter()
    for row, chat, verdicts in rated:
        if last_only:
            verdicts = {max(verdicts): verdicts[max(verdicts)]}
        left_out.update(LEFT_OUT[v.reason] for v in verdicts.values() if not v.learnable)
        examples = [(chat, [i for i, verdict in verdicts.items() if verdict.learnable])]
        if by_ratings and not chat.meta.get("curated"):
            examples += [(c, [c.start]) for c in corrected_chats(chat) if c.start in verdicts]
        cluster = Fields(chat.fields).get("cluster")
        if cluster is None and len(examples) > 1:  # keeps it with its corrections in a holdout
            cluster = f"row {row.number}"
        for example, trained in examples:
            if trained:
                name = str(row.number)
                name = f"{name}.{len(tasks)}" if name in lines else name
                tasks.append(_to_task(name, example, trained, cluster))
                lines[name] = row.where
    total = sum(len(verdicts) for _, _, verdicts in rated)
    if not tasks:
        causes = "; ".join(f"{count} {why}" for why, count in left_out.items())
        raise InputError(f"{source}: none of its replies can be imitated: {causes}")
    for why, count in left_out.items():
        log.warning("%s: left out %d of %d replies that %s", source, count, total, why)
    return _merge_turns(tasks), lines


def _read_chats(source: str) -> list[tuple[Row, ParsedChat]]:
    """Read each conversation once. `serve` and other loggers repeat one when its feedback comes."""
    chats: dict[object, tuple[Row, ParsedChat]] = {}
    for row in read_rows(source):
        with row.locate_errors():
            for choice, chat in enumerate(read_row(row.fields)):
                check_history(chat)
                recorded = chat.meta.keys() & {"route", "corrects"} and "source" not in chat.meta
                if chat.id and recorded:
                    chats[chat.id] = row, chat
                elif chat.responses and chat.replies:
                    key = chat.responses[-1], *_prefix_hashes(chat)
                    first = chats.setdefault(key, (row, chat))[1]
                    feedback = feedback_from_reply(chat.replies[-1])
                    attach_feedback(first, first.replies, feedback, replace=True)
                else:
                    chats[row.number, choice] = row, chat
    return list(chats.values())


def _reply_verdicts(
    row: Row, chat: ParsedChat, min_scores: MinScores, by_ratings: bool
) -> dict[int, Verdict]:
    """The verdicts on the non-empty replies that follow a user's message, by index."""
    messages = chat.messages
    start, scores = max(first_index(messages, "user"), chat.start), chat.scores
    if by_ratings and not chat.meta.get("curated"):
        check_ratings(chat, min_scores)
        verdicts = reply_verdicts(messages, start, scores, min_scores, chat.passed, chat.status)
    else:
        bare = [{"role": m["role"], "weight": m.get("weight")} for m in messages]
        verdicts = reply_verdicts(bare, start, {}, {}, status=chat.status)
    verdicts = {i: v for i, v in verdicts.items() if not v.learnable or has_content(messages[i])}
    if not verdicts and chat.status == "ok":
        raise ValueError(_explain_no_reply(row))
    # In Stemloop's own traces an empty message is real, and not a misspelt key.
    has_text = any(m["role"] == "user" and m["content"].strip() for m in messages)
    if verdicts and not has_text and not row.has("trace_format"):
        raise ValueError("the user's message is empty; its text belongs in content")
    return verdicts or {len(messages): Verdict("bad", "error")}


def _explain_no_reply(row: Row) -> str:
    if row.has("question") and row.get("choices", "options") is not None:
        return (
            "the model would not see these choices; first run: "
            "stemloop tasks --env mcq --data FILE --traces answers.jsonl"
        )
    if blank := [name for name in OUTPUT_FIELDS if row.has(name) and row.get(name) is None]:
        return f"nothing to learn: its {blank[0]} is empty"
    have = ", ".join(key for key, value in row.fields.items() if value not in (None, ""))
    return f"nothing to learn: no assistant's reply follows a user's message; it has {have[:200]}"


def _mask_copies_of_bad(rated: list[tuple[Row, ParsedChat, dict[int, Verdict]]]) -> None:
    """Leave out the unrated copies of a bad reply, as `curate` does.

    A reply's own bad rating also beats an approval that a copy only inherits from its conversation.
    """
    bad: dict[bytes, bool] = {}  # by prefix hash: whether the rating is the reply's own
    for _, chat, verdicts in rated:
        if indices := [i for i, verdict in verdicts.items() if verdict.reason in BAD_REASONS]:
            keys = list(_prefix_hashes(chat))
            shared = replies_without_own_rating(chat.messages, chat.start)
            for i in indices:
                bad[keys[i]] = bad.get(keys[i]) or i not in shared
    for _, chat, verdicts in rated if bad else ():
        shared = replies_without_own_rating(chat.messages, chat.start)
        for i, key in enumerate(_prefix_hashes(chat)):
            if key not in bad or i not in verdicts or not verdicts[i].learnable:
                continue
            if verdicts[i].kind == "unrated" or (bad[key] and i in shared):
                verdicts[i] = Verdict("bad", "feedback")


def _prefix_hashes(chat: ParsedChat) -> Iterator[bytes]:
    digest = hashlib.sha256(ascii(chat.tools).encode())
    for message in chat.messages:
        digest.update(signature(message))
        yield digest.digest()


def _to_task(name: str, chat: ParsedChat, trained: list[int], cluster: object) -> Task:
    messages = [strip_metadata(message) for message in chat.messages[: trained[-1] + 1]]
    named = None if cluster is None else str(cluster)
    return Task(name, messages, chat.tools, {"trained": trained}, named)


def _merge_turns(rows: Sequence[Task]) -> list[Task]:
    """Merge rows that each train one turn of the same conversation into a single row."""
    longer: dict[bytes, list[Task]] = defaultdict(list)
    kept = []
    for row in sorted(rows, key=lambda row: -len(row.messages)):
        digest, prefixes = hashlib.sha256(ascii(row.tools).encode()), []
        for message in row.messages:
            digest.update(ascii(message).encode())
            prefixes.append(digest.digest())
        trained, candidates = row.info["trained"], longer[prefixes[-1]]
        disjoint = (c for c in reversed(candidates) if set(trained).isdisjoint(c.info["trained"]))
        if target := next(disjoint, None):
            target.info["trained"] = sorted(target.info["trained"] + trained)
            candidates.remove(target)
            continue
        kept.append(row)
        for i, message in enumerate(row.messages):
            if message["role"] == "assistant" and i not in trained:
                longer[prefixes[i]].append(row)
    return sorted(kept, key=lambda row: [int(n) for n in row.id.split(".")])
