"""The names under which rows hold their prompt, reply and tools."""

from functools import lru_cache
from typing import Any

from stemloop.chat.message_formats import is_cut
from stemloop.formats.tables import plain_name
from stemloop.records import Json

CHATS = ("messages", "conversations", "conversation", "traj")
REQUESTS = ("request", "request_body")
PROMPTS = ("prompt", "question", "problem")
ASKED = (*REQUESTS, *PROMPTS, "instruction", "query", "input", "inputs")
# A data set's answer is the reply to learn, and also the label of its task.
LABELS = ("solution", "answer")
REPLIES = ("completion", "target", "output", "outputs", "response", "response_body", "reply")
ANSWERED = (*REPLIES, *LABELS)
CHOSEN = ("chosen", "preferred_output", "chosen_response", "chosen_messages")
TOOLS = ("tools", "available_tools", "functions")
SYSTEM = ("system_prompt", "system", "system_instruction", "systeminstruction")
AMBIGUOUS = {*CHATS[1:], *REQUESTS, "functions"}

_plain = lru_cache(4096)(plain_name)


class Fields:
    """A row, whatever the case of its names. It remembers which fields were used up."""

    def __init__(self, raw: Json) -> None:
        self.raw = raw
        self.given = {_plain(k): v for k, v in raw.items() if v is not None and v != ""}
        self.used: set[str] = set()
        self.reply: list[Json] | None = None  # where a data set spells it in a way of its own
        # Beside a prompt, these may be plain columns, such as the id of a conversation.
        for name in self.given.keys() & AMBIGUOUS:
            others = self.given.keys() & {*CHATS, *ASKED} - AMBIGUOUS
            if others and not _is_structured(self.given[name]):
                del self.given[name]
        if "contents" in self.given and self.name(*CHATS, *ASKED) is None:  # Gemini's messages
            contents = self.take("contents")
            is_text = isinstance(contents, str) and not contents.startswith("[{")
            self.given["messages"] = (
                [{"role": "user", "content": contents}] if is_text else contents
            )

    @property
    def holds_conversation(self) -> bool:
        return self.name(*CHATS, *ASKED, *CHOSEN) is not None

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
        present = {_plain(key) for key, value in self.raw.items() if value in (None, "")}
        return next((name for name in names if name in present), None)

    def rest(self) -> Json:
        return {key: value for key, value in self.raw.items() if _plain(key) not in self.used}


def _is_structured(value: Any) -> bool:
    """An object or a list of objects, or text that begins like one."""
    if isinstance(value, list):
        return all(isinstance(item, dict) for item in value)
    return isinstance(value, dict) or is_cut(value)
