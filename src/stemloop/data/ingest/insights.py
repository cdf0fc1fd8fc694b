"""The spans in the rows of Application Insights, under the classic or the workspace's names."""

import re
from collections.abc import Iterator

from stemloop.chat.dialects import first, unpacked
from stemloop.data.ingest.exports import event_span
from stemloop.data.ingest.spans import CUT_AT, Span
from stemloop.errors import Unreadable
from stemloop.formats.times import seconds
from stemloop.records import Json

SIGNS = {"operation_Id", "OperationId", "operation_id", "operationid"}
SIGNS |= {"InputMessages", "inputMessages", "inputmessages", "ToolCallResult", "OutputMessages"}
CONTENT = {
    "inputmessages": "gen_ai.input.messages",
    "outputmessages": "gen_ai.output.messages",
    "systeminstructions": "gen_ai.system_instructions",
    "tooldefinitions": "gen_ai.tool.definitions",
    "toolcallarguments": "gen_ai.tool.call.arguments",
    "toolcallresult": "gen_ai.tool.call.result",
    "modelname": "gen_ai.request.model",
    "evaluationexplanation": "gen_ai.evaluation.explanation",
}


def table_rows(table: Json) -> Iterator[Json]:
    """Of the query API's answer."""
    names = [c["name"] if isinstance(c, dict) else c for c in table["columns"]]
    return (dict(zip(names, row, strict=True)) for row in table["rows"])


def insights_span(raw: Json) -> Span:
    row = {re.sub(r"\[.*|[\W_]", "", key.lower()): value for key, value in raw.items()}
    attributes = unpacked(first(row, "customdimensions", "properties", "attributes")) or {}
    if not isinstance(attributes, dict):
        raise Unreadable("cut_off", "customDimensions is not valid JSON; was it cut off?")
    attributes = attributes | {name: row[key] for key, name in CONTENT.items() if row.get(key)}
    stamp = first(row, "timestamp", "timegenerated", "time")
    if (time := seconds(stamp)) is None and stamp:
        raise Unreadable("bad_time", f"can't tell the time {stamp!r:.40}; export it as ISO 8601")
    trace = first(row, "operationid", "traceid")
    parent = first(row, "operationparentid", "parentid", "parentspanid")
    own = first(row, "spanid") or first(row, "id")
    names = (attributes.get("event.name"), row.get("message"), row.get("name"))
    name = next((name for name in names if str(name).startswith("gen_ai.")), None)
    if name and (not own or row.get("spanid")):  # a row of traces or customEvents
        span = event_span(trace, own or parent, [time, name, attributes])
    elif not own:
        span = Span(trace or "", parent or "")
    else:
        failed = str(row.get("success")).lower() == "false"
        error = str(attributes.get("error.type") or "the call failed") if failed else None
        span = Span(trace or own, own, parent, time, attributes, error=error)
    span.format = "appinsights"
    span.lossy = any(isinstance(v, str) and len(v) in CUT_AT for v in attributes.values())
    return span
