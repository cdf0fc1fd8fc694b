"""What all parsers share: their result, strict JSON, and taking calls out of a text."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stemloop.chat.json_text import is_deeper
from stemloop.records import Json

MAX_CALL_DEPTH = 32
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
STRING = r'"(?:[^"\\]++|\\.)*+"'


@dataclass(frozen=True)
class ParsedReply:
    """A reply's text and tool calls. Malformed calls stay in the text, and `broken` counts them."""

    content: str
    calls: list[Json] = field(default_factory=list)
    broken: int = 0


ToolParser = Callable[[str, list[Json]], ParsedReply]


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def parse_json(text: str) -> Any:
    value = json.loads(text, parse_constant=_reject_constant)
    json.dumps(value, allow_nan=False)  # 1e999 reads as infinity
    if is_deeper(value, MAX_CALL_DEPTH):
        raise ValueError("nested too deeply")
    return value


def check_call(value: Any) -> Json:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return {"name": value["name"], "arguments": arguments}


def extract(text: str, pattern: str, read: Callable[[str], list[Json]]) -> ParsedReply:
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


def inside(block: str, closing: str) -> str:
    if not block.endswith(closing):
        raise ValueError("the call is not closed")
    return block.removesuffix(closing)


def between(opening: str, closing: str, string: str = STRING, quotes: str = '"') -> str:
    """The pattern for a call between two tags. Its group has the call and the closing tag.

    A tag inside a `string` is text. A malformed call runs to the first closing tag, or the end.
    """
    start, end = re.escape(opening), re.escape(closing)
    return rf"{start}((?:[^{quotes}<\\]++|{string})*+{end}|.*?{end}|.*)"
