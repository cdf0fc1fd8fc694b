"""What makes one conversation unfit to imitate."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import orjson
from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from stemloop.chat.messages import split_reasoning
from stemloop.config.curation import CurateConfig
from stemloop.data.curate.chats import Chat
from stemloop.data.curate.spool import encoded
from stemloop.records import Json

Fault = tuple[str, str]  # a reason and its detail

# All of the reply: one that gives a reason or an alternative is an answer.
REFUSAL = re.compile(
    r"(?:(?:(?:i'm |i am )?(?:so |really |very )?sorry|i apologi[sz]e|unfortunately|i'm afraid"
    r"|as an ai(?: language model)?)[,.!]? (?:but )?)*"
    r"(?:i (?:can't|cannot|can not|won't|will not)|(?:i'm|i am) (?:unable|not able) to) "
    r"(?:be able to )?(?:help|assist|comply|do|answer|provide|fulfil+|continue)"
    r"(?: (?:you|with|that|this|it|your|the|request|question|information|assistance|help|here))*"
    r"[.!]?(?: sorry[.!]?)?"
)


def check_structure(chat: Chat, own: int) -> None:
    """Messages before `own` were given to the model, and are not its fault."""
    if _pairing(chat.messages[chat.first_reply : own]):
        chat.start = own  # few-shot calls, which have no results, are not to be learned
    if chat.status in ("failed", "error"):
        chat.fail("error", str(chat.meta.get("error") or "the episode failed"))
    elif chat.status == "truncated":
        chat.reason = ""  # being cut off explains a broken call
        chat.fail("truncated", "the reply was cut off")
    elif not chat.reason:
        messages = chat.messages[own:]
        fault = _ending(chat, own) or _pairing(messages) or call_fault(messages, chat.tools)
        if fault:
            chat.fail(*fault)


def _ending(chat: Chat, own: int) -> Fault | None:
    last = chat.messages[-1]
    if last["role"] != "assistant" or own >= len(chat.messages) or last.get("weight") == 0:
        return "no_reply", "it does not end with a reply to learn"
    if chat.meta.get("broken_calls"):
        return "bad_call", "a call could not be parsed"
    if last.get("tool_calls"):
        return None
    reasoning, answer = split_reasoning(last["content"])
    if reasoning and "</think>" not in reasoning:
        return "truncated", "its reasoning never ends"
    if not (answer := answer.strip()):
        return "empty_reply", "the last reply is empty"
    if answer.rfind("<tool_call>") > answer.rfind("</tool_call>"):
        return "truncated", "a <tool_call> never ends"
    refuses = len(answer) < 200 and REFUSAL.fullmatch(answer.lower().replace("\u2019", "'"))
    if refuses and chat.info.get("expected_calls") != []:
        return "refusal", "the last reply is a bare refusal"
    return None


def _pairing(messages: Sequence[Json]) -> Fault | None:
    """Calls in the last message are the answer itself, and need no result."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            if waiting:
                return "dangling_call", f"nothing answers the call of {_name(waiting[0])}"
            waiting = list(message.get("tool_calls", ()))
            continue
        key = message.get("tool_call_id")
        match = next((c for c in waiting if key is None or c.get("id", key) == key), None)
        if match is None:
            return "orphan_result", "a tool's result answers no call"
        waiting.remove(match)
    return None


def _name(call: Json) -> str:
    return str(call["function"]["name"])


def call_fault(messages: Sequence[Json], tools: list[Json]) -> Fault | None:
    """A log without schemas can't be checked."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    for call in calls_in(messages) if tools else ():
        name = call["name"]
        if name not in schemas:
            return "unknown_tool", f"{name} is not on offer"
        if problem := _mismatch(encoded(schemas[name]), call["arguments"]):
            return "bad_call", f"{name}: {problem}"
    return None


def calls_in(messages: Sequence[Json]) -> Iterator[Json]:
    return (call["function"] for m in messages for call in m.get("tool_calls", ()))


def _mismatch(schema: bytes, arguments: Json) -> str | None:
    validator = _validator(schema)
    try:
        error = next(validator.iter_errors(arguments), None) if validator else None
    except (Unresolvable, RecursionError):
        return None
    return error and f"{error.json_path}: {error.message}"


@lru_cache(4096)
def _validator(text: bytes) -> Any:
    """None for what is not JSON Schema. The empty registry keeps a $ref from being fetched."""
    schema = orjson.loads(text)
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        return None
    kind = validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
    except (SchemaError, RecursionError):
        return None
    return kind(schema, registry=Registry())


def check_ratings(chat: Chat, config: CurateConfig) -> None:
    for name, floor in floors(config).items():
        if (value := chat.scores.get(name)) is not None and value < floor:
            reason = "feedback" if name == "feedback" else "score"
            chat.fail(reason, f"{name} is {value:g}, below {floor:g}")
    if chat.passed is False:
        reward = "" if chat.reward is None else f", with a reward of {chat.reward:.3g}"
        chat.fail("grader", f"it did not pass{reward}")


def floors(config: CurateConfig) -> dict[str, float]:
    return {"feedback": config.min_feedback} | config.min_scores


def verdicts(chat: Chat, config: CurateConfig) -> int:
    """How many of the filters had something to go by."""
    rated = sum(chat.scores.get(name) is not None for name in floors(config))
    return rated + (chat.passed is not None)
