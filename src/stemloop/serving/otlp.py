"""Reading the body of `POST /v1/traces`, within a limit."""

from typing import Any

from stemloop.errors import require
from stemloop.formats.otlp import parse_export
from stemloop.records import Json
from stemloop.serving.openai_errors import Problem

MOST_OBJECTS = 1_000_000


def read_export(body: bytes, content_type: str) -> Json:
    """Raises ValueError. An empty protobuf message is two bytes, and far larger once converted."""
    if "protobuf" in content_type.lower() and len(body) > 2 * MOST_OBJECTS:
        proto = require("opentelemetry.proto.trace.v1.trace_pb2", "data", "reading OTLP protobuf")
        from google.protobuf.message import DecodeError

        try:
            _check_objects(proto.TracesData.FromString(body))
        except DecodeError as error:
            raise ValueError("not valid protobuf") from error
    return parse_export(body, content_type)


def _check_objects(export: Any) -> None:
    count, unread = 0, [export]
    while unread:
        for field, value in unread.pop().ListFields():
            if field.message_type:
                children = [value] if hasattr(value, "ListFields") else value
                if (count := count + len(children)) > MOST_OBJECTS:
                    cause = f"the export has over {MOST_OBJECTS:,} objects, the limit"
                    raise Problem(413, f"{cause}; send smaller batches", "body_too_large")
                unread += children
