"""`sample` and `item`: a reply and a task, as these graders see them."""

import copy
import re
from contextlib import suppress
from typing import Any, Self

from stemloop.chat.json_text import loads
from stemloop.chat.message_formats import as_text
from stemloop.chat.messages import clean_messages, to_openai_message
from stemloop.records import Json, Task, Trace, split_reasoning

SAMPLE_FIELDS = ("output_text", "output_json", "output_tools", "choices")


def make_sample(trace: Trace) -> Json:
    """The model's last answer without its reasoning, and all the calls that it made."""
    text, calls = _answer(trace.reply), _openai_calls(trace.tool_calls)
    message = {"role": "assistant", "content": text, "tool_calls": copy.deepcopy(calls)}
    finish = "length" if trace.status == "truncated" else "tool_calls" if calls else "stop"
    sample: Json = {
        "output_text": text,
        "output_json": None,
        "output_tools": calls,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
    }
    with suppress(ValueError):
        sample["output_json"] = loads(text)
    return sample


def make_item(task: Task) -> Json:
    """The task's row. It is a copy, since a grader's code may change it."""
    row: Json = {"id": task.id, "messages": list(map(to_openai_message, task.messages))}
    row |= {key: v for key, v in {"tools": task.tools, "cluster": task.cluster}.items() if v}
    item = copy.deepcopy(row | task.info)
    if message := reference_message(task):
        item["reference"] = ReferenceText.of(message)
    return item


def reference_message(task: Task) -> Json | None:
    """The task's `reference` if it is an assistant message, as `curate` writes it."""
    given = task.info.get("reference")
    if isinstance(given, dict) and given.get("role") == "assistant":
        with suppress(ValueError):
            return clean_messages([given])[0]
    return None


def reads_reference(source: str) -> bool:
    """Whether a `grade` function's source names the field `reference`."""
    return bool(re.search(r"""\w(\[|\.get\()\s*["']reference["']""", source))


class ReferenceText(str):
    """A reference message as its text, to compare with `output_text`. Its keys can be read too.

    A message of calls alone has the text that `output_tools` would have.
    """

    message: Json

    @classmethod
    def of(cls, message: Json) -> Self:
        text = _answer(message["content"])
        calls = _openai_calls([call["function"] for call in message.get("tool_calls", [])])
        reference = cls(as_text(calls) if calls and not text.strip() else text)
        reference.message = {"role": "assistant", "content": text, "tool_calls": calls}
        return reference

    @property
    def is_calls(self) -> bool:
        return bool(self.message["tool_calls"]) and not self.message["content"].strip()

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def _answer(text: str) -> str:
    reasoning, answer = split_reasoning(text)
    return answer.lstrip() if reasoning else answer


def _openai_calls(functions: list[Json]) -> list[Json]:
    """The ids are numbered, so that equal calls have equal text."""
    return [
        {
            "id": f"call_{i}",
            "type": "function",
            "function": {"name": function["name"], "arguments": as_text(function["arguments"])},
        }
        for i, function in enumerate(functions)
    ]
