"""What a request demands of its reply, in the form of OpenAI's chat API."""

from stemloop.chat.message_formats import first_value, parse_if_json
from stemloop.chat.tool_schemas import lowercase_types
from stemloop.records import Json

# Where SDKs and loggers keep a call's settings, if not beside its messages.
SETTINGS = (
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
CHOICES = {"auto": "auto", "none": "none", "any": "required", "required": "required"}


def flatten_settings(body: Json) -> Json:
    """The request with its nested settings brought to the top."""
    for key in SETTINGS:
        if key in body and isinstance(inner := parse_if_json(body[key]), dict):
            outer = {k: v for k, v in body.items() if v is not None and k != key}
            body = flatten_settings(inner) | outer
    return body


def reply_constraints(settings: Json) -> Json:
    """`response_format` and `tool_choice`, where the request set them."""
    found = {"response_format": _format(settings), "tool_choice": _tool_choice(settings)}
    return {key: value for key, value in found.items() if value}


def _format(settings: Json) -> Json | None:
    text = settings.get("text")  # the Responses API's
    given = first_value(settings, "response_format", "output_format", "format")
    given = parse_if_json(given or (text.get("format") if isinstance(text, dict) else None))
    if isinstance(schema := first_value(settings, *GEMINI_SCHEMAS), dict):
        given = {"type": "json_schema", "schema": lowercase_types(schema)}
    elif given == "json" or "application/json" in (
        settings.get("response_mime_type"),
        settings.get("responseMimeType"),
    ):
        given = {"type": "json_object"}
    if not isinstance(given, dict):
        return None
    if given.get("type") == "object":  # Ollama takes the bare schema
        given = {"type": "json_schema", "schema": given}
    if given.get("type") == "json_schema" and "json_schema" not in given:
        own = {key: value for key, value in given.items() if key != "type" and value is not None}
        return {"type": "json_schema", "json_schema": {"name": "response"} | own}
    return given if given.get("type") in ("json_schema", "json_object") else None


def _tool_choice(settings: Json) -> str | Json | None:
    gemini = ("functionCallingConfig", "function_calling_config")
    given = parse_if_json(
        first_value(settings, "tool_choice", "toolChoice", "function_call", *gemini)
    )
    if isinstance(given, str):
        return CHOICES.get(given.lower())
    if not isinstance(given, dict) or not given:
        return None
    allowed = first_value(given, "allowedFunctionNames", "allowed_function_names") or []
    named = first_value(given, "function", "tool") or given
    name = allowed[0] if len(allowed) == 1 else first_value(named, "name", "toolName")
    if name:
        return {"type": "function", "function": {"name": name}}
    # Bedrock names the choice by its only key.
    return CHOICES.get(str(first_value(given, "mode", "type") or next(iter(given))).lower())
