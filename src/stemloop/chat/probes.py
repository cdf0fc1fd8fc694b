"""Sample messages and tools, which a template renders to show how it works."""

from stemloop.chat.messages import call_message
from stemloop.records import Json

SYSTEM: Json = {"role": "system", "content": "probe-rule"}
USER: Json = {"role": "user", "content": "probe-question"}
REPLY: Json = {"role": "assistant", "content": "probe-reply"}
RESULT: Json = {"role": "tool", "content": "probe-result"}
CALL: Json = {"name": "probe_tool", "arguments": {"word": "7", "count": 7}}
CALLING = call_message("", [CALL])

_FIELDS = {"word": "string", "count": "integer"}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
}
_FUNCTION = {"name": "probe_tool", "description": "probe-purpose", "parameters": _SCHEMA}
TOOLS: list[Json] = [{"type": "function", "function": _FUNCTION}]
