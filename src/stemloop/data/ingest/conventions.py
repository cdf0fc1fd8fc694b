"""What a span says, in whichever convention: GenAI old and new, OpenInference, MLflow, Langfuse."""

from typing import Any

from stemloop.chat.dialects import first, is_cut, is_message, unpacked
from stemloop.chat.tool_schemas import tools_of
from stemloop.data.ingest.spans import CUT_AT, Span
from stemloop.errors import Unreadable
from stemloop.formats.parts import Part, said
from stemloop.formats.providers import parts_of, status_of, usage_of
from stemloop.records import Json

KIND = ("gen_ai.operation.name", "openinference.span.kind", "mlflow.spanType", "llm.request.type")
_KINDS = {
    "model": "chat text_completion completion generate_content call_llm llm chat_model generation",
    "tool": "execute_tool tool",
    "agent": "invoke_agent agent",
    "other": "embeddings embedding retriever reranker create_agent parser",
}
KINDS = {name: kind for kind, names in _KINDS.items() for name in names.split()}
INPUTS = ("langfuse.observation.input", "mlflow.spanInputs", "gcp.vertex.agent.llm_request")
OUTPUTS = ("langfuse.observation.output", "mlflow.spanOutputs", "gcp.vertex.agent.llm_response")
MODELS = (
    "gen_ai.response.model",
    "llm.model_name",
    "langfuse.observation.model.name",
    "gen_ai.request.model",
    "mlflow.llm.model",
)
THREADS = ("gen_ai.conversation.id", "gen_ai.thread.id")
SIGNS = {"gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.request.model"}
SIGNS |= {"gen_ai.prompt.0.role", "gen_ai.prompt.0.content", "gen_ai.prompt"}
FLAT = (
    "gen_ai.prompt.",
    "gen_ai.completion.",
    "llm.request.functions.",
    "llm.tools.",
    "llm.input_messages.",
    "llm.output_messages.",
)
WRAPPERS = {"message", "tool_call", "message_content", "tool"}
HIDDEN = "__REDACTED__"  # by OpenInference


def kind_of(span: Span) -> str:
    """model, tool, agent, other, or step: one that might hold a conversation."""
    attributes = span.attributes
    for key in ("langfuse.observation.type", *KIND):
        if (name := attributes.get(key)) and (kind := KINDS.get(str(name).strip('"').lower())):
            return kind
    if "gen_ai.tool.call.result" in attributes:
        return "tool"
    told = any(str(name).endswith((".message", ".choice")) for _, name, _ in span.events)
    return "model" if told or not SIGNS.isdisjoint(attributes) else "step"


def calls_of(span: Span, kind: str) -> list[Part]:
    """A part for each choice of a span's call, or none if its content was not captured."""
    found = span.attributes
    request, response, tools = _content(span)
    if HIDDEN in (request, response) or (request is None and response is None):
        return []
    if kind == "step" and not _is_chat(unpacked(unpacked(request))):
        return []
    system = first(found, "gen_ai.system_instructions", "gen_ai.request.instructions")
    texts = (request, response, system) if span.lossy else ()
    if any(isinstance(v, str) and len(v) in CUT_AT and unpacked(v) is v for v in texts):
        raise Unreadable("cut_off", "a value ends at the exporter's limit on length")
    if system:
        request = _instructed(request, system)
    parts = parts_of(request, response)
    # With capture off, some instrumentations still list the roles and the tools' names.
    if request is not None and not any(message["content"] for message in parts[0].messages):
        return []
    for part in parts:
        if response is None and not span.error:  # the reply is listed with the prompt
            messages = said(part.messages)
            part.start -= bool(messages) and messages[-1]["role"] == "assistant"
        if not part.tools:
            listed = first(found, "gen_ai.tool.definitions", "mlflow.chat.tools")
            part.tools = tools_of(listed or tools or _tools_beside(found))
        _describe(part, span)
    return parts


def _tools_beside(found: Json) -> Any:
    """The schemas among a call's parameters, or in its whole request."""
    for key in (
        "llm.invocation_parameters",
        "langfuse.observation.model.parameters",
        "input.value",
    ):
        if isinstance(holder := unpacked(found.get(key)), dict) and holder.get("tools"):
            listed = unpacked(holder["tools"])
            if isinstance(listed, list) and all(isinstance(tool, dict) for tool in listed):
                return listed
    return None


def _is_chat(request: Any) -> bool:
    held = first(request, "messages", "input", "request") if isinstance(request, dict) else request
    if isinstance(held, dict):
        return _is_chat(held)
    return isinstance(held, list) and bool(held) and is_message(held[0])


def _instructed(request: Any, system: Any) -> Any:
    spelt, request = unpacked(system), unpacked(request)
    if is_cut(spelt) and spelt.lstrip().startswith("["):
        raise Unreadable("cut_off", "the instructions are not valid JSON; were they cut off?")
    if is_cut(request):
        return request
    body = request if isinstance(request, dict) and not is_message(request) else {"input": request}
    return {"system": system if isinstance(spelt, dict) else spelt} | body


