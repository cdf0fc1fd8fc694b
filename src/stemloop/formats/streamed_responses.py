"""Reassembling a response that was logged as a list of streaming events."""

from typing import Any

from stemloop.chat.message_formats import first_value
from stemloop.errors import Unreadable
from stemloop.records import Json

STREAM_STARTS = ("chat.completion.chunk", "message_start", "response.created")
# How a stream begins if it was logged as the raw text of server-sent events.
SSE_STARTS = ('data: {"', *(f"event: {name}" for name in STREAM_STARTS))
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")
_TEXT_FIELDS = ("content", "refusal", "reasoning_content", "reasoning")
_DELTAS = {"text": "text", "thinking": "thinking", "partial_json": "input"}


def join_stream(answer: Any) -> Any:
    """Join OpenAI's, Anthropic's or Gemini's events into a response. Other values pass through.

    Any other stream raises `Unreadable`, since it would be mistaken for JSON that the model wrote.
    """
    head = answer[0] if isinstance(answer, list) and answer else answer
    kind = first_value(head, "object", "type") if isinstance(head, dict) else None
    if head is not answer and isinstance(head, dict):
        if kind == "message_start" and answer[-1].get("type") == "message_stop":
            return _join_anthropic(answer)
        # Azure's first chunk has no `object`.
        if any(one.get("object") == STREAM_STARTS[0] for one in answer[:2]):
            return _join_openai(answer)
        if kind == "response.created" and answer[-1].get("type") in _RESPONSE_ENDS:
            return answer[-1]["response"]
        if "candidates" in head:
            return _join_gemini(answer)
        if "messageStart" in head:  # Bedrock's ConverseStream
            kind = "message_start"
    is_text = isinstance(head, str) and head.startswith(SSE_STARTS)
    # A logger may have joined the stream already, but still call the result a chunk.
    is_chunk = head is answer and kind == STREAM_STARTS[0]
    is_whole = is_chunk and "message" in (head["choices"] or [{}])[0]
    if is_text or (kind in STREAM_STARTS and not is_whole):
        raise Unreadable("streamed", "the response is a stream of events; log the whole reply")
    return answer


def _join_openai(chunks: list[Json]) -> Json:
    """A stream that ends without a finish reason counts as truncated."""
    choices: dict[int, Json] = {}
    for piece in (piece for chunk in chunks for piece in chunk.get("choices") or ()):
        empty = {"message": {"role": "assistant", "tool_calls": []}, "finish_reason": "length"}
        choice, delta = choices.setdefault(piece.get("index") or 0, empty), piece.get("delta") or {}
        choice["finish_reason"] = piece.get("finish_reason") or choice["finish_reason"]
        _append_delta(choice["message"], delta, *_TEXT_FIELDS)
        calls = choice["message"]["tool_calls"]
        for call in delta.get("tool_calls") or ():
            if call["index"] == len(calls):
                calls.append({"id": call.get("id")})
            _append_delta(calls[call["index"]], call.get("function") or {}, "name", "arguments")
    known = {key: value for chunk in chunks for key, value in chunk.items() if value}
    return known | {"object": "chat.completion", "choices": list(choices.values())}


def _append_delta(whole: Json, delta: Json, *keys: str) -> None:
    for key in keys:
        if delta.get(key):
            whole[key] = whole.get(key, "") + delta[key]


def _join_anthropic(events: list[Json]) -> Json:
    message: Json = dict(events[0]["message"])
    blocks: dict[int, Json] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for delta_key, block_key in _DELTAS.items():
                if piece := event["delta"].get(delta_key):
                    block[block_key] = (block.get(block_key) or "") + piece
        elif event["type"] == "message_delta":
            message |= event["delta"]
            message["usage"] = (message.get("usage") or {}) | (event.get("usage") or {})
    return message | {"content": list(blocks.values())}


def _join_gemini(chunks: list[Json]) -> Json:
    candidates: dict[int, Json] = {}
    for chunk in chunks:
        for piece in chunk.get("candidates") or ():
            whole = candidates.setdefault(piece.get("index") or 0, {"content": {"parts": []}})
            whole["content"]["parts"] += (piece.get("content") or {}).get("parts") or []
            if end := first_value(piece, "finishReason", "finish_reason"):
                whole["finishReason"] = end
    if not all("finishReason" in candidate for candidate in candidates.values()):
        raise Unreadable("streamed", "the response's stream breaks off before its end")
    return chunks[-1] | {"candidates": list(candidates.values())}
