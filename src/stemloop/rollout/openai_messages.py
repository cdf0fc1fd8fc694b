"""Converting messages to and from the form that an OpenAI-compatible endpoint uses."""

import json
import re
from typing import Any

from stemloop.chat.tool_parsers import ParsedReply, parse_hermes
from stemloop.records import Json
from stemloop.utils.files import to_json

# Finish reasons for a reply that the provider withheld or broke off. They come from OpenAI, Azure,
# Anthropic, Bedrock, Gemini, OpenRouter, vLLM and DeepSeek.
WITHHELD = re.compile(
    "content_filter|refusal|guardrail_intervened|safety|recitation|prohibited_content|blocklist|spii"
    "|error|abort|insufficient_system_resource",
    re.IGNORECASE,
)


def withheld_reason(finish_reason: object) -> str | None:
    """Why a reply with this finish reason can't be graded, or None if it can."""
    if isinstance(finish_reason, str) and WITHHELD.match(finish_reason):
        return f"the provider withheld the reply (finish_reason: {finish_reason[:60]})"
    return None


def to_openai_messages(messages: list[Json]) -> list[Json]:
    """Give every tool call an id and every tool message a call, as strict servers require."""
    sent: list[Json] = []
    unanswered: dict[str, Any] = {}  # from the id that is sent to the call's original id
    count = 0
    for message in messages:
        entry = {"role": message["role"], "content": message["content"]}
        if message["role"] != "tool":
            unanswered = {}
            for call in message.get("tool_calls") or []:
                key, count = f"call{count:05}", count + 1  # Mistral wants nine letters and digits
                unanswered[key] = call.get("id")
                function = call["function"] | {"arguments": to_json(call["function"]["arguments"])}
                entry.setdefault("tool_calls", [])
                entry["tool_calls"].append({"id": key, "type": "function", "function": function})
        elif unanswered:
            matches = [k for k, was in unanswered.items() if was == message.get("tool_call_id")]
            entry["tool_call_id"] = min(matches or unanswered)
            del unanswered[entry["tool_call_id"]]
        else:  # it answers a call that could not be read
            entry["role"] = "user"
        sent.append(entry)
    return sent


def parse_openai_message(message: Json) -> ParsedReply:
    """As with a local model, an unreadable tool call stays in the text and counts as broken."""
    text = message.get("content") or message.get("refusal") or ""
    if isinstance(text, list):
        text = "".join(str(part.get("text") or "") for part in text if isinstance(part, dict))
    given = message.get("tool_calls") or []
    texts, calls = [str(text)], []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            function = {"name": function.get("name"), "arguments": function.get("arguments") or {}}
        # Escape the tags, so that an argument can't close the call.
        block = json.dumps(function).replace("<", "\\u003c")
        parsed = parse_hermes(f"<tool_call>{block}</tool_call>", [])
        calls += parsed.calls
        texts += [parsed.content] if parsed.broken else []
    return ParsedReply("\n".join(filter(None, texts)), calls, len(texts) - 1)
