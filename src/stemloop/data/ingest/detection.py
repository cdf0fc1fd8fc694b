"""Telling each record's format by its fields, and putting what it holds in the spool."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from stemloop.chat.dialects import first, is_message
from stemloop.data.ingest import halves, insights
from stemloop.data.ingest.conventions import THREADS
from stemloop.data.ingest.rebuild import rebuild
from stemloop.data.ingest.span_formats import spans_of
from stemloop.data.ingest.spans import Span
from stemloop.data.ingest.spool import Spool
from stemloop.errors import Unreadable
from stemloop.formats import rows
from stemloop.formats.parts import MALFORMED
from stemloop.records import Json
from stemloop.store.stream import Record

LISTS = ("data", "traces", "spans", "records", "rows", "value", "results", "observations")


def take(spool: Spool, record: Record, source: str) -> None:
    if record.error:
        spool.read += 1
        spool.set_aside(record.where, Unreadable("unreadable", record.error), record.text)
    else:
        _take(spool, record.value, record.where, source)


def _take(spool: Spool, value: Any, where: str, source: str) -> None:
    try:
        if isinstance(value, list) and value and is_message(value[0]):
            value = {"messages": value}
        if isinstance(value, dict) and _record(spool, value, where, source):
            spool.read += 1
            return
        for number, item in enumerate(_inside(value), 1):
            _take(spool, item, f"{where}, item {number}", source)
    except MALFORMED as error:
        spool.read += 1
        spool.set_aside(where, error, value)


def _inside(value: Any) -> Iterable[Any]:
    """The records in a list, or in an API's page."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        raise Unreadable("unknown_format", "a record must be an object")
    if "tables" in value:
        return [row for table in value["tables"] for row in insights.table_rows(table)]
    if "columns" in value and "rows" in value:
        return list(insights.table_rows(value))
    for key in LISTS:
        if isinstance(inner := value.get(key), list):
            return inner
    fields = ", ".join(value)[:200] or "none"
    raise Unreadable("unknown_format", f"not a known trace format; its fields are {fields}")


def _record(spool: Spool, row: Json, where: str, source: str) -> bool:
    """Whether the row is of a known format."""
    if "trace_format" not in row and (spans := spans_of(row)) is not None:
        traces = defaultdict(list)
        for span in spans:
            span.where = where
            traces[span.trace].append(span)
        if not traces:
            raise Unreadable("no_spans", "it holds no spans and no GenAI events")
        for name, found in traces.items():
            spool.add_pieces("trace", name, found)
        return True
    exchange = rows.is_exchange(row)
    chat = any(row.get(key) for key in rows.CHATS)
    if not (exchange or chat) and (half := halves.half_of(row)):
        spool.add_pieces("half", half[0], [half[1] | {"where": where}])
        return True
    if not exchange and not chat:
        if "choices" in row or row.get("object") == "response" or "stop_reason" in row:
            raise Unreadable("no_prompt", "a response with no request; log the two together")
        return False
    for part in rows.exchange(row) if exchange else [rows.conversation(row)]:
        ours = "trace_format" in row
        ingested = ours and "source" in part.meta
        part.meta.setdefault("source", where)
        spool.add_part(part, spool.read, source if ours else None, ingested)
    return True


def assemble(spool: Spool) -> None:
    """Once all is read, make parts of the pieces."""
    for kind, name, place, pieces in spool.groups():
        where = pieces[0]["where"]
        try:
            if kind == "half":
                parts = halves.paired(name, pieces)
            else:
                rebuilt = rebuild([Span(**piece) for piece in pieces])
                parts = rebuilt.parts
                for span, error in rebuilt.refused:
                    spool.set_aside(span.where, error, asdict(span))
                    if (thread := first(span.attributes, *THREADS)) and not span.error:
                        spool.add_gap(str(thread), span.time)
                for response, note in rebuilt.notes:
                    spool.add_note(response, note)
            for part in parts:
                part.meta.setdefault("source", where)
                spool.add_part(part, place)
        except MALFORMED as error:
            spool.set_aside(where, error, pieces)
    spool.drop_earlier_output()
