"""Reading a model call from a span, in any convention: GenAI, OpenInference, MLflow, Langfuse."""

import re
from functools import lru_cache
from typing import Any

from stemloop.chat.message_formats import (
    append_message,
    first_value,
    is_message,
    is_truncated_json,
    parse_if_json,
    parse_tool_call,
)
from stemloop.chat.tool_schemas import parse_tools
from stemloop.data.ingest.spans.app_insights import check_joined
from stemloop.data.ingest.spans.content import REDACTED, find_content
from stemloop.data.ingest.spans.span import TRUNCATED_LENGTHS, Span
from stemloop.errors import Unreadable
from stemloop.formats.json_wrappers import is_message_list
from stemloop.formats.parsed_chat import ParsedChat, message_meta, up_to_last_reply
from stemloop.formats.providers import (
    flatten_settings,
    parse_call,
    parse_usage,
    reply_constraints,
    status_from_finish,
)
from stemloop.records import Json

KIND_KEYS = (
    "langfuse.observation.type",
    "gen_ai.operation.name",
    "openinference.span.kind",
    "mlflow.spanType",
    "langsmith.span.kind",
    "llm.request.type",
)
_KINDS = {
    "model": "chat text_completion completion generate_content call_llm llm chat_model generation",
    "tool": "execute_tool tool",
    "agent": "invoke_agent agent",
    "other": "embeddings embedding retriever reranker create_agent parser",
}
KINDS = {name: kind for kind, names in _KINDS.items() for name in names.split()}
# The Vercel AI SDK's spans, by the last word of ai.operationId.
VERCEL_KINDS = {"doGenerate": "model", "doStream": "model", "toolCall": "tool"}
_VERCEL_AGENTS = ("generateText", "streamText", "generateObject", "streamObject")
VERCEL_KINDS |= dict.fromkeys(_VERCEL_AGENTS, "agent")
MODEL_KEYS = (
    "gen_ai.response.model",
    "llm.model_name",
    "langfuse.observation.model.name",
    "gen_ai.request.model",
    "mlflow.llm.model",
    "ai.model.id",
)
USAGE_PREFIXES = ("gen_ai.usage.", "llm.token_count.", "ai.usage.")
FINISH_KEYS = ("gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason")
THREAD_KEYS = ("gen_ai.conversation.id", "gen_ai.thread.id")
MODEL_CALL_KEYS = {"gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.request.model"}
MODEL_CALL_KEYS |= {"gen_ai.prompt.0.role", "gen_ai.prompt.0.content", "gen_ai.prompt"}
# Where a span may hold a request's parameters, apart from its messages.
PARAMS_KEYS = ("llm.invocation_parameters", "langfuse.observation.model.parameters", "input.value")
SCHEMA_KEYS = ("ai.schema", "gen_ai.request.structured_output_schema")
TOOL_CHOICE_KEYS = ("ai.prompt.toolChoice", "gen_ai.request.tool_choice")
SETTING_KEYS = (*PARAMS_KEYS, *SCHEMA_KEYS, *TOOL_CHOICE_KEYS, "model_request_parameters")
# OpenLIT logged a prompt as one text, with a line of "role: text" for each message.
_SPEAKER = re.compile(r"^(system|developer|user|assistant|tool|model|function): ", re.MULTILINE)
_PRINTED_OBJECT = re.compile(
    r"\[?(Response(Function|Output|Reasoning)\w+|ChatCompletion\w*|ModelResponse|ChatMessage"
    r"|(AI|Human|System)Message\w*|(Text|ToolUse)Block|GenerateContentResponse)\(\w+="
    r"|<[\w.]+ object at 0x\w+>$|<(async_)?generator object .*>$|\[object Object\]"
)


def span_kind(span: Span) -> str:
    """Classify a span as model, tool, agent, other, or step, which may hold a conversation."""
    attrs = span.attributes
    if operation := attrs.get("ai.operationId"):
        return VERCEL_KINDS.get(str(operation).rpartition(".")[2], "other")
    for key in KIND_KEYS:
        if (name := attrs.get(key)) and (kind := KINDS.get(str(name).strip('"').lower())):
            return kind
    if "gen_ai.tool.call.result" in attrs:
        return "tool"
    has_messages = any(str(event[1]).endswith((".message", ".choice")) for event in span.events)
    return "model" if has_messages or not MODEL_CALL_KEYS.isdisjoint(attrs) else "step"


