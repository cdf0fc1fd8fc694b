"""A request and its response, as the providers' APIs and the frameworks spell them."""

from contextlib import suppress
from typing import Any

from stemloop.chat.message_formats import (
    append_message,
    as_text,
    extract_text,
    first_value,
    is_message,
    is_truncated_json,
    parse_if_json,
    parse_messages,
)
from stemloop.chat.tool_schemas import parse_tools
from stemloop.errors import Unreadable
from stemloop.formats.feedback import feedback_from_fields
from stemloop.formats.parsed_chat import ParsedChat, message_meta, message_signature
from stemloop.formats.request_settings import flatten_settings, reply_constraints
from stemloop.formats.scores import parse_number
from stemloop.formats.streamed_responses import join_stream
from stemloop.formats.times import parse_time
from stemloop.records import Json

HISTORY = ("messages", "input", "contents", "prompt", "input_items", "request")
SYSTEM = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt")
CUT = {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}
FAILED = {"error", "failed", "cancelled", "content_filter", "content_filtered", "content-filter"}
FAILED |= {"guardrail_intervened", "safety", "recitation", "prohibited_content", "blocklist"}
FAILED |= {"malformed_function_call"}
ENDS = ("finish_reason", "stop_reason", "finishReason", "stopReason", "done_reason")
# Token counts as Gemini and Bedrock name them.
USAGE = {
    "prompt": ("promptTokenCount", "prompt_token_count", "inputTokens", "promptTokens"),
    "completion": (
        "candidatesTokenCount",
        "candidates_token_count",
        "outputTokens",
        "completionTokens",
    ),
}

Choice = tuple[list[Any], Any]  # a reply's messages, and why it ended


def parse_call(request: Any, response: Any) -> list[ParsedChat]:
    """One part for each choice."""
    asked, answer = _payload(request, "input"), join_stream(_payload(response, "output"))
    body: Json = asked if isinstance(asked, dict) and not is_message(asked) else {"input": asked}
    echo: Json = answer if isinstance(answer, dict) else {}
    if echo.get("object") == "list" and "data" in echo:
        raise Unreadable("no_model_call", "the response is a list, such as of embeddings")
    choices = _choices(answer)
    if choices is None:  # the model itself wrote JSON
        choices, echo = [([{"content": as_text(response)}], None)], {}
    body = flatten_settings(body)
    prompt, tools = _prompt(body, echo)
    parts = []
    for raws, end in choices or [([], None)]:
        reply = _reply(raws, prompt)
        part = ParsedChat(prompt + reply, len(prompt), tools, status=status_from_finish(end))
        _describe(part, body, echo)
        parts.append(part)
    return parts


def status_from_finish(end: Any) -> str:
    end = str(end).lower()
    return "truncated" if end in CUT else "error" if end in FAILED else "ok"


def _payload(value: Any, side: str) -> Any:
    value = parse_if_json(parse_if_json(value))  # Langfuse encodes some twice
    if is_truncated_json(value):
        raise Unreadable("cut_off", f"the {side} is not valid JSON; the exporter may have cut it")
    return value


def _prompt(body: Json, echo: Json) -> tuple[list[Json], list[Json]]:
    given = first_value(body, *HISTORY)
    if isinstance(given, dict) and not is_message(given):
        return _prompt(flatten_settings(given), echo)
    if given is None and body and not body.keys() & {*HISTORY, "model"}:
        raise Unreadable("bad_message", f"no messages among the fields {', '.join(body)[:100]}")
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], list | str):
        given = given[0]  # LangChain's batch of one
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    raws = given if isinstance(given, list) else [given] if given else []
    listed = first_value(body, "tools", "functions") or echo.get("tools")
    # Langfuse's LangChain handler lists each schema as a message of a tool.
    if schemas := [raw for raw in raws if _is_schema(raw)]:
        listed = listed or [raw["content"] for raw in schemas]
        raws = [raw for raw in raws if not _is_schema(raw)]
    messages = parse_messages(raws)
    if system := first_value(body, *SYSTEM) or echo.get("instructions"):
        text = extract_text(system)
        if not any(m["role"] == "system" and m["content"] == text for m in messages):
            messages.insert(0, {"role": "system", "content": text})
    return messages, parse_tools(listed) if listed else []


def _is_schema(raw: Any) -> bool:
    content = raw.get("content") if isinstance(raw, dict) else None
    return (
        isinstance(content, dict)
        and raw.get("role") == "tool"
        and not raw.get("tool_call_id")
        and ("function" in content or "input_schema" in content)
    )


