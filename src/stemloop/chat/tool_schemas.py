"""Converting each provider's tool schemas to OpenAI's chat format."""

from typing import Any

from stemloop.chat.message_formats import decode_json, first_value, parse_if_json
from stemloop.errors import Unreadable
from stemloop.records import Json

_SCHEMA_KEYS = ("input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")
_NON_OPENAI_KEYS = {"type", *_SCHEMA_KEYS}


def clean_tools(raw: Any) -> list[Json]:
    """Convert tool schemas to OpenAI's form. Unlike `parse_tools`, reject any that has no name."""
    raw = decode_json(raw or [], "tools") or []
    if not isinstance(raw, list):
        raise ValueError("tools must be a list of function schemas")
    try:
        each = [parse_tools([tool]) if isinstance(tool, dict) else [] for tool in raw]
    except (TypeError, AttributeError) as error:
        raise ValueError("a tool has no name") from error
    if not all(each):
        raise ValueError("a tool has no name")
    return [tool for tools in each for tool in tools]


def parse_tools(raws: Any) -> list[Json]:
    """The schemas of function tools. A provider's built-in ones, like web search, are skipped."""
    raws = parse_if_json(raws) or []
    if isinstance(raws, str) and not raws.startswith(("[", "{")):
        return []  # how a logger prints an SDK's NOT_GIVEN
    if isinstance(raws, str):
        raise Unreadable("cut_off", "the tools' schemas are not valid JSON; were they cut off?")
    tools: list[Json] = []
    for raw in raws if isinstance(raws, list) else [raws]:
        if isinstance(raw, str) and isinstance(raw := parse_if_json(raw), str):
            raise Unreadable("cut_off", "a tool's schema is not valid JSON; was it cut off?")
        inner = raw.get("function")
        if type(inner) is dict and inner.get("name") and _is_openai_function(inner):
            tools.append({"type": "function", "function": inner})
        elif spec := raw.get("toolSpec"):  # Bedrock
            schema = spec.get("inputSchema") or {}
            tools += parse_tools(spec | {"input_schema": schema.get("json", schema)})
        elif declared := first_value(raw, "function_declarations", "functionDeclarations"):
            tools += parse_tools(lowercase_types(declared))
        elif raw.get("type") == "namespace":
            tools += parse_tools(raw.get("tools"))
        elif str(raw.get("type"))[-8:].isdigit():  # Anthropic's, such as web_search_20250305
            continue
        elif (function := raw.get("function") or raw).get("name"):
            tools.append({"type": "function", "function": _to_openai_function(function)})
    if not all(isinstance(tool["function"]["name"], str) for tool in tools):
        raise ValueError("a tool's name must be text")
    return tools


def _is_openai_function(function: Json) -> bool:
    return type(function.get("parameters", {})) is dict and _NON_OPENAI_KEYS.isdisjoint(function)


def _to_openai_function(raw: Json) -> Json:
    if _is_openai_function(raw):
        return raw
    kept = {key: raw[key] for key in ("name", "description") if raw.get(key) is not None}
    if (schema := first_value(raw, "parameters", *_SCHEMA_KEYS)) is not None:
        kept["parameters"] = parse_if_json(schema)
        if not isinstance(kept["parameters"], dict):
            raise Unreadable("cut_off", f"the schema of {kept['name']} is not valid JSON")
    return kept if raw.get("strict") is None else kept | {"strict": raw["strict"]}


def lowercase_types(schema: Any) -> Any:
    """Gemini writes types in capitals."""
    if isinstance(schema, list):
        return [lowercase_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else lowercase_types(value)
        for key, value in schema.items()
    }
