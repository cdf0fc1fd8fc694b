"""Records that hold a whole request or conversation, and the row that a part becomes."""

from typing import Any

from stemloop.chat.dialects import as_text, first, is_message, messages_of, unpacked
from stemloop.chat.tool_schemas import tools_of
from stemloop.errors import Unreadable
from stemloop.formats.parts import Part, preamble
from stemloop.formats.providers import parts_of, usage_of
from stemloop.formats.scores import is_feedback, number, score
from stemloop.formats.times import EARLIEST, iso, seconds
from stemloop.records import TRACE_FORMAT, Json
from stemloop.store.traces import format_fault

CHATS = ("messages", "conversations", "conversation")
ASKED = ("request", "request_body", "input", "inputs", "prompt", "instruction", "question")
ANSWERED = ("response", "response_body", "output", "outputs", "completion", "reply")
TIMES = ("timestamp", "time", "created", "created_at", "start_time")
# The fields that a row's own form is made from; any other is passed on.
TAKEN = {*CHATS, "id", "tools", "functions", "start", "status", "scores", "meta", "trace_format"}
SPELT = {"role", "from", "value", "content", "parts", "type", "data", "kwargs", "lc"}
SPELT |= {"tool_calls", "function_call", "additional_kwargs", "reasoning"}
EMPTY: Json = dict.fromkeys(("task_id", "group_id", "cluster", "reward")) | {"passed": False}


def is_exchange(row: Json) -> bool:
    if "trace_format" in row:
        return False
    if chat := first(row, *CHATS):  # beside a finished conversation, an output is a label
        last = chat[-1] if isinstance(chat, list) and isinstance(chat[-1], dict) else {}
        if "choices" not in row and (last.get("role") == "assistant" or "from" in last):
            return False
    elif first(row, *ASKED) is None:
        return False
    return (
        not row.keys().isdisjoint((*ANSWERED, "choices", "error")) or row.get("type") == "message"
    )


def exchange(row: Json) -> list[Part]:
    """A logged request and response: side by side, each in a field, or mixed in one object."""
    mixed = "choices" in row or row.get("object") == "response" or row.get("type") == "message"
    response, error = (row, row.get("error")) if mixed else _response(row)
    parts = parts_of(_request(row), response)
    used = {*TAKEN, *ASKED, *ANSWERED, "choices", "usage", "system", "instructions", "error"}
    for index, part in enumerate(parts):
        if error:
            part.status = "error"
            part.meta["error"] = error.get("message", error) if isinstance(error, dict) else error
        part.id = first(row, "id") or next(iter(part.responses), None)
        if index:
            part.id, part.responses = part.id and f"{part.id}/{index}", []
        part.meta["format"] = _api(response)
        part.user = part.user or first(row, "user", "user_id")
        _labels(part, row, row.keys() - set(EMPTY) - {"metadata"} if mixed else used)
    return parts


