"""The table of row layouts other than the standard ones. Add a new log format here.

The standard layouts are a list of `messages`, and a `prompt` or `request` with a `completion` or
`response`. A format's `convert` rewrites `row.values` into one of them. Names in `row.values` are
in lower case. Fields that `convert` does not `take` are kept as labels.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from stemloop.chat.message_formats import decode_json
from stemloop.errors import Unreadable
from stemloop.formats.fields import Fields
from stemloop.records import Json

PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
PYTHON_TYPES |= {"dict": "object"} | dict.fromkeys(("list", "tuple", "set"), "array")


class RowFormat(NamedTuple):
    matches: Callable[[Fields], bool]  # runs on every row, so keep it cheap
    convert: Callable[[Fields], None]  # raises `Unreadable` for a row that it can't convert


def _has_bedrock_body(row: Fields, side: str) -> bool:
    return isinstance(outer := row.values.get(side), dict) and f"{side}ContentType" in outer


def _is_bedrock(row: Fields) -> bool:
    return _has_bedrock_body(row, "input") or _has_bedrock_body(row, "output")


def _convert_bedrock(row: Fields) -> None:
    """Bedrock's invocation log nests the request and the response one level down."""
    for side, name in (("input", "request"), ("output", "response")):
        if _has_bedrock_body(row, side):
            if (body := row.take(side).get(f"{side}BodyJson")) is None:
                cause = f"Bedrock stored its {side} elsewhere, at {side}BodyS3Path, or not at all"
                raise Unreadable("no_content", cause)
            row.values[name] = body
            del row.values[side]
    for name, alias in (("id", "requestid"), ("model", "modelid"), ("error", "errorcode")):
        if alias in row.values:
            row.values.setdefault(name, row.values[alias])


def _is_xlam(row: Fields) -> bool:
    return "query" in row.values and "answers" in row.values and "tools" in row.values


def _convert_xlam(row: Fields) -> None:
    """In the xLAM data set, `answers` are tool calls, and parameters have Python's type names."""
    calls = decode_json(row.take("answers"), "answers")
    row.reply = [{"role": "assistant", "content": "", "tool_calls": calls}]
    row.values["tools"] = [_xlam_tool(tool) for tool in decode_json(row.get("tools"), "tools")]


def _xlam_tool(tool: Json) -> Json:
    parameters = tool.get("parameters") or {}
    if "function" in tool or not all(isinstance(spec, dict) for spec in parameters.values()):
        return tool
    properties, required = {}, []
    for name, spec in parameters.items():
        kind = str(spec.get("type")).lower()
        json_type = PYTHON_TYPES.get(re.split(r"\W", kind)[0])
        rest = {key: value for key, value in spec.items() if key != "type" and value is not None}
        properties[name] = ({"type": json_type} if json_type else {}) | rest
        if "optional" not in kind and "default" not in rest:
            required.append(name)
    return tool | {"parameters": {"type": "object", "properties": properties, "required": required}}


# The first that matches is used.
ROW_FORMATS = [
    RowFormat(_is_bedrock, _convert_bedrock),
    RowFormat(_is_xlam, _convert_xlam),
]


def find_row_format(row: Fields) -> RowFormat | None:
    for row_format in ROW_FORMATS:
        if row_format.matches(row):
            return row_format
    return None