def read_span_call(span: Span, kind: str, split: bool = False) -> list[ParsedChat]:
    """Read a span's call as a chat for each choice, or none if its content was not captured.

    With `split`, try to split a prompt that was flattened into one text.
    """
    attrs = span.attributes
    check_joined(attrs)
    request, response, tools = find_content(span, kind == "model")
    if REDACTED in (request, response) or (request is None and response is None):
        return []
    if kind == "step" and not _is_chat(parse_if_json(parse_if_json(request))):
        return []
    system = first_value(attrs, "gen_ai.system_instructions", "gen_ai.request.instructions")
    texts = (request, response, system) if span.lossy else ()
    at_limit = (text for text in texts if isinstance(text, str) and len(text) in TRUNCATED_LENGTHS)
    if any(parse_if_json(text) is text for text in at_limit):
        raise Unreadable("cut_off", "a value ends at the exporter's limit on length")
    request = parse_if_json(parse_if_json(request))
    if kind == "model" and isinstance(request, str) and _SPEAKER.match(request):
        if not split:
            raise Unreadable("flattened", "its messages were logged as one text")
        request = _split_transcript(request, response)
    parameters = request_parameters(attrs)
    listed = first_value(attrs, "gen_ai.tool.definitions", "mlflow.chat.tools", "ai.prompt.tools")
    listed, parameter_tools = listed or tools, parameters.pop("tools", None)
    chats = parse_call(_complete_request(request, system, parameters), response)
    # With capture off, some instrumentations still list the roles and the tools' names.
    if request is not None and not any(message["content"] for message in chats[0].messages):
        return []
    for choice, chat in enumerate(chats):
        has_no_output = response is None and not span.error
        if has_no_output and "llm.input_messages.0.message.role" not in attrs:
            # The reply is the last message of the prompt.
            messages = up_to_last_reply(chat.messages)
            chat.start -= bool(messages) and messages[-1]["role"] == "assistant"
        _restore_calls(chat)
        _check_not_printed(chat)
        chat.tools = chat.tools or _tools(listed or parameter_tools)
        _read_metadata(chat, span, choice)
    return chats


def _tools(listed: Any) -> list[Json]:
    """Parse tool schemas. Most spans repeat the same text, so it is cached."""
    return list(_cached_tools(listed)) if isinstance(listed, str) else parse_tools(listed)


_cached_tools = lru_cache(32)(parse_tools)


def request_parameters(attrs: Json) -> Json:
    """The tools, `tool_choice` and `response_format` that are logged apart from the messages."""
    parameters: Json = {}
    if attrs.keys().isdisjoint(SETTING_KEYS):
        return parameters
    for key in PARAMS_KEYS:
        if key in attrs and isinstance(holder := parse_if_json(attrs[key]), dict):
            holder = flatten_settings(holder)
            tools = parse_if_json(holder.get("tools"))
            if tools and isinstance(tools, list) and all(isinstance(t, dict) for t in tools):
                parameters.setdefault("tools", tools)
            parameters = reply_constraints(holder) | parameters
    schema = first_value(attrs, *SCHEMA_KEYS)
    if isinstance(pydantic_ai := parse_if_json(attrs.get("model_request_parameters")), dict):
        tools = pydantic_ai.get("function_tools", []) + pydantic_ai.get("output_tools", [])
        parameters["tools"] = tools
        if pydantic_ai.get("output_mode") == "native":
            schema = pydantic_ai["output_object"]["json_schema"]
    if isinstance(schema := parse_if_json(schema), dict):
        spec = schema if "schema" in schema else {"schema": schema}
        parameters |= reply_constraints({"response_format": spec | {"type": "json_schema"}})
    if choice := first_value(attrs, *TOOL_CHOICE_KEYS):
        parameters |= reply_constraints({"tool_choice": choice})
    return parameters


def _is_chat(request: Any) -> bool:
    if isinstance(request, dict):
        return _is_chat(first_value(request, "messages", "input", "request"))
    return is_message_list(request)


def _complete_request(request: Any, system: Any, parameters: Json) -> Any:
    """Add the instructions and parameters that the span stores separately to its request."""
    if system:
        parsed = parse_if_json(system)
        if is_truncated_json(parsed) and parsed.lstrip().startswith("["):
            raise Unreadable("cut_off", "the instructions are not valid JSON; were they cut off?")
        parameters = parameters | {"system": system if isinstance(parsed, dict) else parsed}
    if not parameters or is_truncated_json(request):
        return request
    body = request if isinstance(request, dict) and not is_message(request) else {"input": request}
    return parameters | {key: value for key, value in body.items() if value is not None}


