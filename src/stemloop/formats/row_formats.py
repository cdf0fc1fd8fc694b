"""Rows that are not in a standard layout. Add a new log format to `ROW_FORMATS`.

The standard layouts are a list of `messages`, and a `prompt` or `request` with a `completion` or
`response`. A format's `convert` rewrites `row.values` into one of them. Names in `row.values` are
in lower case. Fields that `convert` does not `take` are kept as labels.

Preference pairs, Hermes tool tags and media columns may occur in any layout, so they have functions
of their own after the table.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from stemloop.chat.message_formats import as_text, decode_json, is_message, parse_if_json
from stemloop.chat.messages import call_message, clean_messages
from stemloop.chat.tool_parsers import parse_hermes
from stemloop.errors import Unreadable
from stemloop.formats.fields import CHAT_FIELDS, CHOSEN_FIELDS, INPUT_FIELDS, Fields
from stemloop.records import Json

PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
PYTHON_TYPES |= {"dict": "object"} | dict.fromkeys(("list", "tuple", "set"), "array")
REJECTED_FIELDS = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
MEDIA_FIELDS = ("images", "image", "image_url", "audios", "audio", "videos", "video")
# In the Toucan data set, a system message that starts like this only lists the tools.
TOOL_LISTINGS = ("<|im_system|>tool_declare", "# Tools\n", "<|start|>")
HERMES_LISTING = re.compile(r"\s*You are [^.]{0,40}function calling AI.*<tools>", re.DOTALL)
_PLACEHOLDER = re.compile(r"<(image|audio|video)>")
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|m4a|mov)\b|^data:")
_RESULT = re.compile(r"(?s)\s*<tool_response>\n?(.*?)\n?</tool_response>\s*(?=<tool_response>|\Z)")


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
ROW_FORMATS = [RowFormat(_is_bedrock, _convert_bedrock), RowFormat(_is_xlam, _convert_xlam)]


def find_row_format(row: Fields) -> RowFormat | None:
    for row_format in ROW_FORMATS:
        if row_format.matches(row):
            return row_format
    return None


def read_preference(row: Fields) -> Json | None:
    """For a preference pair, set `row.reply` to the chosen side and return the rejected message."""
    if not isinstance(row.get(*REJECTED_FIELDS), str | list | dict):
        return None
    if str(row.get(*REJECTED_FIELDS)).lower() in ("true", "false"):  # a flag in a table
        return None
    rejected = _side_messages(row.take(*REJECTED_FIELDS))
    if (given := row.take(*CHOSEN_FIELDS)) is None:  # in ms-swift, the chosen ends the conversation
        return rejected[-1] if row.get(*CHAT_FIELDS) else None
    chosen = _side_messages(given)
    if chosen[0]["role"] != "assistant":  # both sides repeat the prompt
        pairs = enumerate(zip(chosen, rejected, strict=False))
        cut = next((i for i, (good, bad) in pairs if good != bad), len(chosen) - 1)
        if not cut or chosen[cut]["role"] != "assistant":
            raise Unreadable("bad_message", "the two sides of this pair have different prompts")
        row.take(*INPUT_FIELDS)
        row.values[row.name(*CHAT_FIELDS) or "messages"] = chosen[:cut]
        chosen, rejected = chosen[cut:], rejected[cut:] or rejected
    elif row.get(*CHAT_FIELDS, *INPUT_FIELDS) is None:
        raise Unreadable("no_prompt", "this preference pair has no prompt; give it as `prompt`")
    row.reply = chosen
    return next((m for m in rejected if m["role"] == "assistant"), None)


def _side_messages(value: Any) -> list[Json]:
    parsed = parse_if_json(value)
    raws = parsed if isinstance(parsed, list) else [parsed]
    is_chat = raws and all(map(is_message, raws))
    return clean_messages(raws if is_chat else [{"role": "assistant", "content": as_text(value)}])


def _parse_hermes_tags(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Turn <tool_call> and <tool_response> text into messages. The chat template adds its own."""
    if not any("<tool_" in message["content"] for message in messages):
        return messages
    converted: list[Json] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] == "assistant" and "tool_calls" not in message:
            answered = following and (following["role"] == "tool" or _tagged_results(following))
            parsed = parse_hermes(message["content"], tools)
            if parsed.calls and not parsed.broken and (tools or answered):
                message = message | call_message(parsed.content, parsed.calls)
        last = converted[-1] if converted else {}
        expects_result = "tool_calls" in last or last.get("role") == "tool"
        if expects_result and (results := _tagged_results(message)):
            converted += [message | {"role": "tool", "content": text} for text in results]
        else:
            converted.append(message)
    return converted


def _tagged_results(message: Json) -> list[str]:
    text, found, at = message["content"], [], 0
    while message["role"] in ("tool", "user") and (match := _RESULT.match(text, at)):
        found.append(match[1])
        at = match.end()
    return found if at == len(text) else []


def convert_tool_markup(row: Fields, messages: list[Json], tools: list[Json]) -> list[Json]:
    """Drop a system message that only lists tools, as the chat template does, and parse tags."""
    if tools and len(messages) > 1 and messages[0]["role"] == "system":
        text = messages[0]["content"]
        is_toucan = row.name("available_tools") and text.lstrip().startswith(TOOL_LISTINGS)
        if is_toucan or HERMES_LISTING.match(text):
            messages = messages[1:]
    return _parse_hermes_tags(messages, tools)


def refuse_media(row: Fields, messages: list[Json], answered: bool) -> None:
    """Refuse images and audio, or the model would learn to describe what it never saw.

    A row with no reply may name a file, since the task's tools may open it.
    """
    for name in MEDIA_FIELDS:
        if not (value := row.values.get(name)) or value == "[]":
            continue
        head = value[0] if isinstance(value, list) else value
        is_media = not isinstance(head, str) or _MEDIA_FILE.search(head[:2000].lower())
        if (answered and is_media) or any(_PLACEHOLDER.search(m["content"]) for m in messages):
            cause = f"content must be text, but the row has {name}"
            raise Unreadable("not_text", f"{cause}; images and audio are not supported")
