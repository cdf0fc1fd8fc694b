"""Rows that hold a request apart from its reply: logged calls, and prompts with completions."""

from typing import Any

from stemloop.chat.message_formats import (
    ROLES,
    as_text,
    decode_json,
    first_value,
    has_role_and_body,
    is_message,
    is_truncated_json,
    parse_if_json,
)
from stemloop.errors import Unreadable
from stemloop.formats.feedback import RESPONSE_ID_FIELDS
from stemloop.formats.fields import (
    CHAT_FIELDS,
    INPUT_FIELDS,
    LABEL_FIELDS,
    OUTPUT_FIELDS,
    QUESTION_FIELDS,
    REQUEST_FIELDS,
    SYSTEM_FIELDS,
    TOOL_FIELDS,
    Fields,
)
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.formats.providers import parse_call
from stemloop.formats.scores import is_user_rating, parse_number
from stemloop.formats.streamed_responses import STREAM_STARTS
from stemloop.formats.times import parse_time
from stemloop.records import Json

MILLISECONDS = ("latency_ms", "duration_ms", "elapsed_ms", "response_ms", "response_time_ms")
SECONDS = ("seconds", "latency_s", "latency_seconds", "duration_s", "duration_seconds")
# Fields of a response that was logged in one object with its request.
RESPONSE = {"choices", "candidates", "output", "content", "role", "type", "object", "created"}
RESPONSE |= {"stop_reason", "stop_sequence", "system_fingerprint", "service_tier", "model"}
# Fields of a request that the conversation and its reply's notes now hold.
REQUEST = {"response_format", "tool_choice", "usage", "error", *SYSTEM_FIELDS}
SHAPE = {"model", "response_format", "tool_choice", "previous_response_id", "user"}
_CHOICE = {"message", "delta", "index", "finish_reason", "finishReason"}
_SIGNS = ('"choices"', '"object"', '"role"', '"candidates"')


def unwrap(row: Fields) -> None:
    """Bedrock's invocation log has its bodies one level down."""
    for side, ours in (("input", "request"), ("output", "response")):
        if isinstance(outer := row.given.get(side), dict) and f"{side}ContentType" in outer:
            if (body := outer.get(f"{side}BodyJson")) is None:
                cause = f"Bedrock stored its {side} elsewhere, at {side}BodyS3Path, or not at all"
                raise Unreadable("no_content", cause)
            row.given[ours] = body
            row.used.add(side)
            del row.given[side]
            for own, theirs in (("id", "requestid"), ("model", "modelid"), ("error", "errorcode")):
                if theirs in row.given:
                    row.given.setdefault(own, row.given[theirs])


def is_call(row: Fields) -> bool:
    if (chat := row.get(*CHAT_FIELDS)) is None:
        return row.name(*INPUT_FIELDS) is not None
    if _is_mixed(row) or row.name("target") or row.reply:
        return True
    # Beside a finished conversation, an output is a label.
    last = chat[-1] if isinstance(chat := parse_if_json(chat), list) and chat else {}
    speaker = str(first_value(last, "role", "from")) if isinstance(last, dict) else ""
    finished = ROLES.get(speaker.strip().lower()) == "assistant"
    return not finished and bool(
        row.name(*OUTPUT_FIELDS, "error") or row.blank("response", "reply")
    )


def read_call(row: Fields) -> list[ParsedChat]:
    """A request and its response: side by side, each in a field, or mixed in one object."""
    request = _request(row, whole=True)
    if mixed := _is_mixed(row):
        response, error = row.raw, row.get("error")
    else:
        response, error = _response(row)
    parts = parse_call(request, response)
    row.used |= REQUEST | ({*RESPONSE, "instructions"} if mixed else set())
    given = row.get("response_id", "completion_id", "request_id")
    for index, part in enumerate(parts):
        if error:
            part.status = "error"
            part.meta["error"] = error.get("message", error) if isinstance(error, dict) else error
        name = row.get("id") or next(iter(part.responses), None) or given
        part.id = None if name is None else str(name).strip() + (f"/{index}" if index else "")
        part.meta["format"] = "bedrock" if row.name("modelid") else _api(response)
        part.user = part.user or row.get("user", "user_id")
        if index:
            part.responses = []
        if part.replies:
            _describe(part.replies[-1], row, index)
    return parts


