"""Telling each record's format by its fields, and staging what it holds. Workers run this."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from functools import lru_cache
from typing import Any, NamedTuple

from stemloop.chat.json_text import loads
from stemloop.chat.message_formats import first_value, is_message
from stemloop.data.ingest import batch_logs as halves
from stemloop.data.ingest.database import FragmentGroup
from stemloop.data.ingest.parsed_batch import FeedbackNote, ParsedBatch, reply_key
from stemloop.data.ingest.spans import app_insights as insights
from stemloop.data.ingest.spans.attributes import THREAD_KEYS
from stemloop.data.ingest.spans.conversations import rebuild_trace
from stemloop.data.ingest.spans.span import Span
from stemloop.data.ingest.spans.span_formats import read_spans
from stemloop.errors import Unreadable
from stemloop.formats import rows
from stemloop.formats.feedback import (
    RESPONSE_ID_FIELDS,
    Feedback,
    feedback_from_event,
    feedback_from_reply,
    is_feedback_field,
)
from stemloop.formats.fields import (
    CHAT_FIELDS,
    OUTPUT_FIELDS,
    REQUEST_FIELDS,
    Fields,
    normalize_name,
)
from stemloop.formats.json_stream import Batch
from stemloop.formats.parsed_chat import PARSE_ERRORS, ParsedChat
from stemloop.formats.row_formats import find_row_format
from stemloop.formats.scores import compact_name
from stemloop.formats.times import parse_time
from stemloop.records import Json

OWNER_FIELDS = re.compile(
    "user|customer|session|conversation|thread|tenant|account|rater|reviewer|author"
)
METADATA_FIELDS = re.compile(
    r"(.*_)?(id|at|date|time|timestamp|model|user|session|tokens)|metadata|finish_reason|cluster"
    r"|answer|solution|ts|response|.*_ms"
)
PAGE_FIELDS = ("data", "traces", "spans", "records", "rows", "value", "results", "observations")


class ColumnOptions(NamedTuple):
    """The user's names of fields, by ours, and the field that they say holds ratings."""

    names: dict[str, str]
    feedback: str | None


def parse_batch(columns: ColumnOptions, given: tuple[str, Batch]) -> ParsedBatch:
    """Of one batch of a source."""
    (source, batch), staged = given, ParsedBatch()
    for record in batch:
        if record.error:
            staged.read += 1
            staged.set_aside(record.where, Unreadable("unreadable", record.error), record.text)
        else:
            _parse_record(staged, record.value, record.where, source, columns)
    return staged


def _parse_record(
    staged: ParsedBatch, value: Any, where: str, source: str, columns: ColumnOptions
) -> None:
    try:
        if isinstance(value, list) and value and is_message(value[0]):
            value = {"messages": value}
        if isinstance(value, dict) and (
            _parse_spans(staged, value, where)
            or _parse_row(
                staged, _rename_columns(value, columns, staged), where, source, columns.feedback
            )
        ):
            staged.read += 1
            return
        for number, item in enumerate(_nested_records(value), 1):
            _parse_record(staged, item, f"{where}, item {number}", source, columns)
    except PARSE_ERRORS as error:
        staged.read += 1
        staged.set_aside(where, error, value)


def _rename_columns(row: Json, columns: ColumnOptions, staged: ParsedBatch) -> Json:
    for ours, theirs in columns.names.items():
        if own := [key for key in row if compact_name(key) == compact_name(theirs)]:
            staged.renamed.add(theirs)
            others = {
                k: v
                for k, v in row.items()
                if compact_name(k) not in map(compact_name, (ours, theirs))
            }
            row = others | {ours: row[own[0]]}
    return row


