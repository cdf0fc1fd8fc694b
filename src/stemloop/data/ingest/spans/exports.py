"""Reading spans from OpenTelemetry's exports and SDKs, Jaeger, Phoenix and MLflow."""

import hashlib
from collections.abc import Iterator
from typing import Any

from stemloop.chat.message_formats import as_text, first_value, parse_if_json
from stemloop.data.ingest.spans.span import Span
from stemloop.errors import Unreadable
from stemloop.formats import otlp
from stemloop.formats.feedback import evaluation_event
from stemloop.formats.times import parse_time
from stemloop.records import Json


def is_otlp(record: Json) -> bool:
    return not record.keys().isdisjoint(otlp.RESOURCES)


def bare_otlp_span(record: Json) -> Iterator[Span]:
    return otlp_spans({"resourceSpans": [{"scopeSpans": [{"spans": [record]}]}]})


def otlp_spans(export: Json) -> Iterator[Span]:
    for item in otlp.export_items(export):
        attributes = _attributes(item.get("attributes"))
        if "startTimeUnixNano" not in item and ("body" in item or "name" not in item):
            yield from _log_record_spans(item, attributes)
            continue
        events = [
            [parse_time(e.get("timeUnixNano")), e.get("name"), _attributes(e.get("attributes"))]
            for e in item.get("events") or ()
        ]
        yield Span(
            _id(item["traceId"]),
            _id(item["spanId"]),
            _id(item["parentSpanId"]) if item.get("parentSpanId") else None,
            _nanoseconds(item.get("startTimeUnixNano")),
            attributes,
            events,
            _error(item.get("status")),
            bool(item.get("droppedAttributesCount") or item.get("droppedEventsCount")),
            end=_nanoseconds(item.get("endTimeUnixNano")),
        )


def _nanoseconds(value: Any) -> float | None:
    if isinstance(value, str) and len(value) == 19 and value.isdigit():  # a fast path
        return round(int(value) / 10**9, 6)
    return parse_time(value) if value else None


def _log_record_spans(item: Json, attributes: Json) -> Iterator[Span]:
    name = item.get("eventName") or attributes.get("event.name")
    if str(name).startswith("gen_ai."):
        body = parse_if_json(_value(item.get("body") or {}))
        time = parse_time(first_value(item, "timeUnixNano", "observedTimeUnixNano"))
        ids = [_id(item[key]) if item.get(key) else None for key in ("traceId", "spanId")]
        yield event_span(ids[0], ids[1], [time, name, attributes | parse_object(body)])


def event_span(trace: str | None, span: str | None, event: list[Any]) -> Span:
    """Wrap an event that was logged apart from its span, or that has none."""
    trace = trace or hashlib.sha256(as_text(event).encode()).hexdigest()[:32]
    return Span(trace, span or "", events=[event])


def _attributes(pairs: Any) -> Json:
    if isinstance(pairs, dict):
        return pairs
    return {pair["key"]: _value(pair.get("value") or {}) for pair in pairs or ()}


def _value(wrapped: Json) -> Any:
    for kind, value in wrapped.items():
        if kind == "intValue":
            return int(value)
        if kind == "arrayValue":
            return [_value(item) for item in value.get("values", ())]
        return _attributes(value.get("values")) if kind == "kvlistValue" else value
    return None


def parse_object(value: Any) -> Json:
    value = parse_if_json(parse_if_json(value))  # some exporters encode JSON twice
    return value if isinstance(value, dict) else {}


def _id(value: Any, digits: int = 16) -> str:
    """Normalize a hex, base64 or numeric id to hex. Any other text is kept as it is."""
    if isinstance(value, int) or (len(value) > 32 and value.isdigit()):
        return f"{int(value):0{digits}x}"
    try:
        return otlp.hex_id(value.removeprefix("0x"))
    except ValueError:
        return str(value)


def _error(status: Any) -> str | None:
    code = first_value(status, "code", "status_code") if isinstance(status, dict) else status
    if code != 2 and not str(code).upper().endswith("ERROR"):
        return None
    cause = first_value(status, "message", "description") if isinstance(status, dict) else None
    return str(cause or "the call failed")


def is_sdk_span(record: Json) -> bool:
    context = "attributes" in record and (record.get("context") or record)
    return isinstance(context, dict) and "trace_id" in context and "span_id" in context


