"""The `meta` of messages, taken off them for redaction and then put back.

Corrections, comments and labels are redacted like the messages. Token counts, latencies and scores
are not: one of them may equal a PIN by chance.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stemloop.records import Json

NAME_FIELDS = ("id", "model")
NUMERIC_FIELDS = ("usage", "seconds", "scores", "highest")
VOLATILE = ("id", "usage", "seconds")  # these differ between two logs of the same turn


class MessageMeta:
    def __init__(self, messages: Sequence[Json]) -> None:
        self.messages = list(messages)  # without their meta
        self.notes: list[Json] = []  # of each meta, the fields that may hold any text
        self._facts: dict[int, Json] = {}  # and its other fields, by the message's index
        for i, message in enumerate(messages):
            if "meta" in message:
                self.messages[i] = own = dict(message)
                notes, facts = dict(own.pop("meta")), {}
                for key, value in message["meta"].items():
                    if (
                        isinstance(value, str)
                        if key in NAME_FIELDS
                        else key in NUMERIC_FIELDS and _is_numeric(value)
                    ):
                        facts[key] = notes.pop(key)
                self._facts[i] = facts
                self.notes.append(notes)

    def names(self) -> list[str]:
        """The ids of the responses, and the names of their models."""
        return [facts[key] for facts in self._facts.values() for key in NAME_FIELDS if key in facts]

    def restored(
        self, messages: list[Json], notes: list[Json], renamed: Mapping[str, str]
    ) -> list[Json]:
        """`messages` and `notes` are redacted copies of ours. `renamed` maps some of `names`."""
        messages = list(messages)
        for (i, facts), own in zip(self._facts.items(), notes, strict=True):
            meta = facts | own
            if renamed:
                meta |= {
                    key: renamed[facts[key]] for key in NAME_FIELDS if facts.get(key) in renamed
                }
            messages[i] = messages[i] | {"meta": meta}
        return messages

    def comparable(self, messages: list[Json], notes: list[Json]) -> list[Json]:
        """Like `restored`, but without what differs between two logs of the same conversation."""
        messages = list(messages)
        for (i, facts), own in zip(self._facts.items(), notes, strict=True):
            if meta := {key: item for key, item in (facts | own).items() if key not in VOLATILE}:
                messages[i] = messages[i] | {"meta": meta}
        return messages


def numeric_meta(meta: Json) -> Json:
    """A row's own meta sums up those of its turns."""
    return {key: meta[key] for key in NUMERIC_FIELDS if key in meta and _is_numeric(meta[key])}


def _is_numeric(value: Any) -> bool:
    """Whether it holds nothing but numbers."""
    if isinstance(value, dict):
        return all(map(_is_numeric, value.values()))
    return not isinstance(value, str | list)