def read_prompt(row: Fields, whole: bool) -> tuple[list[Json], list[Json]]:
    """The messages and tools of a request. With `whole`, an `input` or `context` is part of it."""
    (part,) = parse_call(_request(row, whole), None)
    return part.messages, part.tools


def _is_mixed(row: Fields) -> bool:
    listed = row.get("choices", "candidates")
    head = listed[0] if isinstance(listed, list) and listed else None
    is_choice = isinstance(head, dict) and head.keys() & _CHOICE
    is_anthropic = row.get("type") == "message" and row.get("role") == "assistant"
    return bool(is_choice) or is_anthropic or row.get("object") == "response"


def is_api_log(row: Fields) -> bool:
    """Whether it holds a provider's request or response, and not just texts."""
    request, response = (
        parse_if_json(row.get(*REQUEST_FIELDS)),
        row.get("response", "response_body"),
    )
    # A text that spells an object may be what the model wrote.
    is_body = isinstance(response, dict) or _is_reply(parse_if_json(response))
    return is_body or isinstance(request, dict) or _is_mixed(row)


def _request(row: Fields, whole: bool) -> Json:
    """As a provider's request, with the settings that the row has beside it."""
    # In a data set, a column such as `config` or `instructions` is not for the model.
    named = {*SHAPE, "instructions"} if row.name(*INPUT_FIELDS) == "input" else SHAPE
    settings = row.raw if is_api_log(row) else {k: row.given[k] for k in named if k in row.given}
    settings = settings | {"system": row.get(*SYSTEM_FIELDS), "tools": row.get(*TOOL_FIELDS)}
    if (chat := row.take(*CHAT_FIELDS)) is not None:
        return settings | {"messages": decode_json(chat, "messages")}
    name = row.name(*INPUT_FIELDS) or ""
    given = row.take(name)
    spelt = parse_if_json(given)
    head = spelt[0] if isinstance(spelt, list) and spelt else spelt
    if is_message(head) if spelt is given else has_role_and_body(head):
        return settings | {"messages": spelt}
    holds_chat = (
        isinstance(spelt, dict) and name not in QUESTION_FIELDS and spelt.keys() & CHAT_FIELDS
    )
    if holds_chat or (isinstance(spelt, dict) and (spelt is given or name in REQUEST_FIELDS)):
        body = parse_if_json(spelt.get("body", spelt))
        beside = {key: settings[key] for key in ("system", "tools") if settings[key]}
        return beside | {key: value for key, value in body.items() if value is not None}
    if name in REQUEST_FIELDS and is_truncated_json(given):
        raise Unreadable("cut_off", "the input is not valid JSON; the exporter may have cut it")
    if isinstance(given, list):
        return settings | {"messages": given}
    texts = [given]
    if whole:
        lead = [row.take("instruction")] if name in ("question", "problem") else []
        texts = [*lead, given, row.take("input"), row.take("context")]  # as in Alpaca and Dolly
    text = "\n\n".join(dict.fromkeys(as_text(text) for text in texts if text is not None))
    earlier = _history(row) if whole else []
    return settings | {"messages": [*earlier, {"role": "user", "content": text}]}


