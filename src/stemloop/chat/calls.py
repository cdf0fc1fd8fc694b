"""Reading tool calls out of a reply, in the ways that model families write them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stemloop.chat.messages import split_reasoning
from stemloop.records import Json

MAX_CALL_DEPTH = 32


@dataclass(frozen=True)
class Parsed:
    """A reply's text and calls. Calls that can't be read stay in the text, and are counted."""

    content: str
    calls: list[Json] = field(default_factory=list)
    broken: int = 0


Dialect = Callable[[str, list[Json]], Parsed]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _json(text: str) -> Any:
    value = json.loads(text, parse_constant=_refuse)
    json.dumps(value, allow_nan=False)  # 1e999 reads as infinity
    if depth(value) > MAX_CALL_DEPTH:
        raise ValueError("nested too deeply")
    return value


def depth(value: Any) -> int:
    levels, level = 0, [value]
    while level := [x for x in level if isinstance(x, dict | list)]:
        levels += 1
        level = [y for x in level for y in (x.values() if isinstance(x, dict) else x)]
    return levels


def _call(value: Any) -> Json:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = _json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return {"name": value["name"], "arguments": arguments}


def _extract(text: str, pattern: str, read: Callable[[str], list[Json]]) -> Parsed:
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
    return Parsed(content.rstrip() if calls else content, calls, broken)


# An unclosed tag takes the rest of the text, and is then a broken call.
TAGGED = r"<tool_call>(.*?</tool_call>|.*)"


def _inside(block: str) -> str:
    if not block.endswith("</tool_call>"):
        raise ValueError("the call is not closed")
    return block.removesuffix("</tool_call>")


def hermes(text: str, tools: list[Json]) -> Parsed:
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>: Qwen, and the built-in format."""
    return _extract(text, TAGGED, lambda block: [_call(_json(_inside(block)))])


def qwen_xml(text: str, tools: list[Json]) -> Parsed:
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>: Qwen3-Coder."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}

    def read(block: str) -> list[Json]:
        found = re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", _inside(block), re.DOTALL)
        if not found:
            raise ValueError("no function")
        types = schemas.get(found[1], {}).get("properties") or {}
        pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", found[2], re.DOTALL)
        return [{"name": found[1], "arguments": {k: _typed(v, types.get(k)) for k, v in pairs}}]

    return _extract(text, TAGGED, read)


def _typed(text: str, schema: Any) -> Any:
    """This format has no quotes, so only the schema tells "7" from 7."""
    if isinstance(schema, dict) and "string" in (schema.get("type") or ""):
        return text
    try:
        return _json({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def llama(text: str, tools: list[Json]) -> Parsed:
    """The whole reply is {"name": ..., "parameters": ...}: Llama 3."""
    pattern = r'^\s*(?:<\|python_tag\|>)?\s*(\{(?=.*"(?:parameters|arguments)").*|\{\s*"name".*)'
    return _extract(text, pattern, lambda block: [_call(_json(block))])


def mistral(text: str, tools: list[Json]) -> Parsed:
    """[TOOL_CALLS][{...}, ...], or [TOOL_CALLS]name[ARGS]{...} for each call."""

    def read(block: str) -> list[Json]:
        if named := re.fullmatch(r"\s*([^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", block, re.DOTALL):
            return [_call({"name": named[1], "arguments": named[2]})]
        listed = _json(block)
        if not isinstance(listed, list) or not listed:
            raise ValueError("not a list of calls")
        return [_call(call) for call in listed]

    return _extract(text, r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", read)


DIALECTS: tuple[Dialect, ...] = (hermes, qwen_xml, mistral, llama)


def any_dialect(text: str, tools: list[Json]) -> Parsed:
    """For saved text from a model that we don't have."""
    readings = [dialect(text, tools) for dialect in DIALECTS]
    return max(readings, key=lambda parsed: (len(parsed.calls), parsed.broken))


def parse_reply(text: str, tools: list[Json], dialect: Dialect) -> Parsed:
    """A call that the model only thinks about is not a call."""
    if not tools:
        return Parsed(text)
    reasoning, answer = split_reasoning(text)
    parsed = dialect(answer, tools)
    return Parsed(reasoning + parsed.content, parsed.calls, parsed.broken)