def _choices(answer: Any) -> list[Choice] | None:
    """None if the value is no response of a known shape."""
    if answer is None or answer == []:
        return []
    if isinstance(answer, str):
        return [([{"content": answer}], None)]
    if isinstance(answer, list):
        if all(map(is_message, answer)):
            return [(answer, _end(answer[-1]))]
        each = [_choices(item) if isinstance(item, dict) else None for item in answer]
        return [c for found in each for c in found or []] if all(each) else None
    if not isinstance(answer, dict):
        return None
    if is_message(answer):
        return [([answer], _end(answer))]
    if isinstance(listed := first_value(answer, "choices", "candidates", "generations"), list):
        listed = listed[0] if listed and isinstance(listed[0], list) else listed
        if all(isinstance(choice, dict) for choice in listed):
            return [_choice(choice) for choice in listed]
    if isinstance(answer.get("output"), list) and all(map(_is_item, answer["output"])):
        end = (answer.get("incomplete_details") or {}).get("reason") or answer.get("status")
        return [(answer["output"], end)]
    if "stopReason" in answer and isinstance(answer.get("output"), dict):  # Bedrock's Converse
        return _choices(answer["output"] | {"stopReason": answer["stopReason"]})
    if "generation" in answer and "generation_token_count" in answer:  # Llama on Bedrock
        return [([{"content": answer["generation"]}], _end(answer))]
    if is_message(answer.get("message")) or is_message(answer.get("content")):
        return [_choice(answer)]
    if isinstance(answer.get("messages"), list) and all(map(is_message, answer["messages"])):
        return _choices(answer["messages"])
    refused = isinstance(first_value(answer, "error", "promptFeedback", "prompt_feedback"), dict)
    return [] if refused else None


def _is_item(item: Any) -> bool:
    return isinstance(item, dict) and ("type" in item or "role" in item)


def _choice(choice: Json) -> Choice:
    message = first_value(choice, "message", "content")
    if not isinstance(message, dict):
        message = choice
    elif choice.get("tool_calls"):
        message = message | {"tool_calls": choice["tool_calls"]}
    return [message], _end(choice) or _end(message)


def _end(holder: Json) -> Any:
    inner = first_value(holder, "response_metadata", "generation_info")
    end = first_value(holder, *ENDS) or (first_value(inner, *ENDS) if inner else None)
    return _end(end) if isinstance(end, dict) else end  # LangSmith's JS SDK keeps the last chunk


def _reply(raws: list[Any], prompt: list[Json]) -> list[Json]:
    reply = parse_messages(raws, "assistant", _weight)
    if reply and reply[0]["role"] in ("system", "user"):  # a graph returns its whole state
        own = [message_signature(m) for m in prompt if m["role"] != "system"]
        rest = [m for m in reply if m["role"] != "system"]
        if list(map(message_signature, rest[: len(own)])) == own:
            return rest[len(own) :]
    if len(reply) > 1 and all(m["role"] == "assistant" for m in reply):
        turns: list[Json] = []
        for message in reply:
            append_message(turns, message, piece=True)
        return turns
    return reply


def _weight(raw: Json) -> Json:
    return {"weight": 0} if len(raw) > 2 and feedback_from_fields(raw).masked else {}


def _reported(echo: Json) -> Json:
    """LangChain keeps the provider's id, model and usage apart from its generations."""
    found = first_value(echo, "llm_output", "llmOutput")
    return found if isinstance(found, dict) else {}


def _describe(part: ParsedChat, body: Json, echo: Json) -> None:
    if not echo and len(body) == 1:  # only messages, as in most spans
        return
    echo = _reported(echo) | echo
    if model := first_value(
        echo, "model", "modelVersion", "model_version", "model_name"
    ) or body.get("model"):
        part.meta["model"] = model
    if usage := parse_usage(
        first_value(echo, "usage", "usage_metadata", "usageMetadata", "token_usage")
    ):
        part.meta["usage"] = usage
    if error := echo.get("error"):
        part.status = "error"
        part.meta["error"] = error.get("message", error) if isinstance(error, dict) else error
    if isinstance(name := first_value(echo, "id", "responseId", "response_id"), str):
        part.responses = [name]
    if part.replies:
        metrics = echo["metrics"] if isinstance(echo.get("metrics"), dict) else {}
        own = {"id": next(iter(part.responses), None), "model": model, "usage": usage}
        own["seconds"] = (parse_number(metrics.get("latencyMs")) or 0) / 1000
        if own := {key: value for key, value in own.items() if value} | reply_constraints(body):
            message_meta(part.replies[-1]).update(own)
    part.time = parse_time(first_value(echo, "created", "created_at")) if echo else None
    part.previous = body.get("previous_response_id") or echo.get("previous_response_id")
    part.user = first_value(body, "user", "user_id", "safety_identifier")
    thread = body.get("conversation") or echo.get("conversation")
    part.thread = thread.get("id") if isinstance(thread, dict) else thread


def parse_usage(raw: Any, prefix: str = "") -> Json:
    """In the names of OpenAI's chat API."""
    usage: Json = {}
    if isinstance(raw, dict):
        for ours, theirs in (("prompt", "input"), ("completion", "output")):
            names = (f"{prefix}{name}{end}" for end in ("_tokens", "") for name in (theirs, ours))
            if (count := first_value(raw, *names, *USAGE[ours])) is not None:
                with suppress(ValueError, TypeError):
                    usage[f"{ours}_tokens"] = int(count)
    return usage
