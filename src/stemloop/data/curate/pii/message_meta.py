"""Separating messages from their `meta` for redaction, and putting it back afterwards.

Corrections, comments and labels are redacted like the messages. Token counts, latencies and scores
are not, since one may equal a PIN by chance.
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
        self._exempt: dict[int, Json] = {}  # and its other fields, by the message's index
        for i, message in enumerate(messages):
            if "meta" in message:
                self.messages[i] = bare = dict(message)
                notes, exempt = dict(bare.pop("meta")), {}
                for key, value in message["meta"].items():
                    is_name = key in NAME_FIELDS and isinstance(value, str)
                    if is_name or (key in NUMERIC_FIELDS and _is_numeric(value)):
                        exempt[key] = notes.pop(key)
                self._exempt[i] = exempt
                self.notes.append(notes)

    def names(self) -> list[str]:
        """The ids of the responses, and the names of their models."""
        return [meta[key] for meta in self._exempt.values() for key in NAME_FIELDS if key in meta]

    def restored(
        self, messages: list[Json], notes: list[Json], renamed: Mapping[str, str]
    ) -> list[Json]:
        """Put the meta back on redacted `messages`. `renamed` maps redacted ids and model names."""
        messages = list(messages)
        for (i, exempt), note in zip(self._exempt.items(), notes, strict=True):
            meta = exempt | note
            if renamed:
                meta |= {k: renamed[exempt[k]] for k in NAME_FIELDS if exempt.get(k) in renamed}
            messages[i] = messages[i] | {"meta": meta}
        return messages

    def comparable(self, messages: list[Json], notes: list[Json]) -> list[Json]:
        """Like `restored`, but without what differs between two logs of the same conversation."""
        messages = list(messages)
        for (i, exempt), note in zip(self._exempt.items(), notes, strict=True):
            if meta := {key: item for key, item in (exempt | note).items() if key not in VOLATILE}:
                messages[i] = messages[i] | {"meta": meta}
        return messages


def numeric_meta(meta: Json) -> Json:
    """The numeric fields of a row's own meta, which are not redacted either."""
    return {key: meta[key] for key in NUMERIC_FIELDS if key in meta and _is_numeric(meta[key])}


def _is_numeric(value: Any) -> bool:
    """Whether it holds nothing but numbers."""
    if isinstance(value, dict):
        return all(map(_is_numeric, value.values()))
    return not isinstance(value, str | list)
