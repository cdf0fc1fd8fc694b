"""Telling which tracing tool wrote a record."""

from collections.abc import Iterable

from stemloop.chat.message_formats import parse_if_json
from stemloop.data.ingest.spans import app_insights as insights
from stemloop.data.ingest.spans import exports
from stemloop.data.ingest.spans import langfuse as langfuse_records
from stemloop.data.ingest.spans import langsmith as langsmith_runs
from stemloop.data.ingest.spans.span import Span
from stemloop.formats import otlp
from stemloop.formats.fields import CHAT_FIELDS
from stemloop.records import Json


def read_spans(row: Json) -> Iterable[Span] | None:
    """None if no known tracing tool wrote the record."""
    for reader in (_open_telemetry, _mlflow, _langsmith, _langfuse):
        if (spans := reader(row)) is not None:
            return spans
    if not row.keys().isdisjoint(insights.APP_INSIGHTS_COLUMNS) and row.keys().isdisjoint(
        CHAT_FIELDS
    ):
        return [insights.app_insights_span(row)]
    return None


def _open_telemetry(row: Json) -> Iterable[Span] | None:
    if not row.keys().isdisjoint(otlp.RESOURCES):
        return exports.otlp_spans(row)
    if "traceId" in row and "spanId" in row:
        return exports.otlp_spans({"resourceSpans": [{"scopeSpans": [{"spans": [row]}]}]})
    if "traceID" in row and "spanID" in row:
        return [exports.jaeger_span(row)]
    if "context.trace_id" in row and "context.span_id" in row:
        return [exports.phoenix_span(row)]
    if "attributes" in row:
        if "spanContext" in row or "_spanContext" in row:
            return [exports.javascript_span(row)]
        context = row.get("context") or row
        if isinstance(context, dict) and {"trace_id", "span_id"} <= context.keys():
            return [exports.sdk_span(row)]
    return None


def _mlflow(row: Json) -> Iterable[Span] | None:
    if "info" in row and "data" in row and isinstance(row["info"], dict):
        return exports.mlflow_spans(row)
    if isinstance(row.get("trace"), str) and "trace_id" in row:  # mlflow.search_traces' table
        return read_spans(parse_if_json(row["trace"]))
    return None


def _langsmith(row: Json) -> Iterable[Span] | None:
    if not row.keys().isdisjoint(
        (*CHAT_FIELDS, "prompt", "request")
    ):  # a log that also names its run
        return None
    if langsmith_runs.is_run(row):
        return langsmith_runs.run_spans(row)
    if langsmith_runs.is_feedback(row):
        return [langsmith_runs.feedback_span(row)]
    if runs := langsmith_runs.runs_in(row):
        return (span for run in runs for span in langsmith_runs.run_spans(run))
    return None


def _langfuse(row: Json) -> Iterable[Span] | None:
    if "observations" in row and ("trace" in row or "id" in row):
        return langfuse_records.trace_spans(row)
    traced = "traceId" in row or "trace_id" in row
    if traced and "type" in row and ("startTime" in row or "start_time" in row):
        return [langfuse_records.observation_span(row)]
    if "name" in row and "value" in row and (traced or "dataType" in row or "data_type" in row):
        return [langfuse_records.score_span(row)]
    return None
