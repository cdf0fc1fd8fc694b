"""The spans in the exports of OpenTelemetry, MLflow and Langfuse."""

import hashlib
from collections.abc import Iterator
from typing import Any

from stemloop.chat.dialects import as_text, first, unpacked
from stemloop.data.ingest import otlp
from stemloop.data.ingest.spans import Span
from stemloop.errors import Unreadable
from stemloop.formats.feedback import evaluation
from stemloop.formats.times import seconds
from stemloop.records import Json


def otlp_spans(export: Json) -> Iterator[Span]:
    for item in otlp.items(export):
        attributes = _attributes(item.get("attributes"))
        if "startTimeUnixNano" not in item and ("body" in item or "name" not in item):
            yield from _logged(item, attributes)
            continue
        events = [
            [seconds(e.get("timeUnixNano")), e.get("name"), _attributes(e.get("attributes"))]
            for e in item.get("events") or ()
        ]
        yield Span(
            _id(item["traceId"]),
            _id(item["spanId"]),
            _id(item["parentSpanId"]) if item.get("parentSpanId") else None,
            seconds(item.get("startTimeUnixNano")),
            attributes,
            events,
            _error(item.get("status")),
            bool(item.get("droppedAttributesCount") or item.get("droppedEventsCount")),
        )


def _logged(item: Json, attributes: Json) -> Iterator[Span]:
    name = item.get("eventName") or attributes.get("event.name")
    if str(name).startswith("gen_ai."):
        body = unpacked(_value(item.get("body") or {}))
        time = seconds(first(item, "timeUnixNano", "observedTimeUnixNano"))
        ids = [_id(item[key]) if item.get(key) else None for key in ("traceId", "spanId")]
        yield event_span(ids[0], ids[1], [time, name, attributes | _object(body)])


def event_span(trace: str | None, span: str | None, event: list[Any]) -> Span:
    """An event that was logged apart from its span, or with none."""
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


def _object(value: Any) -> Json:
    value = unpacked(unpacked(value))
    return value if isinstance(value, dict) else {}


def _id(value: Any, digits: int = 16) -> str:
    """Hex, from hex, base64 or a number. Any other text is an id as it is."""
    if isinstance(value, int) or (len(value) > 32 and value.isdigit()):
        return f"{int(value):0{digits}x}"
    try:
        return otlp.hex_id(value.removeprefix("0x"))
    except ValueError:
        return str(value)


def _error(status: Any) -> str | None:
    code = first(status, "code", "status_code") if isinstance(status, dict) else status
    if code != 2 and not str(code).upper().endswith("ERROR"):
        return None
    cause = first(status, "message", "description") if isinstance(status, dict) else None
    return str(cause or "the call failed")


def sdk_span(raw: Json) -> Span:
    """As the Python SDK prints a span, and as MLflow and Phoenix store one."""
    context = raw.get("context") or raw
    parent = first(raw, "parent_span_id", "parent_id") or (raw.get("parent") or {}).get("span_id")
    events = [
        [seconds(first(e, "timestamp", "time_unix_nano")), e["name"], _object(e.get("attributes"))]
        for e in raw.get("events") or ()
    ]
    attributes = _object(raw.get("attributes"))
    if raw.get("span_kind"):
        attributes.setdefault("openinference.span.kind", raw["span_kind"])
    return Span(
        _id(context["trace_id"], 32),
        _id(context["span_id"]),
        _id(parent) if parent else None,
        seconds(first(raw, "start_time_unix_nano", "start_time")),
        {"span.name": raw.get("name")} | attributes,
        events,
        _error(raw.get("status") or raw.get("status_code")),
    )


def mlflow_spans(trace: Json) -> Iterator[Span]:
    info = trace["info"]
    name = first(info, "trace_id", "request_id")
    if not (spans := (trace["data"] or {}).get("spans")):
        raise Unreadable("no_spans", trace.get("error") or f"the trace {name} has no spans")
    for span in map(sdk_span, spans):
        span.trace, span.format = name, "mlflow"
        yield span
    session = (first(info, "trace_metadata", "request_metadata") or {}).get("mlflow.trace.session")
    yield Span(name, "", attributes={"session.id": session}, format="mlflow")
    for found in info.get("assessments") or ():
        if found.get("valid") is False:  # overridden
            continue
        label = first(found, "assessment_name", "name")
        if expected := found.get("expectation"):
            spelt = expected.get("serialized_value")
            value = unpacked(spelt["value"]) if spelt else expected.get("value")
            event = evaluation(label, value, expected=True)
        else:
            value = (found.get("feedback") or {}).get("value")
            event = evaluation(label, value, found.get("rationale"))
        yield Span(name, found.get("span_id") or "", events=[event], format="mlflow")


def langfuse_spans(record: Json) -> Iterator[Span]:
    """Of a trace, with its observations and scores inside it or beside it."""
    trace = record.get("trace") or record
    name = trace["id"]
    seen = record.get("observations") or trace.get("observations") or ()
    for observation in seen:
        if isinstance(observation, dict):  # a list of traces gives only their ids
            yield langfuse_observation({"traceId": name} | observation)
    session = first(trace, "sessionId", "session_id")
    yield Span(name, "", attributes={"session.id": session}, format="langfuse")
    scores = record.get("scores") or trace.get("scores") or []
    for found in [*scores, *(trace.get("corrections") or ())]:
        if isinstance(found, dict):
            yield langfuse_score({"traceId": name} | found)


def langfuse_observation(raw: Json) -> Span:
    kind = raw.get("type")
    metadata = _object(raw.get("metadata"))
    parameters = _object(first(raw, "modelParameters", "model_parameters"))
    attributes = _object(metadata.get("attributes")) | {
        "langfuse.observation.model.parameters": {"tools": metadata.get("tools")} | parameters,
        "langfuse.observation.type": kind,
        "langfuse.observation.input": raw.get("input"),
        "langfuse.observation.output": raw.get("output"),
        "langfuse.observation.model.name": first(raw, "model", "provided_model_name"),
        "langfuse.observation.usage_details": first(raw, "usageDetails", "usage_details", "usage"),
        "span.name": raw.get("name"),
    }
    failed = raw.get("level") == "ERROR"
    return Span(
        first(raw, "traceId", "trace_id"),
        raw["id"],
        first(raw, "parentObservationId", "parent_observation_id"),
        seconds(first(raw, "startTime", "start_time")),
        attributes,
        error=str(first(raw, "statusMessage", "status_message") or "failed") if failed else None,
        format="langfuse",
    )


def langfuse_score(raw: Json) -> Span:
    if not first(raw, "traceId", "trace_id"):
        raise Unreadable("unpaired", "it scores a session or a run, not a trace")
    kind, text = first(raw, "dataType", "data_type"), first(raw, "stringValue", "string_value")
    if kind == "CORRECTION":
        event = evaluation("correction", first(raw, "longStringValue") or text, expected=True)
    else:
        value = text if kind in ("CATEGORICAL", "TEXT") and text else raw.get("value")
        event = evaluation(raw["name"], value, raw.get("comment"))
    span = first(raw, "observationId", "observation_id") or ""
    return Span(first(raw, "traceId", "trace_id"), span, events=[event], format="langfuse")
