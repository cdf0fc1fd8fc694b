"""The table of tracing tools' record formats. Add a new tool here."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from stemloop.chat.message_formats import parse_if_json
from stemloop.data.ingest.spans import app_insights, exports, langfuse, langsmith
from stemloop.data.ingest.spans.span import Span
from stemloop.records import Json


class SpanFormat(NamedTuple):
    matches: Callable[[Json], bool]  # runs on every record, so keep it cheap
    read: Callable[[Json], Span | Iterable[Span] | None]


def read_spans(record: Json) -> Iterable[Span] | None:
    """The spans in a record, or None if no known tracing tool wrote it."""
    for matches, read in SPAN_FORMATS:
        if matches(record):
            return [spans] if isinstance(spans := read(record), Span) else spans
    return None


# The first that matches is used.
SPAN_FORMATS: list[SpanFormat] = [
    SpanFormat(exports.is_otlp, exports.otlp_spans),
    SpanFormat(lambda r: "traceId" in r and "spanId" in r, exports.bare_otlp_span),
    SpanFormat(lambda r: "traceID" in r and "spanID" in r, exports.jaeger_span),
    SpanFormat(lambda r: "context.trace_id" in r and "context.span_id" in r, exports.phoenix_span),
    SpanFormat(exports.is_javascript_span, exports.javascript_span),
    SpanFormat(exports.is_sdk_span, exports.sdk_span),
    SpanFormat(lambda r: "data" in r and isinstance(r.get("info"), dict), exports.mlflow_spans),
    SpanFormat(exports.is_mlflow_table_row, lambda r: read_spans(parse_if_json(r["trace"]))),
    SpanFormat(langsmith.is_record, langsmith.record_spans),
    SpanFormat(lambda r: "observations" in r and ("trace" in r or "id" in r), langfuse.trace_spans),
    SpanFormat(langfuse.is_observation, langfuse.observation_span),
    SpanFormat(langfuse.is_score, langfuse.score_span),
    SpanFormat(app_insights.is_row, app_insights.app_insights_span),
]
