"""Reading Langfuse's traces, observations and scores as spans."""

from collections.abc import Iterator

from stemloop.chat.message_formats import first_value
from stemloop.data.ingest.spans.exports import parse_object
from stemloop.data.ingest.spans.span import Span
from stemloop.errors import Unreadable
from stemloop.formats.feedback import evaluation_event
from stemloop.formats.times import parse_time
from stemloop.records import Json


def trace_spans(record: Json) -> Iterator[Span]:
    """Read a trace, whose observations and scores are inside it or next to it."""
    trace = record.get("trace") or record
    name = trace["id"]
    observations = record.get("observations") or trace.get("observations") or ()
    for observation in observations:
        if isinstance(observation, dict):  # a list of traces gives only their ids
            yield observation_span({"traceId": name} | observation)
    trace_io = {f"langfuse.trace.{side}": trace.get(side) for side in ("input", "output")}
    yield Span(name, "", attributes=_session_and_user(trace) | trace_io, format="langfuse")
    scores = record.get("scores") or trace.get("scores") or []
    for score in [*scores, *(record.get("corrections") or trace.get("corrections") or ())]:
        if isinstance(score, dict):
            yield score_span(score, name)


def _session_and_user(raw: Json) -> Json:
    return {
        "session.id": first_value(raw, "sessionId", "session_id"),
        "user.id": first_value(raw, "userId", "user_id"),
    }


def is_observation(raw: Json) -> bool:
    has_trace = "traceId" in raw or "trace_id" in raw
    return has_trace and "type" in raw and ("startTime" in raw or "start_time" in raw)


def observation_span(raw: Json) -> Span:
    metadata = parse_object(raw.get("metadata"))
    # Its OpenAI wrapper keeps some of a request's parameters among the metadata.
    parameters = {key: metadata.get(key) for key in ("tools", "tool_choice", "response_format")}
    parameters |= parse_object(first_value(raw, "modelParameters", "model_parameters"))
    usage = first_value(raw, "usageDetails", "usage_details", "usage")
    attributes = parse_object(metadata.get("attributes")) | {
        "langfuse.observation.model.parameters": parameters,
        "langfuse.observation.type": raw.get("type"),
        "langfuse.observation.input": raw.get("input"),
        "langfuse.observation.output": raw.get("output"),
        "langfuse.observation.model.name": first_value(raw, "model", "provided_model_name"),
        "langfuse.observation.usage_details": usage,
        "span.name": raw.get("name"),
    }
    message = first_value(raw, "statusMessage", "status_message")
    if not (trace := first_value(raw, "traceId", "trace_id")):
        raise Unreadable("unpaired", "the observation names no trace")
    return Span(
        trace,
        raw["id"],
        first_value(raw, "parentObservationId", "parent_observation_id"),
        parse_time(first_value(raw, "startTime", "start_time")),
        attributes | {key: value for key, value in _session_and_user(raw).items() if value},
        error=str(message or "failed") if raw.get("level") == "ERROR" else None,
        format="langfuse",
        end=parse_time(first_value(raw, "endTime", "end_time")),
    )


def is_score(raw: Json) -> bool:
    markers = ("traceId", "trace_id", "dataType", "data_type")
    return "value" in raw and "name" in raw and not raw.keys().isdisjoint(markers)


def score_span(raw: Json, within: str | None = None) -> Span:
    """`within` is the trace that the score was listed in, if any."""
    trace, span = _subject(raw, within)
    kind = first_value(raw, "dataType", "data_type")
    # Before version 3 of the API, `value` was always a number, and text had its own field.
    text = first_value(raw, "longStringValue", "long_string_value", "stringValue", "string_value")
    value = text if text and kind in ("CATEGORICAL", "TEXT", "CORRECTION") else raw.get("value")
    if kind == "CORRECTION":
        time = parse_time(first_value(raw, "updatedAt", "updated_at", "timestamp"))
        comment = raw.get("comment")
        event = evaluation_event("correction", value or None, comment, expected=True, time=time)
    else:
        event = evaluation_event(raw["name"], value, raw.get("comment"))
    return Span(trace, span, events=[event], format="langfuse")


def _subject(raw: Json, within: str | None) -> tuple[str, str]:
    """The ids of the trace and of the observation that a score is about."""
    subject = parse_object(raw.get("subject"))
    kind = subject.get("kind")
    if kind == "trace":
        return subject["id"], ""
    if kind not in (None, "observation"):
        raise Unreadable("unpaired", f"it scores a whole {kind}, not a trace or an observation")
    if not (trace := first_value(raw | subject, "traceId", "trace_id") or within):
        raise Unreadable("unpaired", "the score names no trace; list scores with their subject")
    return trace, subject.get("id") or first_value(raw, "observationId", "observation_id") or ""
