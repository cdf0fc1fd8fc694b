"""The habits of public data sets: preference pairs, xLAM, Hermes' tags, and media in a column."""

import re
from typing import Any

from stemloop.chat.message_formats import as_text, decode_json, is_message, parse_if_json
from stemloop.chat.messages import call_message, clean_messages
from stemloop.chat.tool_parsers import parse_hermes
from stemloop.errors import Unreadable
from stemloop.formats.fields import CHAT_FIELDS, CHOSEN_FIELDS, INPUT_FIELDS, Fields
from stemloop.records import Json

REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
MEDIA = ("images", "image", "image_url", "audios", "audio", "videos", "video")
PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
PYTHON_TYPES |= {"dict": "object"} | dict.fromkeys(("list", "tuple", "set"), "array")
# How Toucan's system messages open when they hold only another model's rendering of the tools.
TOOL_LISTINGS = ("<|im_system|>tool_declare", "# Tools\n", "<|start|>")
HERMES_LISTING = re.compile(r"\s*You are [^.]{0,40}function calling AI.*<tools>", re.DOTALL)
_PLACEHOLDER = re.compile(r"<(image|audio|video)>")
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|m4a|mov)\b|^data:")
_RESULT = re.compile(r"(?s)\s*<tool_response>\n?(.*?)\n?</tool_response>\s*(?=<tool_response>|\Z)")


def read_preference(row: Fields) -> Json | None:
    """Make the chosen side the row's reply, and return the rejected message."""
    if not isinstance(row.get(*REJECTED), str | list | dict):
        return None
    if str(row.get(*REJECTED)).lower() in ("true", "false"):  # a flag in a table
        return None
    rejected = _side_messages(row.take(*REJECTED))
    if (
        given := row.take(*CHOSEN_FIELDS)
    ) is None:  # ms-swift: the conversation ends with the chosen
        return rejected[-1] if row.get(*CHAT_FIELDS) else None
    chosen = _side_messages(given)
    if chosen[0]["role"] != "assistant":  # both sides repeat the prompt
        pairs = enumerate(zip(chosen, rejected, strict=False))
        cut = next((i for i, (good, bad) in pairs if good != bad), len(chosen) - 1)
        if not cut or chosen[cut]["role"] != "assistant":
            raise Unreadable("bad_message", "the two sides of this preference pair ask differently")
        row.take(*INPUT_FIELDS)
        row.given[row.name(*CHAT_FIELDS) or "messages"] = chosen[:cut]
        chosen, rejected = chosen[cut:], rejected[cut:] or rejected
    elif row.get(*CHAT_FIELDS, *INPUT_FIELDS) is None:
        raise Unreadable("no_prompt", "this preference pair has no prompt; give it as `prompt`")
    row.reply = chosen
    return next((m for m in rejected if m["role"] == "assistant"), None)


def _side_messages(value: Any) -> list[Json]:
    spelt = parse_if_json(value)
    raws = spelt if isinstance(spelt, list) else [spelt]
    is_chat = raws and all(map(is_message, raws))
    return clean_messages(raws if is_chat else [{"role": "assistant", "content": as_text(value)}])


def read_xlam(row: Fields) -> None:
    """Its `answers` are calls, and its tools list their parameters with Python's types."""
    if not {"query", "answers", "tools"} <= row.given.keys():
        return
    calls = decode_json(row.take("answers"), "answers")
    row.reply = [{"role": "assistant", "content": "", "tool_calls": calls}]
    row.given["tools"] = [_xlam_tool(tool) for tool in decode_json(row.get("tools"), "tools")]


def _xlam_tool(tool: Json) -> Json:
    listed = tool.get("parameters") or {}
    if "function" in tool or not all(isinstance(own, dict) for own in listed.values()):
        return tool
    properties, required = {}, []
    for name, own in listed.items():
        kind = str(own.get("type")).lower()
        known = PYTHON_TYPES.get(re.split(r"\W", kind)[0])
        rest = {key: value for key, value in own.items() if key != "type" and value is not None}
        properties[name] = ({"type": known} if known else {}) | rest
        if "optional" not in kind and "default" not in rest:
            required.append(name)
    return tool | {"parameters": {"type": "object", "properties": properties, "required": required}}


def parse_hermes_tags(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Calls and results that a row spells in Hermes' tags, which a chat template adds itself."""
    if not any("<tool_" in message["content"] for message in messages):
        return messages
    found: list[Json] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] == "assistant" and "tool_calls" not in message:
            answered = following and (following["role"] == "tool" or _tagged_results(following))
            parsed = parse_hermes(message["content"], tools)
            if parsed.calls and not parsed.broken and (tools or answered):
                message = message | call_message(parsed.content, parsed.calls)
        awaited = found and ("tool_calls" in found[-1] or found[-1]["role"] == "tool")
        if awaited and (results := _tagged_results(message)):
            found += [message | {"role": "tool", "content": text} for text in results]
        else:
            found.append(message)
    return found


def _tagged_results(message: Json) -> list[str]:
    text, found, at = message["content"], [], 0
    while message["role"] in ("tool", "user") and (match := _RESULT.match(text, at)):
        found.append(match[1])
        at = match.end()
    return found if at == len(text) else []


def without_tool_listing(row: Fields, messages: list[Json], tools: list[Json]) -> list[Json]:
    """The chat template lists a row's tools, so a system message that only does so is left out."""
    if tools and len(messages) > 1 and messages[0]["role"] == "system":
        text = messages[0]["content"]
        is_toucan = row.name("available_tools") and text.lstrip().startswith(TOOL_LISTINGS)
        if is_toucan or HERMES_LISTING.match(text):
            return messages[1:]
    return messages


def refuse_media(row: Fields, messages: list[Json], answered: bool) -> None:
    """A model would learn to describe what it never saw. A task's tools may open the file."""
    for name in MEDIA:
        if not (value := row.given.get(name)) or value == "[]":
            continue
        head = value[0] if isinstance(value, list) else value
        is_media = not isinstance(head, str) or _MEDIA_FILE.search(head[:2000].lower())
        if (answered and is_media) or any(_PLACEHOLDER.search(m["content"]) for m in messages):
            cause = f"content must be text, but the row has {name}"
            raise Unreadable("not_text", f"{cause}; images and audio are not supported")
