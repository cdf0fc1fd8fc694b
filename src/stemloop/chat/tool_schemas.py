"""Tool schemas in each provider's dialect, brought to OpenAI's chat form."""

from typing import Any

from stemloop.chat.dialects import first, unpacked
from stemloop.errors import Unreadable
from stemloop.records import Json


def tools_of(raws: Any) -> list[Json]:
    """Schemas of functions. A provider's own tools, such as web search, have none."""
    raws = unpacked(raws) or []
    if isinstance(raws, str) and not raws.startswith(("[", "{")):
        return []  # how a logger prints an SDK's NOT_GIVEN
    if isinstance(raws, str):
        raise Unreadable("cut_off", "the tools' schemas are not valid JSON; were they cut off?")
    tools: list[Json] = []
    for raw in map(unpacked, raws if isinstance(raws, list) else [raws]):
        if isinstance(raw, str):
            raise Unreadable("cut_off", "a tool's schema is not valid JSON; was it cut off?")
        if (
            type(own := raw.get("function")) is dict
            and type(own.get("parameters")) is dict
            and own.get("name")
        ):
            tools.append({"type": "function", "function": own})
        elif declared := first(raw, "function_declarations", "functionDeclarations"):
            tools += tools_of(_lowered(declared))
        elif raw.get("type") == "namespace":
            tools += tools_of(raw.get("tools"))
        elif str(raw.get("type"))[-8:].isdigit():  # Anthropic dates its own: web_search_20250305
            continue
        elif (function := raw.get("function") or raw).get("name"):
            schema = first(function, "parameters", "input_schema", "parameters_json_schema")
            kept = {k: function[k] for k in ("name", "description") if function.get(k) is not None}
            if schema is not None:
                kept["parameters"] = unpacked(schema)
                if not isinstance(kept["parameters"], dict):
                    raise Unreadable("cut_off", f"the schema of {kept['name']} is not valid JSON")
            if function.get("strict") is not None:
                kept["strict"] = function["strict"]
            tools.append({"type": "function", "function": kept})
    if not all(isinstance(tool["function"]["name"], str) for tool in tools):
        raise ValueError("a tool's name must be text")
    return tools


def _lowered(schema: Any) -> Any:
    """Gemini writes types in capitals."""
    if isinstance(schema, list):
        return [_lowered(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _lowered(value)
        for key, value in schema.items()
    }
