"""Comparing a reply with a reference, field by field. No judge is asked here."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product, zip_longest
from statistics import fmean
from typing import Any

import msgspec

from stemloop.chat.json_text import is_deeper
from stemloop.envs.reference.text import is_free_text, normalise, normalise_answer
from stemloop.envs.toolcall import json_equal, pair_calls
from stemloop.formats.readers import MAX_DEPTH
from stemloop.records import Json, split_reasoning

ANSWER, TOOL = "answer", "tool"  # the fields of a plain text, and of a call's name
_FENCE = re.compile(r"```(?:[\w+-]*[ \t\r]*\n|json)?(.*)```", re.DOTALL)
_MISSING: Any = object()


@dataclass(frozen=True)
class Value:
    """One compared value. The items of a list share a `field`, as in `items.price`.

    `right` is None for free text that differs. `texts` is set if the reference has free text here,
    and holds the reply's text and the reference's.
    """

    field: str
    right: bool | None
    texts: tuple[str, str] | None = None


def compare_replies(reply: Json, reference: Json) -> dict[str, bool | None]:
    """Whether each field of an assistant message is right. None is free text that differs.

    If all are True, the two messages say the same, whichever is taken as the reference.
    """
    return {
        field: False if False in verdicts else None if None in verdicts else True
        for field, verdicts in _by_field(compare_values(reply, reference)).items()
    }


def compare_values(reply: Json, reference: Json) -> list[Value]:
    """Every value of either message. Text beside a tool call is ignored, and so is reasoning."""
    if calls := _calls(reference):
        return list(_compare_calls(_calls(reply), calls))
    made, wanted = _MISSING if _calls(reply) else read_content(reply), read_content(reference)
    if isinstance(made, str) and isinstance(wanted, str):
        same = normalise_answer(made) == normalise_answer(wanted)
        return [_compare_text(made, wanted, ANSWER, same)]
    return list(_compare_json(made, wanted, ""))


def field_scores(values: Iterable[Value]) -> dict[str, float]:
    """The share of each field's values that are right, of those that are decided."""
    decided = _by_field(value for value in values if value.right is not None)
    return {field: fmean(map(bool, verdicts)) for field, verdicts in decided.items()}


def read_content(message: Json) -> Any:
    """The JSON object or list that a message holds, or else its text, without reasoning."""
    content = message.get("content") or ""
    for text in (content.strip(), split_reasoning(content)[1].strip()):  # JSON may quote </think>
        if fenced := _FENCE.fullmatch(text):
            text = fenced[1].strip()
        if text.startswith(("{", "[")):
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                if not is_deeper(value := msgspec.json.decode(text), MAX_DEPTH):
                    return value
    return text


def _by_field(values: Iterable[Value]) -> dict[str, list[bool | None]]:
    verdicts: dict[str, list[bool | None]] = {}
    for value in values:
        verdicts.setdefault(value.field, []).append(value.right)
    return verdicts


def _calls(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls") or []]


def _compare_text(made: str, wanted: str, field: str, same: bool) -> Value:
    if not is_free_text(wanted, field):
        return Value(field, same)
    return Value(field, same or (None if made.strip() else False), (made, wanted))


def _compare_json(made: Any, wanted: Any, path: str) -> Iterator[Value]:
    field = path or ANSWER
    shape = made if wanted is _MISSING else wanted
    if isinstance(shape, dict) and shape:
        ours, theirs = (side if isinstance(side, dict) else {} for side in (made, wanted))
        for key in theirs | ours:
            inner = f"{path}.{key}" if path else key
            yield from _compare_json(ours.get(key, _MISSING), theirs.get(key, _MISSING), inner)
    elif isinstance(shape, list) and shape:
        sides = (side if isinstance(side, list) else [] for side in (made, wanted))
        for one, other in zip_longest(*sides, fillvalue=_MISSING):
            yield from _compare_json(one, other, path)
    elif isinstance(wanted, str):
        # A program reads a value, so "usd" is not "USD". A person reads free text.
        is_prose = isinstance(made, str) and all(
            is_free_text(text, field) for text in (made, wanted)
        )
        same = normalise(made) == normalise(wanted) if is_prose else made == wanted
        yield _compare_text(made if isinstance(made, str) else "", wanted, field, same)
    else:
        yield Value(field, json_equal(made, wanted))


def _compare_calls(made: list[Json], wanted: list[Json]) -> Iterator[Value]:
    @cache
    def arguments(i: int | None, j: int) -> list[Value]:
        given = {} if i is None else made[i]["arguments"]
        return _compare_arguments(given, wanted[j]["arguments"], wanted[j]["name"])

    def faults(i: int, j: int) -> tuple[int, int]:
        verdicts = [value.right for value in arguments(i, j)]
        return verdicts.count(False), verdicts.count(None)

    every = product(range(len(made)), range(len(wanted)))
    cost = {(i, j): faults(i, j) for i, j in every if made[i]["name"] == wanted[j]["name"]}
    partner = pair_calls(
        range(len(made)), range(len(wanted)), lambda i, j: cost.get((i, j)) == (0, 0)
    )
    for i, j in sorted(cost, key=cost.__getitem__):  # pair the rest with their nearest
        if j not in partner and i not in partner.values():
            partner[j] = i
    for j in range(len(wanted)):
        yield Value(TOOL, j in partner)
        yield from arguments(partner.get(j), j)
    # A spare call's arguments are all wrong, or else it would pay to try several values.
    for call in (call for i, call in enumerate(made) if i not in partner.values()):
        yield Value(TOOL, False)
        yield from _compare_arguments(call["arguments"], {}, call["name"])


def _compare_arguments(made: Json, wanted: Json, tool: str) -> list[Value]:
    return list(_compare_json(made, wanted or _MISSING, tool)) if made or wanted else []
