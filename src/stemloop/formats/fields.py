"""The names under which rows hold their prompt, reply and tools."""

import re
from functools import lru_cache
from typing import Any

from stemloop.chat.message_formats import is_truncated_json
from stemloop.records import Json

CHAT_FIELDS = ("messages", "conversations", "conversation", "traj")
REQUEST_FIELDS = ("request", "request_body")
QUESTION_FIELDS = ("prompt", "question", "problem")
INPUT_FIELDS = (*REQUEST_FIELDS, *QUESTION_FIELDS, "instruction", "query", "input", "inputs")
# A data set's answer is the reply to learn, and also the label of its task.
LABEL_FIELDS = ("solution", "answer")
REPLY_FIELDS = ("completion", "target", "output", "outputs", "response", "response_body", "reply")
OUTPUT_FIELDS = (*REPLY_FIELDS, *LABEL_FIELDS)
CHOSEN_FIELDS = ("chosen", "preferred_output", "chosen_response", "chosen_messages")
TOOL_FIELDS = ("tools", "available_tools", "functions")
SYSTEM_FIELDS = ("system_prompt", "system", "system_instruction", "systeminstruction")
AMBIGUOUS_FIELDS = {*CHAT_FIELDS[1:], *REQUEST_FIELDS, "functions"}


@lru_cache(4096)
def normalize_name(key: str) -> str:
    """Lower-case a field name and join its words with underscores."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


class Fields:
    """A row, whatever the case of its names. It remembers which fields were used up."""

    def __init__(self, raw: Json) -> None:
        self.raw = raw
        self.given = {normalize_name(k): v for k, v in raw.items() if v is not None and v != ""}
        self.used: set[str] = set()
        self.reply: list[Json] | None = None  # where a data set spells it in a way of its own
        # Beside a prompt, these may be plain columns, such as the id of a conversation.
        for name in self.given.keys() & AMBIGUOUS_FIELDS:
            others = self.given.keys() & {*CHAT_FIELDS, *INPUT_FIELDS} - AMBIGUOUS_FIELDS
            if others and not _is_structured(self.given[name]):
                del self.given[name]
        if (
            "contents" in self.given and self.name(*CHAT_FIELDS, *INPUT_FIELDS) is None
        ):  # Gemini's messages
            contents = self.take("contents")
            is_text = isinstance(contents, str) and not contents.startswith("[{")
            self.given["messages"] = (
                [{"role": "user", "content": contents}] if is_text else contents
            )

    @property
    def holds_conversation(self) -> bool:
        return self.name(*CHAT_FIELDS, *INPUT_FIELDS, *CHOSEN_FIELDS) is not None

    def name(self, *names: str) -> str | None:
        """The first of these fields that has a value."""
        for name in names:
            if name in self.given:
                return name
        return None

    def get(self, *names: str) -> Any:
        for name in names:
            if name in self.given:
                return self.given[name]
        return None

    def take(self, *names: str) -> Any:
        if (name := self.name(*names)) is None:
            return None
        self.used.add(name)
        return self.given[name]

    def blank(self, *names: str) -> str | None:
        """The first of these fields that is there, but empty."""
        present = {normalize_name(key) for key, value in self.raw.items() if value in (None, "")}
        return next((name for name in names if name in present), None)

    def rest(self) -> Json:
        return {
            key: value for key, value in self.raw.items() if normalize_name(key) not in self.used
        }


def _is_structured(value: Any) -> bool:
    """An object or a list of objects, or text that begins like one."""
    if isinstance(value, list):
        return all(isinstance(item, dict) for item in value)
    return isinstance(value, dict) or is_truncated_json(value)