def _request(row: Json) -> Any:
    given = first(row, *ASKED)
    request = unpacked(given)
    if isinstance(request, dict) and not row.keys() & set(CHATS):
        return request.get("body", request)
    if chat := unpacked(first(row, *CHATS)):
        return row | {"messages": chat}
    if not isinstance(given, str) or (isinstance(request, list) and any(map(is_message, request))):
        return row | {"messages": request}
    text = [as_text(row[key]) for key in ("instruction", "question", "input") if row.get(key)]
    earlier = [  # Alpaca's pairs
        {"role": role, "content": content}
        for pair in row.get("history") or ()
        if isinstance(pair, list)
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return row | {"messages": [*earlier, {"role": "user", "content": "\n\n".join(text) or given}]}


def _response(row: Json) -> tuple[Any, Any]:
    """With the error, if the call failed."""
    response, error = first(row, *ANSWERED), row.get("error")
    outer = response if isinstance(response, dict) else {}
    code = str(first(outer, "status_code", "status") or first(row, "status_code", "status"))
    response = outer.get("body", response)
    found = unpacked(response)
    told = found.get("error") if isinstance(found, dict) else None
    if len(code) == 3 and code.isdigit() and code >= "400":
        return None, error or told or f"HTTP {code}"
    if told and isinstance(response, dict) and len(response) == 1:
        return None, error or told
    plain = isinstance(response, str) and isinstance(unpacked(first(row, *ASKED)), str)
    head = found[0] if isinstance(found, list) and found else found
    head = head if isinstance(head, dict) else {}
    is_reply = (
        head.get("role") == "assistant" or head.keys() >= {"object", "id"} or "choices" in head
    )
    if plain and not is_reply:  # an answer to a text is a text, even if it spells JSON
        return {"role": "assistant", "content": response}, error
    return response, error


def _api(response: Any) -> str:
    keys = response.keys() if isinstance(response, dict) else set()
    if "stop_reason" in keys:
        return "anthropic"
    return (
        "openai-responses" if "output" in keys else "openai-chat" if "choices" in keys else "chat"
    )


def conversation(row: Json) -> Part:
    """A trace of ours, a chat row, or ShareGPT."""
    ours = row.get("trace_format") is not None
    if fault := format_fault(row.get("trace_format")):
        is_newer = (number(row["trace_format"]) or 0) > TRACE_FORMAT
        raise Unreadable("newer_format" if is_newer else "malformed", fault)
    raws = unpacked(first(row, *CHATS))
    if not isinstance(raws, list) or not raws:
        raise Unreadable("bad_message", "messages must be a list of objects")
    start = row.get("start") if ours else None
    cut = start if isinstance(start, int) else 0
    prompt = _kept(raws[:cut])
    messages = prompt + _kept(raws[cut:])
    if (system := row.get("system") or row.get("system_prompt")) and not preamble(messages):
        messages[:0] = messages_of([{"role": "system", "content": system}])
    replies = (i for i, message in enumerate(messages) if message["role"] == "assistant")
    part = Part(messages, len(prompt) if start is not None else next(replies, len(messages)))
    part.tools = tools_of(first(row, "tools", "functions", "available_tools"))
    part.id, part.whole = first(row, "id"), not ours or row.get("task_id") is not None
    part.meta["format"] = "stemloop" if ours else "sharegpt" if "from" in raws[0] else "chat"
    known = row.get("status") in ("ok", "truncated", "failed", "error")
    part.status = row["status"] if known else "ok"
    _labels(part, row, TAKEN if known else TAKEN - {"status"})
    return part


def _kept(raws: list[Any]) -> list[Json]:
    """Messages with the fields that we don't know, such as `weight`."""
    messages = messages_of(raws)
    if len(messages) != len(raws):
        return messages
    for index, raw in enumerate(raws):
        if not raw.keys() <= SPELT:
            more = {k: v for k, v in raw.items() if k not in SPELT and v is not None}
            messages[index] = messages[index] | {
                k: v for k, v in more.items() if k not in messages[index]
            }
    return messages


def _labels(part: Part, row: Json, used: Any) -> None:
    """What a row says about its conversation."""
    part.id = None if part.id is None else str(part.id)
    part.fields = {key: value for key, value in row.items() if key not in used}
    meta, scores = unpacked(row.get("meta")), unpacked(row.get("scores"))
    if isinstance(meta, dict):
        part.meta |= meta
    elif meta is not None:
        part.meta["meta"] = meta
    if not isinstance(part.meta.get("joined", []), list) or not all(
        isinstance(value, int | float) for value in part.meta.get("highest", {}).values()
    ):
        raise ValueError("meta.joined must be a list, and meta.highest must hold numbers")
    if "status" in part.fields:
        part.meta["status"] = part.fields.pop("status")
    part.time = part.time or seconds(part.meta.get("time") or first(row, *TIMES))
    if row.get("trace_format") is not None:
        part.scores = scores or {}
        if not all(isinstance(value, int | float | None) for value in part.scores.values()):
            raise ValueError("scores must be numbers")
        return
    if isinstance(scores, list):
        scores = {s["name"]: s.get("value") for s in scores if isinstance(s, dict) and "name" in s}
    if row.get("scores") and not (scores and isinstance(scores, dict)):
        part.meta["scores"], scores = row["scores"], {}
    for name, value in [*(scores or {}).items(), *((k, row[k]) for k in row if is_feedback(k))]:
        score(part, name, unpacked(value))
    extra = row["metadata"] if isinstance(row.get("metadata"), dict) else {}
    found = {
        "session": first(row | extra, "session", "session_id", "conversation_id", "thread_id"),
        "model": row.get("model"),
        "usage": usage_of(row.get("usage")),
        "info": row.get("info") if isinstance(row.get("info"), dict) else None,
    }
    part.meta = {key: value for key, value in found.items() if value} | part.meta


def check(part: Part) -> None:
    """Refuse what `sft` would refuse, so that one row can't spoil the file."""
    messages = part.messages
    head = preamble(messages)
    if part.previous or (head < len(messages) and messages[head]["role"] == "tool"):
        raise Unreadable("no_history", "it carries on a conversation whose start was not logged")
    if part.status == "error":
        return
    asked = next((i for i, message in enumerate(messages) if message["role"] == "user"), None)
    if asked is None:
        raise Unreadable("no_prompt", "it has no message from a user")
    replies = (m for m in messages[max(asked, part.start) :] if m["role"] == "assistant")
    if part.status == "ok" and not any(m["content"].strip() or "tool_calls" in m for m in replies):
        raise Unreadable("no_reply", "it has no reply from the model, or only an empty one")


def row_of(part: Part) -> Json:
    if part.time and part.time >= EARLIEST and "time" not in part.meta:
        part.meta["time"] = iso(part.time)
    row = {"trace_format": TRACE_FORMAT, "id": part.id, "messages": part.messages}
    own = {"scores": part.scores, "status": part.status, "meta": part.meta, "start": part.start}
    return row | {"tools": part.tools, **EMPTY, "turns": []} | part.fields | own
