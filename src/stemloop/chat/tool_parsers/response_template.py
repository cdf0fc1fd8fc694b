"""Any other syntax, read by transformers if the tokenizer has a `response_template`."""

import json
from typing import Any

from stemloop.chat.tool_parsers.base import ParsedReply
from stemloop.records import Json


def parse_by_response_template(tokenizer: Any, text: str, tools: list[Json]) -> ParsedReply:
    if not getattr(tokenizer, "response_template", None):
        return ParsedReply(text)
    try:
        message = tokenizer.parse_response(text, prefix="", tools=tools)
        found = [call["function"] for call in message.get("tool_calls") or []]
        calls = [{"name": str(c["name"]), "arguments": dict(c["arguments"])} for c in found]
        json.dumps(calls, allow_nan=False)
    except (ValueError, KeyError, TypeError, RecursionError):
        return ParsedReply(text, broken=1)
    return ParsedReply(message.get("content") or "", calls) if calls else ParsedReply(text)
