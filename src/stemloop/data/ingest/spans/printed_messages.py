"""Handling messages that a logger printed as text, which must not be learned as written."""

import re
from typing import Any

from stemloop.chat.message_formats import append_message, parse_if_json, parse_tool_call
from stemloop.errors import Unreadable
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.records import Json

_SPEAKER = re.compile(r"^(system|developer|user|assistant|tool|model|function): ", re.MULTILINE)
_PRINTED_OBJECT = re.compile(
    r"\[?(Response(Function|Output|Reasoning)\w+|ChatCompletion\w*|ModelResponse|ChatMessage"
    r"|(AI|Human|System)Message\w*|(Text|ToolUse)Block|GenerateContentResponse)\(\w+="
    r"|<[\w.]+ object at 0x\w+>$|<(async_)?generator object .*>$|\[object Object\]"
)


def is_transcript(request: Any) -> bool:
    """Whether a prompt is its messages as lines of "role: text", as OpenLIT logged them."""
    return isinstance(request, str) and bool(_SPEAKER.match(request))


def split_transcript(request: str, response: Any) -> list[Json]:
    """Split such a prompt. Only a first turn is safe: later ones have lost their tool calls."""
    _, *pieces = _SPEAKER.split(request)
    roles, texts = pieces[::2], pieces[1::2]
    if roles not in (["user"], ["system", "user"], ["developer", "user"]):
        raise Unreadable("flattened", "its messages were logged as one text, without tool calls")
    if parse_if_json(response) in (None, "", "None"):
        raise Unreadable("flattened", "its reply, probably a tool call, was logged as 'None'")
    texts[:-1] = [text.removesuffix("\n") for text in texts[:-1]]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def restore_calls(chat: ParsedChat) -> None:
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


def check_not_printed(chat: ParsedChat) -> None:
    for message in chat.replies:
        if _PRINTED_OBJECT.match(message["content"]):
            cause = f"its reply was logged as a printed object: {message['content']:.40}"
            raise Unreadable("flattened", cause)
