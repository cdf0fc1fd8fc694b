"""Messages to and from an OpenAI-compatible endpoint."""

import json
import re
from typing import Any

from stemloop.chat.tool_parsers import ParsedReply, parse_hermes
from stemloop.records import Json
from stemloop.utils.files import to_json

# Finish reasons that mean that the provider withheld or broke off the reply. After OpenAI's and
# Azure's come those of Anthropic, Bedrock, Gemini, OpenRouter, vLLM and DeepSeek.
WITHHELD = re.compile(
    "content_filter|refusal|guardrail_intervened|safety|recitation|prohibited_content|blocklist|spii"
    "|error|abort|insufficient_system_resource",
    re.IGNORECASE,
)


def withheld_reason(finish_reason: object) -> str | None:
    """Why a reply that ended this way can't be graded, if it can't."""
    if isinstance(finish_reason, str) and WITHHELD.match(finish_reason):
        return f"the provider withheld the reply (finish_reason: {finish_reason[:60]})"
    return None


def to_openai_messages(messages: list[Json]) -> list[Json]:
    """Strict servers want an id on every call, and a call for every message from a tool."""
    sent: list[Json] = []
    waiting: dict[str, Any] = {}  # the id that was sent, and the call's own
    count = 0
    for message in messages:
        entry = {"role": message["role"], "content": message["content"]}
        if message["role"] != "tool":
            waiting = {}
            for call in message.get("tool_calls") or []:
                key, count = f"call{count:05}", count + 1  # Mistral wants nine letters and digits
                waiting[key] = call.get("id")
                function = call["function"] | {"arguments": to_json(call["function"]["arguments"])}
                entry.setdefault("tool_calls", [])
                entry["tool_calls"].append({"id": key, "type": "function", "function": function})
        elif waiting:
            own = [key for key, was in waiting.items() if was == message.get("tool_call_id")]
            entry["tool_call_id"] = min(own or waiting)
            del waiting[entry["tool_call_id"]]
        else:  # it answers a call that could not be read
            entry["role"] = "user"
        sent.append(entry)
    return sent


def parse_openai_message(message: Json) -> ParsedReply:
    """As from a local model, a call that can't be read stays in the text, and is counted."""
    text = message.get("content") or message.get("refusal") or ""
    if isinstance(text, list):
        text = "".join(str(part.get("text") or "") for part in text if isinstance(part, dict))
    given = message.get("tool_calls") or []
    texts, calls = [str(text)], []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            function = {"name": function.get("name"), "arguments": function.get("arguments") or {}}
        # With its tags escaped, an argument can't close the call.
        block = json.dumps(function).replace("<", "\\u003c")
        read = parse_hermes(f"<tool_call>{block}</tool_call>", [])
        calls += read.calls
        texts += [read.content] if read.broken else []
    return ParsedReply("\n".join(filter(None, texts)), calls, len(texts) - 1)
