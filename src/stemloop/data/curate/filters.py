"""Checks that make a reply unfit to learn. A fault masks only the replies that it affects."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema_rs
import msgspec

from stemloop.chat.json_text import dumps, loads
from stemloop.data.curate.chat import Chat, Fault
from stemloop.data.curate.config import CurateConfig
from stemloop.data.curate.tasks import find_labels
from stemloop.data.curate.text_cache import cache_last
from stemloop.formats.parsed_chat import first_index
from stemloop.formats.providers import reply_constraints
from stemloop.formats.verdicts import MinScores, Verdict, reply_verdicts
from stemloop.records import Json, split_reasoning

# It must match the whole reply: a refusal that gives a reason or an alternative is an answer.
REFUSAL = re.compile(
    r"(?:(?:(?:i'm |i am )?(?:so |really |very )?sorry|i apologi[sz]e|unfortunately|i'm afraid"
    r"|as an ai(?: language model)?)[,.!]? (?:but )?)*"
    r"(?:i (?:can't|cannot|can not|won't|will not)|(?:i'm|i am) (?:unable|not able) to) "
    r"(?:be able to )?(?:help|assist|comply|do|answer|provide|fulfil+|continue)"
    r"(?: (?:you|with|that|this|it|your|the|request|question|information|assistance|help|here))*"
    r"[.!]?(?: sorry[.!]?)?"
)


def check_structure(chat: Chat, prefixes: tuple[int, int]) -> None:
    """Set the chat's message indices (see `Chat`), and mask its broken replies."""
    messages, (chat.few_shot_end, chat.shared_end) = chat.messages, prefixes
    requests = [i for i in range(chat.few_shot_end, len(messages)) if messages[i]["role"] == "user"]
    if not any(messages[i]["content"].strip() for i in requests):
        return chat.fail("no_prompt", "it has no request from a user")
    ends = [i for i, m in enumerate(messages) if m["role"] == "assistant"] + [len(messages)]
    chat.first_real = next(i for i in ends if i > requests[0] and i >= (chat.start or 0))
    if chat.first_real < len(messages) and not chat.broken and chat.is_rated:
        requests = [i for i in requests if i < ends[-2]]  # a last "Thanks!" is no request
    chat.prompt_end = chat.first_real if chat.start else next(i for i in ends if i > requests[-1])
    if chat.prompt_end == len(messages) and not chat.broken and find_labels(chat.info):
        # A labelled prompt, whose history may hold bad replies.
        chat.start = chat.first_real = chat.prompt_end
    if _find_unpaired(messages, chat.first_reply, chat.first_real):
        chat.start = chat.first_real  # few-shot calls, which have no results, are not to be learned
    first = max(chat.first_reply, first_index(messages, "user"))
    chat.replies, chat.masks = [i for i in ends[:-1] if i >= first], [""] * len(messages)

    found = _find_unpaired(messages, chat.first_real, len(messages))
    chat.paired_end, unpaired = found or (len(messages), None)
    unfinished = _unfinished_replies(chat)
    faults = {
        i: unfinished.get(i)
        or _reply_fault(chat, i)
        or (unpaired if i >= chat.paired_end else None)
        or schema_fault(messages[i], chat.tools, _response_format(chat, i))
        for i in chat.replies
    }
    chat.mask({i: fault for i, fault in faults.items() if fault})
    if chat.learnable:
        return
    if chat.status != "ok":
        chat.fail(*_status_fault(chat, chat.status))
    chat.fail(*(("bad_call", chat.detail) if chat.broken else ("no_reply", "it has no reply")))


def _verdicts(chat: Chat, min_scores: MinScores) -> dict[int, Verdict]:
    status = chat.status
    # In a log, a last call that failed or is unreadable does not affect earlier replies.
    if not chat.task_id and (chat.broken or chat.messages[-1]["role"] != "assistant"):
        status = "ok" if status == "error" or (chat.broken and status == "truncated") else status
    start = chat.first_reply
    return reply_verdicts(chat.messages, start, chat.scores, min_scores, chat.passed, status)


def _unfinished_replies(chat: Chat) -> dict[int, Fault]:
    if chat.status == "ok" and not any("status" in meta for meta in chat.message_metas):
        return {}
    reasons = ((i, verdict.reason) for i, verdict in _verdicts(chat, {}).items())
    return {i: _status_fault(chat, why) for i, why in reasons if why in ("error", "truncated")}


def _status_fault(chat: Chat, status: str) -> Fault:
    if status == "truncated":
        return "truncated", "the reply was cut off"
    return "error", str(chat.meta.get("error") or "the episode failed")


def _reply_fault(chat: Chat, at: int) -> Fault | None:
    message = chat.messages[at]
    if chat.meta.get("broken_calls"):  # it does not say in which reply
        return "bad_call", "a call could not be parsed"
    if message.get("tool_calls"):
        return None
    reasoning, answer = split_reasoning(message["content"])
    if reasoning and "</think>" not in reasoning:
        return "truncated", "its reasoning never ends"
    if not (answer := answer.strip()):
        return "empty_reply", "the reply is empty"
    if answer.rfind("<tool_call>") > answer.rfind("</tool_call>"):
        return "truncated", "a <tool_call> never ends"
    if len(answer) < 200 and REFUSAL.fullmatch(answer.lower().replace("\u2019", "'")):
        is_preferred = chat.is_correction or "rejected" in chat.meta_at(at)
        labels = chat.info | chat.labels(at)
        if not is_preferred and labels.get("expected_calls") != []:
            return "refusal", "the reply is a bare refusal"
    return None


