"""Telling which tracing tool wrote a record."""

from collections.abc import Iterable

from stemloop.chat.dialects import unpacked
from stemloop.data.ingest import exports, insights, otlp
from stemloop.data.ingest.spans import Span
from stemloop.formats.fields import CHATS
from stemloop.records import Json


def spans_of(row: Json) -> Iterable[Span] | None:
    """None if no known tracing tool wrote the record."""
    keys = row.keys()
    if not keys.isdisjoint(otlp.RESOURCES):
        return exports.otlp_spans(row)
    if "traceId" in row and "spanId" in row:
        return exports.otlp_spans({"resourceSpans": [{"scopeSpans": [{"spans": [row]}]}]})
    if "info" in row and "data" in row and isinstance(row["info"], dict):
        return exports.mlflow_spans(row)
    if isinstance(row.get("trace"), str) and "trace_id" in row:  # mlflow.search_traces' table
        return spans_of(unpacked(row["trace"]))
    if "observations" in row and ("trace" in row or "id" in row):
        return exports.langfuse_spans(row)
    if not keys.isdisjoint(("traceId", "trace_id")):
        if "type" in row and not keys.isdisjoint(("startTime", "start_time")):
            return [exports.langfuse_observation(row)]
        if {"name", "value"} <= keys:
            return [exports.langfuse_score(row)]
    if "attributes" in row:
        context = row.get("context") or row
        if isinstance(context, dict) and {"trace_id", "span_id"} <= context.keys():
            return [exports.sdk_span(row)]
    if not keys.isdisjoint(insights.SIGNS) and keys.isdisjoint(CHATS):
        return [insights.insights_span(row)]
    return None
