"""Where a span keeps a call's request and response, in each convention."""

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
REDACTED = "__REDACTED__"  # by OpenInference


def find_content(span: Span, is_model: bool) -> tuple[Any, Any, Any]:
    """The request, the response and the tools, each from the first place that has it."""
    found = span.attributes
    request = first_value(found, INPUT_KEYS[0], "gen_ai.input.messages", "ai.prompt.messages")
    if INPUT_KEYS[0] in found and "openinference.span.kind" in found and _is_opaque(request):
        request = None
    # Of a reply with text and calls, Langfuse's own output may have only the text.
    response = _vercel_reply(found) if "ai.response.toolCalls" in found else None
    response = response or first_value(found, OUTPUT_KEYS[0])
    if response is None:
        response = _outputs(found.get("gen_ai.output.messages"), found, is_model)
    if response is None:
        response = _vercel_reply(found)
    if request is not None and response is not None:
        return request, response, None
    flat, holes = _unflatten(found)
    asked: Any
    answered: Any
    asked, answered = _messages_from_events(span.events)
    asked = asked or flat.get("gen_ai.prompt.") or flat.get("llm.input_messages.")
    answered = answered or flat.get("gen_ai.completion.") or flat.get("llm.output_messages.")
    whole = first_value(found, *INPUT_KEYS[1:], "input.value", "gen_ai.prompt", "ai.prompt")
    if _is_opaque(whole):
        whole = parse_if_json(found.get("llm.prompts")) or (None if asked else whole)
    if (holes or span.lossy) and (asked or answered):
        if whole is None:
            raise Unreadable("cut_off", "the exporter dropped or cut some of its messages")
        asked = answered = None
    if chat := parse_if_json(found.get("mlflow.chat.messages")):
        asked, answered = chat[:-1], chat[-1:]
    if asked and any(message.get("content") == REDACTED for message in asked + (answered or [])):
        return None, None, None
    if response is None and answered:
        answered = [{"role": "assistant"} | message for message in answered]
        response = (
            {"choices": answered} if len(answered) == 1 else _outputs(answered, found, is_model)
        )
    if response is None:
        response = first_value(found, *OUTPUT_KEYS[1:], "output.value", "gen_ai.completion")
    if response is None and (response := found.get("gen_ai.output")) is not None:  # any-agent
        listed = parse_if_json(response)
        if isinstance(listed, list) and listed and all("tool.name" in str(c) for c in listed):
            response = {"role": "assistant", "tool_calls": listed}
        else:
            response = {"role": "assistant", "content": response}
    schemas = [tool.get("json_schema", tool) for tool in flat.get("llm.tools.", ())]
    return request or asked or whole, response, schemas or flat.get("llm.request.functions.")


def _is_opaque(request: Any) -> bool:
    """Whether it holds only a function's positional arguments, or messages printed as text."""
    body = parse_if_json(parse_if_json(request))
    if not isinstance(body, dict):
        return False
    messages = body.get("messages")
    printed = isinstance(messages, list) and any(isinstance(m, str) for m in messages)
    return printed or "args" in body


def _vercel_reply(found: Json) -> Json | None:
    """The Vercel AI SDK has an attribute for each part of a reply."""
    if "ai.operationId" not in found:
        return None
    reply = {
        "content": first_value(found, "ai.response.text", "ai.response.object", "ai.result.text"),
        "tool_calls": parse_if_json(
            first_value(found, "ai.response.toolCalls", "ai.result.toolCalls")
        ),
        "reasoning_content": found.get("ai.response.reasoning"),
    }
    return {"role": "assistant"} | reply if any(reply.values()) else None


def _outputs(value: Any, found: Json, is_model: bool) -> Any:
    """Several messages are a call's choices, unless they are the steps of one reply."""
    listed = parse_if_json(value)
    if not isinstance(listed, list) or len(listed) < 2:
        return listed or None
    several = int(found.get("gen_ai.request.choice.count") or 1) > 1
    return {"choices": listed} if is_model and (several or all(map(_is_text, listed))) else listed


def _is_text(message: Json) -> bool:
    blocks = first_value(message, "parts", "contents") or ()
    calls = message.get("tool_calls") or message.get("finish_reason") == "tool_calls"
    return not calls and all(block.get("type") == "text" for block in blocks)


def _messages_from_events(events: list[list[Any]]) -> tuple[list[Json], list[Json]]:
    """The older convention, with one event for each message."""
    asked, answered = [], []
    for _, name, attributes in events:
        if name == "gen_ai.choice" or str(name).endswith(".message"):
            body = parse_if_json(attributes.get("gen_ai.event.content") or attributes)
            if isinstance(body, str):
                raise Unreadable("cut_off", f"a {name} event is not valid JSON; was it cut off?")
            inner = parse_if_json(body.get("message"))
            message = body | (
                inner if isinstance(inner, dict) else {"content": inner} if inner else {}
            )
            message.pop("message", None)
            if first_value(message, "content", "tool_calls") is None:
                continue
            if name == "gen_ai.choice":
                answered.append(message)
            else:
                asked.append({"role": name.split(".")[1]} | message)
    # With capture off, these events still name the tools that were called.
    spoke = any(message.get("content") for message in asked + answered)
    return (asked, answered) if spoke else ([], [])


def _unflatten(attributes: Json) -> tuple[dict[str, list[Any]], bool]:
    """The lists that keys such as gen_ai.prompt.0.role spell, and whether any item is missing."""
    trees: Json = {}
    for key, value in attributes.items():
        if key.startswith(FLATTENED_PREFIXES):
            prefix = next(prefix for prefix in FLATTENED_PREFIXES if key.startswith(prefix))
            *path, leaf = key[len(prefix) :].split(".")
            if path and path[0].isdigit():
                node = trees.setdefault(prefix, {})
                for step in path:
                    if step not in WRAPPERS:
                        node = node.setdefault(step, {})
                node[leaf] = value
    holes = any(str(len(tree) - 1) != max(tree, key=int) for tree in trees.values())
    lists = {prefix: _to_lists(tree) for prefix, tree in trees.items()}
    for message in lists.get("gen_ai.prompt.", ()):
        # OpenLLMetry writes a list of blocks as JSON text.
        if str(message.get("content")).startswith('[{"type": "') and message.get("role") != "tool":
            message["content"] = parse_if_json(message["content"])
    return lists, holes


def _to_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(key.isdigit() for key in node):
        return [_to_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _to_lists(value) for key, value in node.items()}