def _find_unpaired(messages: Sequence[Json], start: int, end: int) -> tuple[int, Fault] | None:
    """The index and fault of the first call with no result, or result with no call.

    It invalidates all that follows. Calls in the last reply are the answer, and need no result.
    """
    caller = start
    waiting: list[Json] = []
    for i in range(start, end):
        if (message := messages[i])["role"] != "tool":
            if waiting:
                name = waiting[0]["function"]["name"]
                return caller, ("dangling_call", f"nothing answers the call of {name}")
            caller, waiting = i, list(message.get("tool_calls", ()))
            continue
        key = message.get("tool_call_id")
        for call in waiting:
            if key is None or call.get("id", key) == key:
                waiting.remove(call)
                break
        else:
            return caller if waiting else i, ("orphan_result", "a tool's result answers no call")
    return None


def schema_fault(reply: Json, tools: list[Json], response_format: Any) -> Fault | None:
    """Check a reply's calls against any logged tools, or its answer against `response_format`."""
    if not (calls := reply.get("tool_calls")):
        return _format_fault(reply, response_format) if response_format else None
    for call in calls if tools else ():
        name = call["function"]["name"]
        if name not in (offered := _schemas(tools)):
            return "unknown_tool", f"{name} is not among the tools"
        if mismatch := _schema_error(call["function"]["arguments"], offered[name]):
            return "bad_call", f"{name}: {mismatch}"
    return None


@cache_last
def _schemas(tools: list[Json]) -> dict[str, bytes]:
    return {tool["function"]["name"]: dumps(tool["function"].get("parameters")) for tool in tools}


def _response_format(chat: Chat, at: int) -> Any:
    """The reply's `response_format` or, for the last reply, the row's."""
    requested = chat.meta_at(at).get("response_format")
    if requested or at != chat.replies[-1]:
        return requested
    return chat.extra.get("response_format") or chat.meta.get("response_format")


def _format_fault(reply: Json, response_format: Any) -> Fault | None:
    wanted = reply_constraints({"response_format": response_format}).get("response_format")
    if not wanted:
        return None
    try:  # not `loads`, which would let NaN pass
        value = msgspec.json.decode(split_reasoning(reply["content"])[1])
    except (ValueError, RecursionError):
        return "bad_format", "the request asks for JSON, and the reply is not valid JSON"
    spec = wanted.get("json_schema")
    if isinstance(spec, dict) and (mismatch := _schema_error(value, dumps(spec.get("schema")))):
        return "bad_format", f"response_format: {mismatch}"
    return None


def _schema_error(value: Any, schema: bytes) -> str | None:
    validator = _validator(schema)
    if not validator or validator.is_valid(value):
        return None
    error = next(validator.iter_errors(value))
    return ".".join(["$", *map(str, error.instance_path)]) + f": {error.message}"


@lru_cache(4096)
def _validator(text: bytes) -> jsonschema_rs.Validator | None:
    """None if it is not valid JSON Schema, or refers to a remote schema."""
    if not isinstance(schema := loads(text), dict):
        return None
    if "json-schema.org/draft" not in str(schema.get("$schema")):
        schema.pop("$schema", None)
    try:
        return jsonschema_rs.validator_for(schema, validate_formats=False, retriever=_never_fetch)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None


def _never_fetch(uri: str) -> NoReturn:
    raise ValueError(f"{uri} is not fetched")


def apply_ratings(chat: Chat, min_scores: MinScores) -> None:
    """Mask the replies that are known to be bad, and note those that are approved."""
    marked = any("weight" in message for message in chat.messages) or "corrects" in chat.meta
    has_ratings = marked or chat.message_metas or chat.scores or chat.passed is not None
    if not (chat.prompt_end and has_ratings):
        return
    verdicts = _verdicts(chat, min_scores)
    good = ("approved", "unrated") if chat.is_correction else ("approved",)
    chat.approved = [i for i in chat.replies if verdicts[i].kind in good]
    chat.mask({i: (v.reason, v.detail) for i in chat.replies if not (v := verdicts[i]).learnable})
    # Beside a hosted model, ours would learn its own mistakes as if they were the teacher's.
    own = [i for i in chat.replies if chat.meta_at(i).get("side") == "ours"]
    fault = "own_reply", "the replacement model gave it, and no one approved it"
    chat.mask({i: fault for i in own if i not in chat.approved})


def configured_min_scores(config: CurateConfig) -> dict[str, float]:
    """The minimums that the user set. Feedback has a default, but only on a scale of 0 to 1."""
    given = "min_feedback" in config.model_fields_set
    return ({"feedback": config.min_feedback} if given else {}) | config.min_scores
