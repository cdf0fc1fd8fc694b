"""Finding a call's request and response among a span's attributes, in each convention."""

from typing import Any

from stemloop.chat.message_formats import first_value, parse_if_json
from stemloop.data.ingest.spans.span import Span
from stemloop.errors import Unreadable
from stemloop.records import Json

INPUT_KEYS = ("langfuse.observation.input", "mlflow.spanInputs", "gcp.vertex.agent.llm_request")
OUTPUT_KEYS = ("langfuse.observation.output", "mlflow.spanOutputs", "gcp.vertex.agent.llm_response")
FLATTENED_PREFIXES = (
    "gen_ai.prompt.",
    "gen_ai.completion.",
    "llm.request.functions.",
    "llm.tools.",
    "llm.input_messages.",
    "llm.output_messages.",
)
WRAPPERS = {"message", "tool_call", "message_content", "tool"}
REDACTED = "__REDACTED__"  # OpenInference's placeholder for hidden content


def find_content(span: Span, is_model: bool) -> tuple[Any, Any, Any]:
    """The request, the response and the tools, each from the first place that has it."""
    attrs = span.attributes
    request = first_value(attrs, INPUT_KEYS[0], "gen_ai.input.messages", "ai.prompt.messages")
    if INPUT_KEYS[0] in attrs and "openinference.span.kind" in attrs and _is_opaque(request):
        request = None
    # For a reply with both text and tool calls, Langfuse's output may have only the text.
    response = _vercel_reply(attrs) if "ai.response.toolCalls" in attrs else None
    response = response or first_value(attrs, OUTPUT_KEYS[0])
    if response is None:
        response = _outputs(attrs.get("gen_ai.output.messages"), attrs, is_model)
    if response is None:
        response = _vercel_reply(attrs)
    if request is not None and response is not None:
        return request, response, None
    flat, has_gaps = _unflatten(attrs)
    inputs, outputs = _messages_from_events(span.events)
    inputs = inputs or flat.get("gen_ai.prompt.") or flat.get("llm.input_messages.")
    outputs = outputs or flat.get("gen_ai.completion.") or flat.get("llm.output_messages.")
    raw_request = first_value(attrs, *INPUT_KEYS[1:], "input.value", "gen_ai.prompt", "ai.prompt")
    if _is_opaque(raw_request):
        raw_request = parse_if_json(attrs.get("llm.prompts")) or (None if inputs else raw_request)
    if (has_gaps or span.lossy) and (inputs or outputs):
        if raw_request is None:
            raise Unreadable("cut_off", "the exporter dropped or cut some of its messages")
        inputs = outputs = None
    if chat := parse_if_json(attrs.get("mlflow.chat.messages")):
        inputs, outputs = chat[:-1], chat[-1:]
    if inputs and any(message.get("content") == REDACTED for message in inputs + (outputs or [])):
        return None, None, None
    if response is None and outputs:
        outputs = [{"role": "assistant"} | message for message in outputs]
        response = {"choices": outputs} if len(outputs) == 1 else _outputs(outputs, attrs, is_model)
    if response is None:
        response = first_value(attrs, *OUTPUT_KEYS[1:], "output.value", "gen_ai.completion")
    if response is None and (response := attrs.get("gen_ai.output")) is not None:  # any-agent
        listed = parse_if_json(response)
        if isinstance(listed, list) and listed and all("tool.name" in str(c) for c in listed):
            response = {"role": "assistant", "tool_calls": listed}
        else:
            response = {"role": "assistant", "content": response}
    schemas = [tool.get("json_schema", tool) for tool in flat.get("llm.tools.", ())]
    return request or inputs or raw_request, response, schemas or flat.get("llm.request.functions.")


def _is_opaque(request: Any) -> bool:
    """Whether it holds only a function's positional arguments, or messages printed as text."""
    body = parse_if_json(parse_if_json(request))
    if not isinstance(body, dict):
        return False
    messages = body.get("messages")
    printed = isinstance(messages, list) and any(isinstance(m, str) for m in messages)
    return printed or "args" in body


def _vercel_reply(attrs: Json) -> Json | None:
    """The Vercel AI SDK has an attribute for each part of a reply."""
    if "ai.operationId" not in attrs:
        return None
    calls = first_value(attrs, "ai.response.toolCalls", "ai.result.toolCalls")
    reply = {
        "content": first_value(attrs, "ai.response.text", "ai.response.object", "ai.result.text"),
        "tool_calls": parse_if_json(calls),
        "reasoning_content": attrs.get("ai.response.reasoning"),
    }
    return {"role": "assistant"} | reply if any(reply.values()) else None


def _outputs(value: Any, attrs: Json, is_model: bool) -> Any:
    """Several output messages are the call's choices, unless they are steps of one reply."""
    listed = parse_if_json(value)
    if not isinstance(listed, list) or len(listed) < 2:
        return listed or None
    several = int(attrs.get("gen_ai.request.choice.count") or 1) > 1
    return {"choices": listed} if is_model and (several or all(map(_is_text, listed))) else listed


def _is_text(message: Json) -> bool:
    blocks = first_value(message, "parts", "contents") or ()
    calls = message.get("tool_calls") or message.get("finish_reason") == "tool_calls"
    return not calls and all(block.get("type") == "text" for block in blocks)


def _messages_from_events(events: list[list[Any]]) -> tuple[Any, Any]:
    """Read the older GenAI convention, which has one event for each message."""
    inputs, outputs = [], []
    for _, name, attrs in events:
        if name == "gen_ai.choice" or str(name).endswith(".message"):
            body = parse_if_json(attrs.get("gen_ai.event.content") or attrs)
            if isinstance(body, str):
                raise Unreadable("cut_off", f"a {name} event is not valid JSON; was it cut off?")
            inner = parse_if_json(body.get("message"))
            if not isinstance(inner, dict):
                inner = {"content": inner} if inner else {}
            message = body | inner
            message.pop("message", None)
            if first_value(message, "content", "tool_calls") is None:
                continue
            if name == "gen_ai.choice":
                outputs.append(message)
            else:
                inputs.append({"role": name.split(".")[1]} | message)
    # With capture off, these events still name the tools that were called.
    has_text = any(message.get("content") for message in inputs + outputs)
    return (inputs, outputs) if has_text else ([], [])


def _unflatten(attrs: Json) -> tuple[dict[str, list[Any]], bool]:
    """Rebuild lists from keys such as gen_ai.prompt.0.role, and say if an item is missing."""
    trees: Json = {}
    for key, value in attrs.items():
        if key.startswith(FLATTENED_PREFIXES):
            prefix = next(prefix for prefix in FLATTENED_PREFIXES if key.startswith(prefix))
            *path, leaf = key[len(prefix) :].split(".")
            if path and path[0].isdigit():
                node = trees.setdefault(prefix, {})
                for step in path:
                    if step not in WRAPPERS:
                        node = node.setdefault(step, {})
                node[leaf] = value
    has_gaps = any(str(len(tree) - 1) != max(tree, key=int) for tree in trees.values())
    lists = {prefix: _to_lists(tree) for prefix, tree in trees.items()}
    for message in lists.get("gen_ai.prompt.", ()):
        # OpenLLMetry writes a list of blocks as JSON text.
        if str(message.get("content")).startswith('[{"type": "') and message.get("role") != "tool":
            message["content"] = parse_if_json(message["content"])
    return lists, has_gaps


def _to_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(key.isdigit() for key in node):
        return [_to_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _to_lists(value) for key, value in node.items()}
