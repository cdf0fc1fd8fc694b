"""The review queue as text, and as a CSV file to fill in with a spreadsheet."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stemloop.chat.message_formats import parse_if_json
from stemloop.errors import InputError
from stemloop.evals.review.queue import Item
from stemloop.formats.feedback import Feedback
from stemloop.formats.readers import read_rows
from stemloop.records import Json, split_reasoning
from stemloop.utils import files

COLUMNS = ("id", "request", "reply_a", "reply_b", "right", "correction")
CHOICES = {"a": (True, False), "b": (False, True), "both": (True, True), "neither": (False, False)}
MAX_CELL = 30_000  # characters; Excel holds 32,767


class Label(NamedTuple):
    right: tuple[bool, bool]  # whether A is, and whether B is
    correction: Json | None = None


def parse_label(choice: str, correction: object = None) -> Label:
    """Raises ValueError. A correction alone means that neither reply is right."""
    feedback = Feedback()
    feedback.correct(correction)
    name = choice.strip().lower().removeprefix("reply").strip(" _.") or "neither"
    if name not in CHOICES:
        raise ValueError(f"right must be a, b, both or neither, not {choice!r:.40}")
    if feedback.correction and name != "neither":
        raise ValueError(f"a correction is for when neither reply is right, but right is {name}")
    return Label(CHOICES[name], feedback.correction)


def item_to_row(item: Item) -> Json:
    """What a reviewer sees. Reasoning and the layout of JSON would give a model away."""
    first, second = (answer.exchange for answer in item.answers)
    request = "\n".join(f"{m['role']}: {_message_text(m)}" for m in first.prompt)
    replies = [
        "\n".join(_reply_text(m) if m["role"] == "assistant" else _quote(m) for m in side.answer)
        for side in (first, second)
    ]
    return dict(zip(COLUMNS, [item.id, request, *replies], strict=False))


def _quote(message: Json) -> str:
    return f"({message['role']}: {message['content']})"


def _reply_text(message: Json) -> str:
    text = split_reasoning(message["content"])[1].strip()
    if isinstance(value := parse_if_json(text), dict | list):
        text = _canonical(value)
    return _message_text(message | {"content": text})


def _message_text(message: Json) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    lines = [f"{call['name']}({_canonical(call['arguments'])})" for call in calls]
    return "\n".join(filter(None, [message["content"], *lines]))


def _canonical(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def write_sheet(path: Path, items: Sequence[Item], access: int) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS)
    writer.writeheader()
    writer.writerows({k: _cell(v) for k, v in item_to_row(item).items()} for item in items)
    files.write_text(path, ["\ufeff", text.getvalue()], access)  # Excel needs the mark for UTF-8


def _cell(text: str) -> str:
    """Text that a spreadsheet won't take for a formula, a number or a date."""
    text = text if len(text) <= MAX_CELL else "..." + text[-MAX_CELL:]
    return f"'{text}" if text.lstrip()[:1] in set("=+-@0123456789") else text


def is_blank_sheet(path: Path) -> bool:
    """Whether the file is a sheet of ours that no one has filled in."""
    with suppress(InputError):
        rows = read_rows(str(path))
        return all(row.has("reply_a") and row.get("right", "correction") is None for row in rows)
    return False


def read_sheet(path: Path, items: Mapping[str, Item]) -> Iterator[tuple[Item, Label]]:
    """The rows that have been filled in."""
    seen: dict[str, Label] = {}
    for row in read_rows(str(path)):
        with row.locate_errors():
            if not (row.has("id") and row.has("right")):
                raise ValueError(
                    "the sheet needs the columns id and right, as --to-csv writes them"
                )
            choice, correction = str(row.get("right") or "").strip(), row.get("correction")
            label = parse_label(choice, correction)
            if not (choice or label.correction):
                continue
            if (key := str(row.get("id") or "").strip().lower()) not in items:
                raise ValueError(
                    f"no two replies have the id {key!r:.40}; the sheet may be of an earlier model"
                )
            if seen.setdefault(key, label) != label:
                raise ValueError(f"an earlier row gives {key} another label")
            yield items[key], label
