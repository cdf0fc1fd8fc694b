"""Reading Application Insights rows as spans, with classic or workspace column names."""

import re
from collections.abc import Iterator
from contextlib import suppress

from stemloop.chat.message_formats import as_text, first_value, parse_if_json
from stemloop.data.ingest.spans.exports import event_span
from stemloop.data.ingest.spans.span import TRUNCATED_LENGTHS, Span
from stemloop.errors import Unreadable
from stemloop.formats.fields import CHAT_FIELDS
from stemloop.formats.times import parse_time
from stemloop.records import Json

MARKERS = {"operation_Id", "OperationId", "operation_id", "operationid"}
MARKERS |= {"InputMessages", "inputMessages", "inputmessages", "ToolCallResult", "OutputMessages"}
MARKERS |= {"outputMessages", "toolCallResult", "EvaluationExplanation"}
CONTENT_COLUMNS = {
    "inputmessages": "gen_ai.input.messages",
    "outputmessages": "gen_ai.output.messages",
    "systeminstructions": "gen_ai.system_instructions",
    "tooldefinitions": "gen_ai.tool.definitions",
    "toolcallarguments": "gen_ai.tool.call.arguments",
    "toolcallresult": "gen_ai.tool.call.result",
    "evaluationexplanation": "gen_ai.evaluation.explanation",
}
CONTENT_ID = "_MS.GenAIContentId"  # in a span's or an event's row: the id of its content's row
CONTENT_ROW = "appinsights.content"  # the event that holds such a row until it is joined
ROUTED = "appinsights.routed"  # the names of the attributes that held only a pointer
MAX_POINTER_CHARS = 500
NO_ACCESS = (
    "its text is in the table genAIContent (AppGenAIContent in a workspace), and no row of that "
    "table was found for it. Ingest that table too; if it is protected, reading it needs the role "
    "Privileged Monitoring Data Reader"
)


def table_rows(table: Json) -> Iterator[Json]:
    """The rows of a table in a response from the query API."""
    names = [c["name"] if isinstance(c, dict) else c for c in table["columns"]]
    return (dict(zip(names, row, strict=True)) for row in table["rows"])


def is_row(raw: Json) -> bool:
    return not MARKERS.isdisjoint(raw) and raw.keys().isdisjoint(CHAT_FIELDS)


def app_insights_span(raw: Json) -> Span:
    row = {re.sub(r"\[.*|[\W_]", "", key.lower()): value for key, value in raw.items()}
    attrs = parse_if_json(first_value(row, "customdimensions", "properties", "attributes")) or {}
    if not isinstance(attrs, dict):
        raise Unreadable("cut_off", "customDimensions is not valid JSON; was it cut off?")
    attrs = _without_pointers(attrs)
    if row.get("modelname"):
        attrs["gen_ai.request.model"] = row["modelname"]
    content = {name: row[key] for key, name in CONTENT_COLUMNS.items() if row.get(key)}
    stamp = first_value(row, "timestamp", "timegenerated", "time")
    if (time := parse_time(stamp)) is None and stamp:
        raise Unreadable("bad_time", f"can't tell the time {stamp!r:.40}; export it as ISO 8601")
    trace = first_value(row, "operationid", "traceid")
    parent = first_value(row, "operationparentid", "parentid", "parentspanid")
    span_id = first_value(row, "spanid") or first_value(row, "id")
    names = (attrs.get("event.name"), row.get("message"), row.get("name"))
    name = next((name for name in names if str(name).startswith("gen_ai.")), None)
    if content and span_id and "success" not in row:  # a row of the content table
        event = [time, CONTENT_ROW, attrs | content | {CONTENT_ID: row.get("id")}]
        span = Span(trace or span_id, span_id, parent, events=[event])
    elif name and (not span_id or row.get("spanid")):  # a row of traces or customEvents
        span = event_span(trace, span_id or parent, [time, name, attrs | content])
    elif not span_id:
        span = Span(trace or "", parent or "")
    else:
        failed = str(row.get("success")).lower() == "false"
        error = str(attrs.get("error.type") or "the call failed") if failed else None
        span = Span(trace or span_id, span_id, parent, time, attrs | content, error=error)
        with suppress(TypeError, ValueError):
            span.end = time and time + float(first_value(row, "durationms", "duration")) / 1000
    span.format = "appinsights"
    values = (*attrs.values(), *content.values())
    span.lossy = any(isinstance(value, str) and len(value) in TRUNCATED_LENGTHS for value in values)
    return span


def _without_pointers(attrs: Json) -> Json:
    """Remove attributes that only point to the content table, as they do with content routing on.

    Microsoft documents a pointer only as "short". So a row counts as routed if all its content
    values are short, and each names the content table or row, or is plain text while a row is
    named.
    """
    values = {k: as_text(attrs[k]) for k in CONTENT_COLUMNS.values() if attrs.get(k)}
    row = str(attrs.get(CONTENT_ID) or "")

    def is_pointer(text: str) -> bool:
        if len(text) > MAX_POINTER_CHARS or '"role"' in text:
            return False
        if "genaicontent" in text.lower():
            return True
        return bool(row) and (row in text or not isinstance(parse_if_json(text), dict | list))

    if not values or not all(map(is_pointer, values.values())):
        return dict(attrs)
    return {k: v for k, v in attrs.items() if k not in values} | {ROUTED: list(values)}


def join_content(spans: dict[str, Span]) -> None:
    """Merge each row of the content table into the span or event that names it, or its own span."""
    named = {
        holder[CONTENT_ID]: holder
        for span in spans.values()
        for holder in (span.attributes, *(e[2] for e in span.events if e[1] != CONTENT_ROW))
        if holder.get(CONTENT_ID)
    }
    for span in list(spans.values()):
        contents = [event for event in span.events if event[1] == CONTENT_ROW]
        span.events = [event for event in span.events if event[1] != CONTENT_ROW]
        for time, _, content in contents:
            if (holder := named.get(content[CONTENT_ID])) is None:
                holder, span.time = span.attributes, span.time or time
            holder |= content
        if contents and not span.attributes and not span.events:
            del spans[span.id]


def check_joined(attrs: Json) -> None:
    if any(name not in attrs for name in attrs.get(ROUTED, ())):
        raise Unreadable("no_access", NO_ACCESS)