def sdk_span(raw: Json) -> Span:
    """Read a span as the Python SDK prints it, and as MLflow and Phoenix store it."""
    context = raw.get("context") or raw
    parent = first_value(raw, "parent_span_id", "parent_id")
    parent = parent or (raw.get("parent") or {}).get("span_id")
    events = []
    for event in first_value(raw, "events", "span_events") or ():
        time = parse_time(first_value(event, "timestamp", "time_unix_nano"))
        name = first_value(event, "name", "event_name")
        events.append([time, name, parse_object(event.get("attributes"))])
    attributes = parse_object(raw.get("attributes"))
    if isinstance(attributes.get("llm"), dict):  # Phoenix nests them
        attributes = dict(_flatten(attributes))
    if raw.get("span_kind"):
        attributes.setdefault("openinference.span.kind", raw["span_kind"])
    return Span(
        _id(context["trace_id"], 32),
        _id(context["span_id"]),
        _id(parent) if parent else None,
        parse_time(first_value(raw, "start_time_unix_nano", "start_time")),
        {"span.name": raw.get("name")} | attributes,
        events,
        _error(raw.get("status") or raw.get("status_code")),
        end=parse_time(first_value(raw, "end_time_unix_nano", "end_time")),
    )


def phoenix_span(row: Json) -> Span:
    """A row of Phoenix's table of spans, which has a column for each attribute."""
    columns = {k.removeprefix("attributes."): v for k, v in row.items() if "attributes." in k}
    context = {key: row[f"context.{key}"] for key in ("trace_id", "span_id")}
    return sdk_span(row | {"context": context, "attributes": dict(_flatten(columns))})


def _flatten(holder: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested attributes back to their dotted names."""
    for key, value in holder.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict) and not key.endswith(("json_schema", "arguments", "value")):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def is_javascript_span(record: Json) -> bool:
    return "attributes" in record and ("spanContext" in record or "_spanContext" in record)


def javascript_span(raw: Json) -> Span:
    """Read a span of the JavaScript SDK. Its times are [seconds, nanoseconds]."""
    context = first_value(raw, "spanContext", "_spanContext")
    parent = raw.get("parentSpanId") or (raw.get("parentSpanContext") or {}).get("spanId")

    def time(pair: Any) -> float | None:
        return parse_time(pair[0] + pair[1] / 1e9) if pair else None

    return Span(
        _id(context["traceId"]),
        _id(context["spanId"]),
        _id(parent) if parent else None,
        time(raw.get("startTime")),
        parse_object(raw.get("attributes")),
        [[time(e["time"]), e["name"], e.get("attributes") or {}] for e in raw.get("events") or ()],
        _error(raw.get("status")),
        end=time(raw.get("endTime")),
    )


def jaeger_span(raw: Json) -> Span:
    """Read a span from Jaeger's API. Its times are in microseconds."""
    attributes = {tag["key"]: tag["value"] for tag in raw.get("tags") or ()}
    events = []
    for log in raw.get("logs") or ():
        fields = {field["key"]: field["value"] for field in log["fields"]}
        events.append([parse_time(log["timestamp"]), fields.pop("event", None), fields])
    parents = (ref["spanID"] for ref in raw.get("references") or () if ref["refType"] == "CHILD_OF")
    status = {key: attributes.get(f"otel.status_{key}") for key in ("code", "description")}
    return Span(
        raw["traceID"].zfill(32),
        raw["spanID"],
        next(parents, None),
        parse_time(raw["startTime"]),
        attributes,
        events,
        _error(status),
        end=parse_time(raw["startTime"] + raw.get("duration", 0)),
    )


def is_mlflow_table_row(record: Json) -> bool:
    """A row from `mlflow.search_traces` has the whole trace as JSON in one column."""
    return "trace_id" in record and isinstance(record.get("trace"), str)


def mlflow_spans(trace: Json) -> Iterator[Span]:
    info = trace["info"]
    name = first_value(info, "trace_id", "request_id")
    if not (spans := (trace["data"] or {}).get("spans")):
        raise Unreadable("no_spans", trace.get("error") or f"the trace {name} has no spans")
    for span in map(sdk_span, spans):
        span.trace, span.format = name, "mlflow"
        yield span
    metadata = first_value(info, "trace_metadata", "request_metadata") or {}
    session = metadata.get("mlflow.trace.session")
    yield Span(name, "", attributes={"session.id": session}, format="mlflow")
    for assessment in info.get("assessments") or ():
        if assessment.get("valid") is False:  # overridden
            continue
        label = first_value(assessment, "assessment_name", "name")
        if expected := assessment.get("expectation"):
            serialized = expected.get("serialized_value")
            value = parse_if_json(serialized["value"]) if serialized else expected.get("value")
            event = evaluation_event(label, value, expected=True)
        elif (assessment.get("feedback") or {}).get("value") is None:  # as from a failed judge
            continue
        else:
            value = assessment["feedback"]["value"]
            event = evaluation_event(label, value, assessment.get("rationale"))
        yield Span(name, assessment.get("span_id") or "", events=[event], format="mlflow")
