"""Recovering tool results that no model span has from the tools' own spans."""

from contextlib import suppress

from stemloop.chat.message_formats import (
    first_value,
    make_tool_result,
    parse_if_json,
    parse_tool_call,
)
from stemloop.data.ingest.spans.app_insights import ROUTED
from stemloop.data.ingest.spans.content import INPUT_KEYS, OUTPUT_KEYS, REDACTED
from stemloop.data.ingest.spans.span import Span
from stemloop.errors import Unreadable
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.records import Json

NAME_KEYS = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "span.name")
CALL_ID_KEYS = ("gen_ai.tool.call.id", "ai.toolCall.id", "tool.id")
ARGUMENT_KEYS = ("gen_ai.tool.call.arguments", "gen_ai.tool.args", "ai.toolCall.args")
RESULT_KEYS = ("gcp.vertex.agent.tool_response", "ai.toolCall.result")


class ToolSpans:
    """The tool spans of one trace. Each answers at most one call."""

    def __init__(self, spans: list[Span]) -> None:
        self.unused = spans

    def results(self, messages: list[Json]) -> list[Json]:
        """The results of the calls in the last message. A call with no id is given one."""
        results = []
        for index, call in enumerate(messages[-1].get("tool_calls", ())):
            uses = [(span, *use) for span in self.unused if (use := _call_and_result(span))]
            if matching := [use for use in uses if _match_strength(call, use[1])]:
                span, logged, result = max(matching, key=lambda use: _match_strength(call, use[1]))
                self.unused.remove(span)
                name = call.get("id") or logged.get("id") or f"call_{span.id}"
                if not call["function"]["arguments"] and "gen_ai.tool.args" in span.attributes:
                    # any-agent may log a call's arguments only here.
                    call = call | {"function": call["function"] | logged["function"]}
                messages[-1]["tool_calls"][index] = {"id": name} | call
                results.append(result | {"tool_call_id": name})
        return results

    def insert(self, spans: list[Span], chat: ParsedChat) -> None:
        """Insert an agent's tool calls and results before its answer, which depends on them."""
        if any("tool_calls" in message for message in chat.messages[chat.start :]):
            messages = chat.messages[: chat.start + 1]
            for message in chat.messages[chat.start + 1 :]:
                if message["role"] == "assistant":
                    messages += self.results(messages)
                messages.append(message)
            chat.messages = messages
            return
        steps: list[Json] = []
        for span in spans:
            use = _call_and_result(span)
            if use is None or "arguments" not in use[0]["function"]:
                raise Unreadable("no_content", "an agent called a tool, but no text was captured")
            call = {"id": f"call_{span.id}"} | use[0]
            steps.append({"role": "assistant", "content": "", "tool_calls": [call]})
            steps.append(use[1] | {"tool_call_id": call["id"]})
            self.unused.remove(span)
        chat.messages[chat.start : chat.start] = steps


def _call_and_result(span: Span) -> tuple[Json, Json] | None:
    """The call that a tool's span answers, and its result."""
    attrs = span.attributes
    name = parse_if_json(first_value(attrs, *NAME_KEYS))
    result = first_value(attrs, "gen_ai.tool.call.result", "gen_ai.output", "output.value")
    if result is None:
        result = first_value(attrs, *RESULT_KEYS, *OUTPUT_KEYS[:2])
        result = parsed if isinstance(parsed := parse_if_json(result), str) else result
    is_missing = result is None and (ROUTED in attrs or not span.error)
    if span.lossy or result == REDACTED or is_missing:
        return None
    arguments = first_value(attrs, *ARGUMENT_KEYS, "input.value", *INPUT_KEYS)
    call = {"id": first_value(attrs, *CALL_ID_KEYS), "name": name, "arguments": arguments}
    if isinstance(message := parse_if_json(result), dict):  # LangChain's tools return a message
        message = first_value(message, "kwargs", "data") or message
        if isinstance(message, dict) and message.keys() >= {"tool_call_id", "content"}:
            call["id"], result = message["tool_call_id"], message["content"]
    # Without its arguments, the result can still answer a call that is known from elsewhere.
    logged = {"id": call["id"], "function": {"name": name}}
    if call["arguments"] is not None:
        with suppress(Unreadable):
            logged = parse_tool_call(call)
    return logged, make_tool_result(span.error if result is None else result)


def _match_strength(call: Json, logged: Json) -> int:
    """3 if a span matches a call by id, 2 by arguments, 1 by name alone, or else 0."""
    if call.get("id") and logged.get("id"):
        return 3 if call["id"] == logged["id"] else 0
    function, other = call["function"], logged["function"]
    if function["name"] != other["name"]:
        return 0
    return 2 if function["arguments"] == other.get("arguments") else 1
