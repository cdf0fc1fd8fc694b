"""Reading a request's `response_format` and `tool_choice`, in the form of OpenAI's chat API."""

from stemloop.chat.message_formats import first_value, parse_if_json
from stemloop.chat.tool_schemas import lowercase_types
from stemloop.records import Json

# Where SDKs and loggers nest a call's settings.
NESTED_SETTINGS = (
    "config",
    "generationConfig",
    "generation_config",
    "invocation_params",
    "model_parameters",
    "optional_params",
    "toolConfig",
    "tool_config",
    "output_config",
)
GEMINI_SCHEMAS = ("response_json_schema", "responseJsonSchema", "response_schema", "responseSchema")
GEMINI_MIME_TYPES = ("response_mime_type", "responseMimeType")
TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "required": "required"}


def flatten_settings(body: Json) -> Json:
    """Lift a request's nested settings to its top level."""
    for key in NESTED_SETTINGS:
        if key in body and isinstance(inner := parse_if_json(body[key]), dict):
            outer = {k: v for k, v in body.items() if v is not None and k != key}
            body = flatten_settings(inner) | outer
    return body


def reply_constraints(settings: Json) -> Json:
    """The `response_format` and `tool_choice` that a request sets, if any."""
    found = {"response_format": _response_format(settings), "tool_choice": _tool_choice(settings)}
    return {key: value for key, value in found.items() if value}


def _response_format(settings: Json) -> Json | None:
    text = settings.get("text")  # the Responses API's
    value = first_value(settings, "response_format", "output_format", "format")
    value = parse_if_json(value or (text.get("format") if isinstance(text, dict) else None))
    if isinstance(schema := first_value(settings, *GEMINI_SCHEMAS), dict):
        value = {"type": "json_schema", "schema": lowercase_types(schema)}
    elif value == "json" or "application/json" in map(settings.get, GEMINI_MIME_TYPES):
        value = {"type": "json_object"}
    if not isinstance(value, dict):
        return None
    if value.get("type") == "object":  # Ollama takes the bare schema
        value = {"type": "json_schema", "schema": value}
    if value.get("type") == "json_schema" and "json_schema" not in value:
        spec = {key: item for key, item in value.items() if key != "type" and item is not None}
        return {"type": "json_schema", "json_schema": {"name": "response"} | spec}
    return value if value.get("type") in ("json_schema", "json_object") else None


def _tool_choice(settings: Json) -> str | Json | None:
    gemini = ("functionCallingConfig", "function_calling_config")
    names = ("tool_choice", "toolChoice", "function_call", *gemini)
    value = parse_if_json(first_value(settings, *names))
    if isinstance(value, str):
        return TOOL_CHOICES.get(value.lower())
    if not isinstance(value, dict) or not value:
        return None
    allowed = first_value(value, "allowedFunctionNames", "allowed_function_names") or []
    named = first_value(value, "function", "tool") or value
    name = allowed[0] if len(allowed) == 1 else first_value(named, "name", "toolName")
    if name:
        return {"type": "function", "function": {"name": name}}
    # Bedrock names the choice by its only key.
    return TOOL_CHOICES.get(str(first_value(value, "mode", "type") or next(iter(value))).lower())