def _read_metadata(chat: ParsedChat, span: Span, choice: int) -> None:
    attrs, meta = span.attributes, chat.meta
    meta["format"] = span.format
    if span.format == "otel" and "openinference.span.kind" in attrs:
        meta["format"] = "openinference"
    meta["source"] = span.where
    if model := first_value(attrs, *MODEL_KEYS):
        meta.setdefault("model", parse_if_json(model))
    if usage := _usage(attrs):
        meta["usage"] = usage
    ends = parse_if_json(first_value(attrs, *FINISH_KEYS))
    if chat.status == "ok" and ends and (isinstance(ends, str) or len(ends) == 1):
        end = ends if isinstance(ends, str) else ends[0]
        chat.status = status_from_finish(str(end).strip("(),'"))  # Azure's exporter prints a tuple
    if error := span.error or attrs.get("error.type"):
        chat.status, meta["error"] = "error", error
    chat.time = span.time or chat.time
    chat.user = chat.user or parse_if_json(attrs.get("user.id"))
    if response := first_value(attrs, "gen_ai.response.id", "ai.response.id"):
        chat.responses = [response]
    chat.previous = chat.previous or attrs.get("gen_ai.request.previous_response_id")
    if str(thread := first_value(attrs, *THREAD_KEYS)).startswith("resp_"):
        chat.previous = thread
    else:
        chat.thread = chat.thread or thread
    if replies := chat.replies:
        reply_meta: Json = {key: meta[key] for key in ("model", "usage") if key in meta}
        if chat.responses:
            reply_meta["id"] = f"{chat.responses[0]}/{choice}" if choice else chat.responses[0]
        if span.time and span.end and span.end > span.time:
            reply_meta["seconds"] = round(span.end - span.time, 6)
        if reply_meta:
            message_meta(replies[-1]).update(reply_meta)


def _usage(attrs: Json) -> Json:
    counts = {key.split(".", 2)[2]: n for key, n in attrs.items() if key.startswith(USAGE_PREFIXES)}
    if counts and (usage := parse_usage(counts)):
        return usage
    whole = first_value(attrs, "langfuse.observation.usage_details", "mlflow.chat.tokenUsage")
    return parse_usage(parse_if_json(whole))


def _split_transcript(request: str, response: Any) -> list[Json]:
    """Split "role: text" lines. Only a first turn is safe: later ones lack their tool calls."""
    _, *pieces = _SPEAKER.split(request)
    roles, texts = pieces[::2], pieces[1::2]
    if roles not in (["user"], ["system", "user"], ["developer", "user"]):
        raise Unreadable("flattened", "its messages were logged as one text, without tool calls")
    if parse_if_json(response) in (None, "", "None"):
        raise Unreadable("flattened", "its reply, probably a tool call, was logged as 'None'")
    texts[:-1] = [text.removesuffix("\n") for text in texts[:-1]]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def _restore_calls(chat: ParsedChat) -> None:
    """Restore tool calls that were logged as JSON text, as Koog and the Vercel AI SDK do."""
    if "[" not in [message["content"][:1] for message in chat.messages]:
        return
    messages: list[Json] = []
    start = None
    for index, message in enumerate(chat.messages):
        if index == chat.start:
            start = len(messages)
        if calls := _calls_in_text(message):
            kept = {key: message[key] for key in ("meta", "reasoning_content") if key in message}
            message = {"role": "assistant", "content": "", "tool_calls": calls} | kept
        append_message(messages, message, piece=bool(calls) and index != chat.start)
    chat.messages, chat.start = messages, len(messages) if start is None else start


def _calls_in_text(message: Json) -> list[Json]:
    """Tool calls logged as text. Their ids tell them from JSON that the model wrote."""
    if message["role"] not in ("assistant", "tool") or "tool_call_id" in message:
        return []
    # Several such replies have been joined by now, one on each line.
    lists = [parse_if_json(message["content"])]
    if isinstance(lists[0], str) and lists[0].startswith("[{"):
        lists = [parse_if_json(line) for line in lists[0].split("\n")]
    if "tool_calls" in message or not all(isinstance(listed, list) for listed in lists):
        return []
    raws = [raw for listed in lists for raw in listed]
    return [parse_tool_call(raw) for raw in raws] if all(map(_is_call, raws)) else []


def _is_call(raw: Any) -> bool:
    if not isinstance(raw, dict) or "output" in raw or "result" in raw:
        return False
    is_openai = "id" in raw and raw.get("type") == "function" and "function" in raw
    return is_openai or raw.keys() >= {"toolCallId", "toolName"}


def _check_not_printed(chat: ParsedChat) -> None:
    """A reply that a logger printed as text must not be learned as written."""
    for message in chat.replies:
        if _PRINTED_OBJECT.match(message["content"]):
            cause = f"its reply was logged as a printed object: {message['content']:.40}"
            raise Unreadable("flattened", cause)