def _nested_records(value: Any) -> Iterable[Any]:
    """The records in a list, or in an API's page."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        raise Unreadable("unknown_format", "a record must be an object")
    if "tables" in value:
        return [row for table in value["tables"] for row in insights.table_rows(table)]
    if "columns" in value and "rows" in value:
        return list(insights.table_rows(value))
    for key in PAGE_FIELDS:
        if isinstance(inner := value.get(key), list):
            return inner
    fields = ", ".join(value)[:200] or "none"
    hint = "Name your columns with --field, as in --field prompt=COLUMN"
    raise Unreadable("unknown_format", f"not a known trace format; its fields are {fields}. {hint}")


def _parse_spans(staged: ParsedBatch, row: Json, where: str) -> bool:
    """Whether a tracing tool wrote the record."""
    if "trace_format" in row or (spans := read_spans(row)) is None:
        return False
    traces = defaultdict(list)
    for span in spans:
        span.where = where
        traces[span.trace].append(span)
    if not traces:
        raise Unreadable("no_spans", "it holds no spans and no GenAI events")
    for name, found in traces.items():
        staged.add_pieces("trace", name, found)
    return True


def _parse_row(
    staged: ParsedBatch, row: Json, where: str, source: str, feedback: str | None
) -> bool:
    """Whether it is a conversation, a logged call or half of one, or feedback."""
    fields = Fields(row)
    has_reply = fields.name(*OUTPUT_FIELDS, "choices", "error")
    has_prompt = fields.holds_conversation
    is_complete = fields.name(*CHAT_FIELDS) or (has_prompt and has_reply)
    is_listed = not is_complete and find_row_format(fields)
    if not (is_complete or is_listed) and (half := halves.read_half(row)):
        staged.add_pieces("half", half[0], [half[1] | {"where": where}])
    elif not is_listed and (found := rows.read_feedback_record(fields, feedback)):
        staged.notes.append(_record_note(fields, *found, where))
        staged.unread_fields.update(_unread_fields(fields.values.keys() - {"score"}, feedback))
    elif has_prompt or is_listed:
        ours = "trace_format" in row
        for chat in rows.read_row(fields, keep_unknown=True):
            ingested = ours and "source" in chat.meta
            chat.meta.setdefault("source", where)
            staged.unread_fields.update(() if ours else _unread_fields(chat.fields, feedback))
            note = None if ours or chat.whole else _call_note(chat, fields, where)
            staged.notes += [note] if note else []
            sheet = bool(note and note.sheet)
            staged.add_chat(chat, staged.read, source if ours else None, ingested, sheet)
    elif fields.name("choices", "candidates", "stop_reason") or row.get("object") == "response":
        raise Unreadable("no_prompt", "a response with no request; log the two together")
    else:
        return False
    return True


def _record_note(row: Fields, response: str, found: Feedback, where: str) -> FeedbackNote:
    """If it has a time that can't be read, its order is unknown, so the lower rating counts."""
    stamps = [name for name in row.values if name.endswith(("_at", "date", "_time"))]
    stamp = row.get("updated_at", *rows.TIME_FIELDS, *stamps)
    note = FeedbackNote(
        response, found, where, stamp is None or bool(parse_time(stamp)), parse_time(stamp) or 0
    )
    if row.name(*RESPONSE_ID_FIELDS) == "id":  # which may be the table's own
        others = (
            name for name in row.values if name.endswith("_id") and not OWNER_FIELDS.search(name)
        )
        note.other_ids = [str(row.values[name]) for name in others]
    return note


def _unread_fields(fields: Iterable[str], feedback: str | None) -> list[str]:
    """One of them may be a rating or a correction under a name that we don't know."""
    return sorted(key for key in fields if _is_unread(key, feedback))


@lru_cache(4096)
def _is_unread(key: str, feedback: str | None) -> bool:
    name = normalize_name(key)
    if feedback and name == normalize_name(feedback):
        return False
    return not (METADATA_FIELDS.fullmatch(name) or (is_feedback_field(key) and name != "score"))


def _call_note(chat: ParsedChat, row: Fields, where: str) -> FeedbackNote | None:
    """The feedback on a call that has an id."""
    reply = chat.messages[-1]
    if "id" not in (own := reply.get("meta", {})) or not (found := feedback_from_reply(reply)):
        return None
    sheet = chat.meta["format"] == "chat" and row.name(*CHAT_FIELDS, *REQUEST_FIELDS) is None
    key, certain = (
        reply_key(chat.messages, len(chat.messages) - 1),
        row.name(*RESPONSE_ID_FIELDS[:-1]),
    )
    return FeedbackNote(own["id"], found, where, True, -1, key, sheet, certain is not None)


def assemble_fragments(groups: list[FragmentGroup]) -> ParsedBatch:
    """Once all is read, make parts of the pieces."""
    staged = ParsedBatch()
    for kind, name, place, bodies in groups:
        pieces = [piece for body in bodies for piece in loads(body)]
        where = pieces[0]["where"]
        try:
            if kind == "half":
                chats = halves.pair_halves(name, pieces)
            else:
                rebuilt = rebuild_trace([Span(**piece) for piece in pieces])
                chats = rebuilt.chats
                for span, error in rebuilt.refused:
                    staged.set_aside(span.where, error, asdict(span))
                    if (thread := first_value(span.attributes, *THREAD_KEYS)) and not span.error:
                        staged.gaps.append((str(thread), span.time))
                for response, event in rebuilt.notes:
                    staged.notes.append(
                        FeedbackNote(str(response), feedback_from_event(event), where, False)
                    )
            for chat in chats:
                chat.meta.setdefault("source", where)
                staged.add_chat(chat, place)
        except PARSE_ERRORS as error:
            staged.set_aside(where, error, pieces)
    return staged
