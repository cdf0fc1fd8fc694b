"""Parsing OTLP, OpenTelemetry's wire format, from JSON or protobuf."""

import base64
import io
import re
from collections.abc import Iterator
from typing import Any

from stemloop.chat.json_text import loads
from stemloop.errors import first_line, require
from stemloop.formats.json_stream import MAX_RECORD_CHARS, Record
from stemloop.records import Json

# The keys of resources, scopes and items: in current OTLP, before 1.0, and in Tempo's exports.
RESOURCES = ("resourceSpans", "batches", "resourceLogs")
SCOPES = ("scopeSpans", "instrumentationLibrarySpans", "scopeLogs")
ITEMS = ("spans", "logRecords")

_HEX = re.compile(r"[0-9a-fA-F]{16}(?:[0-9a-fA-F]{16})?")


def parse_export(body: bytes, content_type: str) -> Json:
    """Parse the body of an OTLP/HTTP request into OTLP JSON, or raise ValueError."""
    kind = content_type.partition(";")[0].strip().lower()
    if kind in ("application/x-protobuf", "application/protobuf"):
        export = from_protobuf(body)
    elif kind == "application/json":
        try:
            export = loads(body)
        except ValueError as error:
            raise ValueError(f"not valid JSON: {first_line(error)}") from None
    else:
        raise ValueError("the content type must be application/x-protobuf or application/json")
    if export == {}:  # an empty export, in either encoding
        return {"resourceSpans": []}
    if not isinstance(export, dict) or not isinstance(export.get("resourceSpans"), list):
        raise ValueError("not an OTLP export: it has no resourceSpans")
    for span in export_items(export):
        if not span.get("traceId") or not span.get("spanId"):
            raise ValueError("not an OTLP export: a span has no traceId or no spanId")
        for holder in (span, *_objects(span, ("links",))):
            for key in ("traceId", "spanId", "parentSpanId"):
                if holder.get(key):
                    holder[key] = hex_id(holder[key])
    return export


def from_protobuf(body: bytes) -> Json:
    """Parse an export of spans or, failing that, of logs. Its ids are in base64."""
    purpose, home = "reading OTLP protobuf", "opentelemetry.proto"
    kinds = (
        require(f"{home}.trace.v1.trace_pb2", "data", purpose).TracesData,
        require(f"{home}.logs.v1.logs_pb2", "data", purpose).LogsData,
    )
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import DecodeError

    for kind in kinds:
        try:
            export = MessageToDict(kind.FromString(body), use_integers_for_enums=True)
        except DecodeError:
            continue
        # An export of logs also parses as spans, but those have no ids.
        spans = export_items(export) if "resourceSpans" in export else ()
        if (export or not body) and all("traceId" in span for span in spans):
            return export
    raise ValueError("not an OTLP export: not valid protobuf")


def is_protobuf(head: bytes) -> bool:
    """Whether a file starts like OTLP protobuf: bare, or length-prefixed as by the Collector."""
    bare = head[:1] == b"\n" and head[1:2] != b"\0"
    framed = head[:1] < b"\x08" and head[4:5] == b"\n"
    return (bare or framed) and b"\x12" in head[:1024]


def read_protobuf_records(stream: io.BufferedReader, name: str) -> Iterator[Record]:
    """Stream a protobuf file one resource at a time, using the length before each."""
    number = 0
    while head := stream.read(1):
        number += 1
        where = f"{name}, item {number}"
        if head == b"\n":
            while len(head) < 6 and (byte := stream.read(1)):
                head += byte
                if byte < b"\x80":
                    break
            size = sum((byte & 127) << 7 * i for i, byte in enumerate(head[1:]))
        else:
            size, head = int.from_bytes(head + stream.read(3)), b""
        if size > MAX_RECORD_CHARS or len(body := stream.read(size)) < size:
            yield Record(where, error="not valid protobuf from here on: cut short or too large")
            return
        try:
            yield Record(where, from_protobuf(head + body))
        except ValueError as error:
            yield Record(where, error=str(error), text=base64.b64encode(head + body).decode())


def hex_id(value: Any) -> str:
    """Normalize an id to hex. Protobuf's own JSON, Tempo and MLflow write base64."""
    if isinstance(value, str) and _HEX.fullmatch(value):
        return value.lower()
    try:
        if len(raw := base64.b64decode(value, validate=True)) in (8, 16):
            return raw.hex()
    except (ValueError, TypeError):
        pass
    raise ValueError(f"not an OTLP id: {value!r:.40}")


def export_items(export: Json) -> Iterator[Json]:
    """The spans or log records of an export."""
    for resource in _objects(export, RESOURCES):
        for scope in _objects(resource, SCOPES):
            yield from _objects(scope, ITEMS)


def _objects(holder: Json, keys: tuple[str, ...]) -> Iterator[Json]:
    for key in keys:
        if found := holder.get(key):
            if not isinstance(found, list) or not all(isinstance(x, dict) for x in found):
                raise ValueError(f"not an OTLP export: {key} must be a list of objects")
            yield from found
