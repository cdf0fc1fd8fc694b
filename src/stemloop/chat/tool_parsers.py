"""Reading tool calls out of a reply, in the ways that model families write them.

Models loop, so every pattern here takes time in proportion to the reply's length.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stemloop.chat.json_text import is_deeper
from stemloop.chat.messages import split_reasoning
from stemloop.chat.xml_parameters import allowed_types, read_parameters
from stemloop.records import Json

MAX_CALL_DEPTH = 32


@dataclass(frozen=True)
class ParsedReply:
    """A reply's text and calls. Calls that can't be read stay in the text, and are counted."""

    content: str
    calls: list[Json] = field(default_factory=list)
    broken: int = 0


ToolParser = Callable[[str, list[Json]], ParsedReply]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _json(text: str) -> Any:
    value = json.loads(text, parse_constant=_refuse)
    json.dumps(value, allow_nan=False)  # 1e999 reads as infinity
    if is_deeper(value, MAX_CALL_DEPTH):
        raise ValueError("nested too deeply")
    return value


def _call(value: Any) -> Json:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = _json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return {"name": value["name"], "arguments": arguments}


def _extract(text: str, pattern: str, read: Callable[[str], list[Json]]) -> ParsedReply:
    calls: list[Json] = []
    broken = 0

    def take(match: re.Match[str]) -> str:
        nonlocal broken
        try:
            calls.extend(read(match[1]))
        except (ValueError, RecursionError):
            broken += 1
            return match[0]
        return ""

    content = re.sub(pattern, take, text, flags=re.DOTALL)
    return ParsedReply(content.rstrip() if calls else content, calls, broken)


_STRING = r'"(?:[^"\\]++|\\.)*+"'
# A tag inside a JSON string is text. A broken call ends at the first closing tag, or with the text.
_HERMES = rf'<tool_call>((?:[^"<\\]++|{_STRING})*+</tool_call>|.*?</tool_call>|.*)'
# Values have no quotes here, so a call runs to the last end that precedes the next call.
_XML = (
    r"<tool_call>((?=\s*+<function=).*?</tool_call>"
    r"(?:(?:(?!<tool_call>\s*+<function=).)*?</function>\s*+</tool_call>)*+|.*?</tool_call>|.*)"
)
_MISTRAL = (
    rf'\[TOOL_CALLS\]((?:[^"\[\\]++|\[(?!TOOL_CALLS\])|{_STRING})*+|.*?)(?=\[TOOL_CALLS\]|\Z)'
)
_LLAMA = r'^\s*+(?:<\|python_tag\|>)?\s*+(\{(?=.*"(?:parameters|arguments)").*|\{\s*+"name".*)'
_BETWEEN_CALLS = re.compile(r"(?:[\s;,]|<\|python_tag\|>)*+")
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    str: set(),
}


def _inside(block: str) -> str:
    if not block.endswith("</tool_call>"):
        raise ValueError("the call is not closed")
    return block.removesuffix("</tool_call>")


def parse_hermes(text: str, tools: list[Json]) -> ParsedReply:
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>: Qwen, and the built-in format."""
    return _extract(text, _HERMES, lambda block: [_call(_json(_inside(block)))])


def parse_qwen_xml(text: str, tools: list[Json]) -> ParsedReply:
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>: Qwen3-Coder."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}

    def read(block: str) -> list[Json]:
        found = re.fullmatch(r"<function=([^>]+)>(.*)</function>", _inside(block).strip(), re.S)
        if not found:
            raise ValueError("no function")
        schema = schemas.get(found[1], {})
        fields = schema.get("properties") or {}
        arguments = {
            name: _typed(value, allowed_types(fields.get(name), schema))
            for name, value in read_parameters(found[2], fields).items()
        }
        return [{"name": found[1], "arguments": arguments}]

    return _extract(text, _XML, read)


def _typed(text: str, allowed: set[str]) -> Any:
    """This format has no quotes, so only the schema tells "7" from 7."""
    try:
        value = _json({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text
    return text if "string" in allowed and allowed.isdisjoint(_JSON_TYPES[type(value)]) else value


def parse_llama(text: str, tools: list[Json]) -> ParsedReply:
    """The whole reply is {"name": ..., "parameters": ...}, or several joined by ";": Llama 3."""

    def read(block: str) -> list[Json]:
        calls, start = [], 0
        while start < len(block):
            end = json.JSONDecoder().raw_decode(block, start)[1]
            calls.append(_call(_json(block[start:end])))
            gap = _BETWEEN_CALLS.match(block, end)
            start = gap.end() if gap else end
        return calls

    return _extract(text, _LLAMA, read)


def parse_mistral(text: str, tools: list[Json]) -> ParsedReply:
    """[TOOL_CALLS][{...}, ...], or [TOOL_CALLS]name[ARGS]{...} for each call."""

    def read(block: str) -> list[Json]:
        if named := re.fullmatch(r"\s*([^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", block, re.DOTALL):
            return [_call({"name": named[1], "arguments": named[2]})]
        listed = _json(block)
        if not isinstance(listed, list) or not listed:
            raise ValueError("not a list of calls")
        return [_call(call) for call in listed]

    return _extract(text, _MISTRAL, read)


TOOL_PARSERS: tuple[ToolParser, ...] = (parse_hermes, parse_qwen_xml, parse_mistral, parse_llama)


def parse_any_format(text: str, tools: list[Json]) -> ParsedReply:
    """For saved text from a model that we don't have."""
    readings = [dialect(text, tools) for dialect in TOOL_PARSERS]
    if sound := [parsed for parsed in readings if parsed.calls]:
        return max(sound, key=lambda parsed: (len(parsed.calls), -parsed.broken))
    return max(readings, key=lambda parsed: parsed.broken)


def parse_reply(text: str, tools: list[Json], dialect: ToolParser) -> ParsedReply:
    """A call that the model only thinks about is not a call."""
    if not tools:
        return ParsedReply(text)
    reasoning, answer = split_reasoning(text)
    if reasoning and not reasoning.lstrip().startswith("<think>"):
        whole = dialect(text, tools)
        if whole.calls and "</think>" not in whole.content:  # the tag was part of an argument
            return whole
    parsed = dialect(answer, tools)
    return ParsedReply(reasoning + parsed.content, parsed.calls, parsed.broken)