def _content(span: Span) -> tuple[Any, Any, Any]:
    """The request, the response and the tools, each from the first place that has it."""
    found = span.attributes
    request = first(found, INPUTS[0], "gen_ai.input.messages")
    response = first(found, OUTPUTS[0])
    if response is None:
        response = _outputs(found.get("gen_ai.output.messages"), found)
    if request is not None and response is not None:
        return request, response, None
    flat, holes = _unflattened(found)
    asked: Any
    answered: Any
    asked, answered = _told(span.events)
    asked = asked or flat.get("gen_ai.prompt.") or flat.get("llm.input_messages.")
    answered = answered or flat.get("gen_ai.completion.") or flat.get("llm.output_messages.")
    whole = first(found, *INPUTS[1:], "input.value", "gen_ai.prompt")
    if (holes or span.lossy) and (asked or answered):
        if whole is None:
            raise Unreadable("cut_off", "the exporter dropped or cut some of its messages")
        asked = answered = None
    if chat := unpacked(found.get("mlflow.chat.messages")):
        asked, answered = chat[:-1], chat[-1:]
    if asked and any(message.get("content") == HIDDEN for message in asked + (answered or [])):
        return None, None, None
    if response is None and answered:
        response = {"choices": answered}
    if response is None:
        response = first(found, *OUTPUTS[1:], "output.value", "gen_ai.completion")
    if response is None and (response := found.get("gen_ai.output")) is not None:  # any-agent
        listed = unpacked(response)
        if isinstance(listed, list) and listed and all("tool.name" in str(c) for c in listed):
            response = {"role": "assistant", "tool_calls": listed}
        else:
            response = {"role": "assistant", "content": response}
    schemas = [tool.get("json_schema", tool) for tool in flat.get("llm.tools.", ())]
    return request or asked or whole, response, schemas or flat.get("llm.request.functions.")


def _outputs(value: Any, found: Json) -> Any:
    """Several messages are a call's choices, unless they are the steps of one reply."""
    listed = unpacked(value)
    if not isinstance(listed, list) or len(listed) < 2:
        return listed or None
    texts = all(p.get("type") == "text" for m in listed for p in m.get("parts") or ())
    texts = texts and not any(m.get("tool_calls") for m in listed)
    chat = found.get("gen_ai.operation.name") != "invoke_agent"
    several = int(found.get("gen_ai.request.choice.count") or 1) > 1
    return {"choices": listed} if chat and (several or texts) else listed


def _told(events: list[list[Any]]) -> tuple[list[Json], list[Json]]:
    """The older convention, with one event for each message."""
    asked, answered = [], []
    for _, name, attributes in events:
        if name == "gen_ai.choice" or str(name).endswith(".message"):
            body = unpacked(attributes.get("gen_ai.event.content") or attributes)
            if isinstance(body, str):
                raise Unreadable("cut_off", f"a {name} event is not valid JSON; was it cut off?")
            inner = unpacked(body.get("message"))
            message = body | (
                inner if isinstance(inner, dict) else {"content": inner} if inner else {}
            )
            message.pop("message", None)
            if first(message, "content", "tool_calls") is None:
                continue
            if name == "gen_ai.choice":
                answered.append(message)
            else:
                asked.append({"role": name.split(".")[1]} | message)
    # With capture off, these events still name the tools that were called.
    spoke = any(message.get("content") for message in asked + answered)
    return (asked, answered) if spoke else ([], [])


def _unflattened(attributes: Json) -> tuple[dict[str, list[Any]], bool]:
    """The lists that keys such as gen_ai.prompt.0.role spell, and whether any item is missing."""
    trees: Json = {}
    for key, value in attributes.items():
        if key.startswith(FLAT):
            prefix = next(prefix for prefix in FLAT if key.startswith(prefix))
            *path, leaf = key[len(prefix) :].split(".")
            if path and path[0].isdigit():
                node = trees.setdefault(prefix, {})
                for step in path:
                    if step not in WRAPPERS:
                        node = node.setdefault(step, {})
                node[leaf] = value
    holes = any(str(len(tree) - 1) != max(tree, key=int) for tree in trees.values())
    lists = {prefix: _listed(tree) for prefix, tree in trees.items()}
    for message in lists.get("gen_ai.prompt.", ()):
        # OpenLLMetry writes a list of blocks as JSON text.
        if str(message.get("content")).startswith('[{"type": "') and message.get("role") != "tool":
            message["content"] = unpacked(message["content"])
    return lists, holes


def _listed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(key.isdigit() for key in node):
        return [_listed(node[key]) for key in sorted(node, key=int)]
    return {key: _listed(value) for key, value in node.items()}


def _describe(part: Part, span: Span) -> None:
    found, meta = span.attributes, part.meta
    meta["format"] = span.format
    if span.format == "otel" and "openinference.span.kind" in found:
        meta["format"] = "openinference"
    meta["source"] = span.where
    if model := first(found, *MODELS):
        meta.setdefault("model", unpacked(model))
    counts = first(found, "langfuse.observation.usage_details", "mlflow.chat.tokenUsage")
    usage = usage_of(found, "gen_ai.usage.") or usage_of(found, "llm.token_count.")
    if usage := usage or usage_of(unpacked(counts)):
        meta["usage"] = usage
    ends = unpacked(first(found, "gen_ai.response.finish_reasons", "llm.finish_reason"))
    if part.status == "ok" and ends and (isinstance(ends, str) or len(ends) == 1):
        end = ends if isinstance(ends, str) else ends[0]
        part.status = status_of(str(end).strip("(),'"))  # Azure's exporter prints a tuple
    if error := span.error or found.get("error.type"):
        part.status, meta["error"] = "error", error
    part.time = span.time or part.time
    if response := found.get("gen_ai.response.id"):
        part.responses = [response]
    part.previous = part.previous or found.get("gen_ai.request.previous_response_id")
    if str(thread := first(found, *THREADS)).startswith("resp_"):
        part.previous = thread
    else:
        part.thread = part.thread or thread
