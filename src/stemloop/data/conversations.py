"""Conversations to imitate. Each is a Task whose `info["trained"]` lists the messages to learn."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stemloop.chat.messages import clean_messages, clean_tools, decoded
from stemloop.errors import InputError
from stemloop.records import Json, Task
from stemloop.store.files import to_json
from stemloop.store.rows import Row, read_rows
from stemloop.store.traces import check_format

log = logging.getLogger("stemloop")

SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}
ASKED = ("prompt", "instruction", "question", "problem", "input")
ANSWERED = ("completion", "target", "output", "response", "reply", "solution", "answer")


def read_conversations(
    source: str, last_only: bool, unpassed: bool = False
) -> tuple[list[Task], dict[str, str]]:
    """The conversations, and the file and line of each by id."""
    rows = read_rows(source)
    whole = [row for row in rows if not _unfinished(row)]
    if not whole:
        raise InputError(f"{source}: every trace was cut off or failed, so none can be imitated")
    if len(whole) < len(rows):
        note = "%s: left out %d of %d traces that were cut off or failed"
        log.warning(note, source, len(rows) - len(whole), len(rows))
    good = [row for row in whole if unpassed or not _did_not_pass(row)]
    if not good:
        raise InputError(
            f"{source}: no trace passed, so none can be imitated. To learn from them all the same, "
            "remove that field: jq -c 'del(.passed)'"
        )
    if len(good) < len(whole):
        note = "%s: left out %d of %d traces that did not pass"
        log.warning(note, source, len(whole) - len(good), len(whole))
    found = []
    for row in good:
        with row.blamed():
            found.append(_checked(row, conversation_of(row, last_only)))
    return _joined(found), {str(row.number): row.where for row in good}


def _checked(row: Row, task: Task) -> Task:
    # In a trace of ours, an empty message is what was logged, and no misspelt key.
    asked = any(m["role"] == "user" and m["content"].strip() for m in task.messages)
    if not asked and not row.has("trace_format"):
        raise ValueError("the user's message is empty; its text belongs in content")
    if row.has("question") and row.get("choices", "options") is not None:
        raise ValueError(
            "the model would not see these choices; first run: "
            "stemloop tasks --env mcq --data FILE --traces answers.jsonl"
        )
    return task


def _unfinished(row: Row) -> bool:
    return row.has("trace_format") and row.get("status") in ("truncated", "failed", "error")


def _did_not_pass(row: Row) -> bool:
    """A trace of ours that was never graded also says `passed: false`."""
    graded = row.get("reward") is not None and bool(row.get("scores"))
    return row.get("passed") is False and (graded or not row.has("trace_format"))


def conversation_of(row: Row, last_only: bool) -> Task:
    check_format(row)
    outer = row
    if isinstance(inner := _structured(row.get("input")), dict) and "messages" in inner:
        row = replace(row, fields={**row.fields, "input": None, **inner})
    prompt, reply = _sides(row)
    if isinstance(start := outer.get("start"), int) and outer.has("trace_format") and not prompt:
        prompt, reply = reply[:start], reply[start:]
    messages = clean_messages(prompt) if prompt else []
    if (system := row.get("system_prompt", "system")) and _role([*prompt, *reply][0]) != "system":
        messages.insert(0, {"role": "system", "content": str(system)})
    first = len(messages)
    # OpenAI's fine-tuning rows mark a message that is not to be learned with a weight of 0.
    skipped = [m for raw in reply if raw.get("weight") == 0 for m in clean_messages([raw])]
    messages += clean_messages(reply)
    asked = next((i for i, m in enumerate(messages) if m["role"] == "user"), len(messages))
    trained = [
        i
        for i, m in enumerate(messages)
        if i >= max(first, asked) and m["role"] == "assistant"
        if m["content"].strip() or m.get("tool_calls")
    ]
    if skipped and len(messages) - first == len(reply):
        trained = [i for i in trained if reply[i - first].get("weight") != 0]
    elif skipped:
        trained = [i for i in trained if messages[i] not in skipped]
    if not trained:
        raise ValueError("nothing to learn: no assistant's reply follows a user's message")
    tools = clean_tools(row.get("tools", "available_tools", "functions"))
    info = {"trained": trained[-1:] if last_only else trained}
    cluster = None if row.get("cluster") is None else str(row.get("cluster"))
    return Task(str(row.number), messages[: trained[-1] + 1], tools, info, cluster)


def _sides(row: Row) -> tuple[list[Json], list[Json]]:
    """The messages that are only context, and those that may be learned."""
    answer = row.get(*ANSWERED)
    if (chat := row.get("messages", "conversations", "conversation")) is not None:
        messages = _chat(decoded(chat, "messages"))
        if answer is None or (_role(messages[-1]) == "assistant" and row.get("target") is None):
            return [], messages
        return messages, _turn(answer, "assistant")
    if answer is None and (blank := [name for name in ANSWERED if row.has(name)]):
        raise ValueError(f"nothing to learn: its {blank[0]} is empty")
    if (question := row.get(*ASKED)) is None or answer is None:
        have = ", ".join(key for key, value in row.fields.items() if value not in (None, ""))
        raise ValueError(
            "a row needs messages, conversations, prompt and completion, instruction and output, "
            f"or input and target; this one has {have[:200]}"
        )
    if isinstance(_structured(question), str):
        for name in ("input", "context"):  # as in Alpaca and Dolly
            if (more := row.get(name)) not in (None, row.get(*ASKED)):
                question = f"{question}\n\n{more if isinstance(more, str) else to_json(more)}"
    history = decoded(row.get("history") or [], "history")
    if not isinstance(history, list) or any(
        not isinstance(p, list) or len(p) != 2 for p in history
    ):
        raise ValueError("history must be a list of [question, answer] pairs")
    earlier = [
        m for asked, said in history for m in _turn(asked, "user") + _turn(said, "assistant")
    ]
    return earlier + _turn(question, "user"), _turn(answer, "assistant")


def _structured(value: Any) -> Any:
    """A CSV cell may spell messages in JSON; any other text is itself."""
    try:
        spelt = decoded(value, "it")
    except ValueError:
        return value
    head = spelt[0] if isinstance(spelt, list) and spelt else spelt
    keys = head.keys() if isinstance(head, dict) else set()
    is_chat = "messages" in keys or ("role" in keys and {"content", "tool_calls"} & keys)
    return spelt if is_chat else value


def _turn(value: Any, role: str) -> list[Json]:
    value = _structured(value)
    if isinstance(value, list | dict):
        return _chat(value if isinstance(value, list) else [value])
    return [{"role": role, "content": value}]


def _chat(raw: Any) -> list[Json]:
    if not isinstance(raw, list) or not raw or not all(isinstance(m, dict) for m in raw):
        raise ValueError('messages must be a list of {"role", "content"} objects')
    return [_from_sharegpt(m) if "from" in m else m for m in raw]


def _from_sharegpt(raw: Json) -> Json:
    speaker, value = str(raw["from"]).strip().lower(), raw.get("value")
    if speaker != "function_call":
        return {**raw, "role": SPEAKERS.get(speaker, speaker), "content": value}
    calls = decoded(value, "a function_call")
    return {**raw, "role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}


def _role(message: Json) -> str:
    return str(message.get("role")).strip().lower()


def _joined(rows: Sequence[Task]) -> list[Task]:
    """Rows that each teach one turn of the same conversation become that conversation."""
    hosts: dict[bytes, list[Task]] = defaultdict(list)
    kept = []
    for row in sorted(rows, key=lambda row: -len(row.messages)):
        digest, prefixes = hashlib.sha256(ascii(row.tools).encode()), []
        for message in row.messages:
            digest.update(ascii(message).encode())
            prefixes.append(digest.digest())
        own, free = row.info["trained"], hosts[prefixes[-1]]
        host = next((h for h in reversed(free) if set(own).isdisjoint(h.info["trained"])), None)
        if host:
            host.info["trained"] = sorted(host.info["trained"] + own)
            free.remove(host)
            continue
        kept.append(row)
        for i, message in enumerate(row.messages):
            if message["role"] == "assistant" and i not in own:
                hosts[prefixes[i]].append(row)
    return sorted(kept, key=lambda row: int(row.id))
