"""What a model was asked and what it answered, and whether two answers say the same."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from stemloop.chat.messages import clean_messages
from stemloop.envs.reference.compare import compare_replies
from stemloop.formats.parsed_chat import signature
from stemloop.formats.readers import Row
from stemloop.records import Json, split_reasoning


@dataclass(frozen=True)
class Exchange:
    """A trace row, parsed on first use."""

    row: Row

    @cached_property
    def messages(self) -> list[Json]:
        with self.row.locate_errors():
            return clean_messages(self.row.fields.get("messages"))

    @property
    def prompt(self) -> list[Json]:
        return self.messages[: self.row.fields["start"]]

    @property
    def answer(self) -> list[Json]:
        """The model's reply or, in an episode, its replies and what they were answered with."""
        return self.messages[self.row.fields["start"] :]

    @property
    def replies(self) -> list[Json]:
        return [message for message in self.answer if message["role"] == "assistant"]

    @property
    def meta(self) -> Json:
        return self.row.fields.get("meta") or {}

    @property
    def tools(self) -> list[Json]:
        return self.row.fields.get("tools") or []

    @cached_property
    def prompt_key(self) -> str:
        names = sorted(tool["function"]["name"] for tool in self.tools)
        return hash_messages(self.prompt, " ".join(names))


def say_the_same(first: Sequence[Json], second: Sequence[Json]) -> bool:
    """Whether two lists of replies differ only in such things as spacing or the order of keys."""
    return have_the_same_form(first, second) and all(
        signature(a) == signature(b) or all(compare_replies(a, b).values())
        for a, b in zip(first, second, strict=True)
    )


def have_the_same_form(first: Sequence[Json], second: Sequence[Json]) -> bool:
    """A grader may forgive a Markdown fence around JSON, but the app that parses it may not."""

    def fences(replies: Sequence[Json]) -> list[bool]:
        return [split_reasoning(m["content"])[1].lstrip().startswith("```") for m in replies]

    return fences(first) == fences(second)


def hash_messages(messages: Sequence[Json], salt: str) -> str:
    content = b"".join([salt.encode(errors="replace"), *map(signature, messages)])
    return hashlib.sha256(content).hexdigest()