def _history(row: Fields) -> list[Json]:
    given = row.get("history")
    if isinstance(given, str) and not given.lstrip().startswith("["):
        return []  # a column of text, such as a patient's
    history = decode_json(row.take("history") or [], "history")
    if isinstance(history, list) and all(map(is_message, history)):
        return history
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise ValueError("history must be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    return [{"role": r, "content": c} for pair in history for r, c in zip(roles, pair, strict=True)]


def _response(row: Fields) -> tuple[Any, Any]:
    """With the error, if the call failed."""
    if row.reply:
        return row.reply, None
    rated = any(is_user_rating(key) or key in ("scores", "passed") for key in row.given)
    logged = row.name(*REQUEST_FIELDS) is not None
    names = [n for n in OUTPUT_FIELDS if n != "target" or not (rated or logged)] + ["target"]
    name = row.name(*(["response", "response_body"] if logged else []), *names) or ""
    if name in LABEL_FIELDS and row.name("question") and row.name("choices", "options"):
        name = ""  # a letter means nothing without the choices, which the mcq environment shows
    if name in LABEL_FIELDS and row.blank("response", "reply"):
        name = ""  # the logged reply is empty, and the label is not its stand-in
    response, error = row.get(name), row.get("error")
    if rated or name not in LABEL_FIELDS:  # once it has been rated, an answer is some model's
        row.used.add(name)
    outer = response if isinstance(response, dict) else {}
    code = str(first_value(outer, "status_code", "status") or row.get("status_code", "status"))
    if "status_code" in outer or logged:
        response = outer.get("body", response)
    found = parse_if_json(response)
    told = found.get("error") if isinstance(found, dict) else None
    if len(code) == 3 and code.isdigit() and code >= "400":
        return None, error or told or f"HTTP {code}"
    if (told and isinstance(response, dict) and len(response) == 1) or code == "failure":
        return None, error or told or row.get("error_str") or "the call failed"
    if isinstance(response, list) and not all(isinstance(item, dict) for item in response):
        raise Unreadable("bad_message", f"{name} is a list; a reply must be text or messages")
    if response is None or isinstance(response, dict | list):
        return response, error
    if _is_reply(found) or (logged and isinstance(found, dict)):
        return found, error
    return {"role": "assistant", "content": response}, error  # even if the text spells JSON


def _is_reply(found: Any) -> bool:
    """Whether a text, or what it spells, is a provider's response and not the model's words."""
    if isinstance(found, str):
        streamed = found.startswith(('data: {"', *(f"event: {name}" for name in STREAM_STARTS)))
        return streamed or (
            is_truncated_json(found) and any(sign in found[:300] for sign in _SIGNS)
        )
    head = found[0] if isinstance(found, list) and found else found
    if not isinstance(head, dict):
        return False
    listed = first_value(head, "choices", "candidates")
    has_choices = isinstance(listed, list) and any(
        isinstance(one, dict) and one.keys() & _CHOICE for one in listed
    )
    said = head.get("role") == "assistant" and not head.keys().isdisjoint(("content", "tool_calls"))
    return said or has_choices or head.keys() >= {"object", "id"}


def _describe(reply: Json, row: Fields, choice: int) -> None:
    own = reply.get("meta", {})
    names = [own.pop("id", None), *map(row.get, RESPONSE_ID_FIELDS)]
    names = [str(name).strip() for name in names if name is not None]
    if ids := [f"{name}/{choice}" if choice else name for name in dict.fromkeys(names)]:
        own = {"id": ids[0]} | own | ({"other_ids": ids[1:]} if ids[1:] else {})
    if model := row.get("model"):
        own.setdefault("model", model)
    if (took := _seconds(row)) is not None:
        own["seconds"] = round(took, 6)
    if own:
        reply["meta"] = own


def _seconds(row: Fields) -> float | None:
    """A field such as `latency` does not say its unit, so it stays as it is."""
    if (took := parse_number(row.take(*MILLISECONDS))) is not None:
        return took / 1000
    if (took := parse_number(row.take(*SECONDS))) is not None:
        return took
    began, ended = (parse_time(row.get(f"{n}_time", f"{n}time")) for n in ("start", "end"))
    return ended - began if began and ended else None


def _api(response: Any) -> str:
    last = response[-1] if isinstance(response, list) and response else response  # of a stream
    keys = last.keys() if isinstance(last, dict) else set()
    signs = {
        "stop_reason": "anthropic",
        "candidates": "gemini",
        "stopReason": "bedrock",
        "output": "openai-responses",
        "choices": "openai-chat",
    }
    return next((name for key, name in signs.items() if key in keys), "chat")
