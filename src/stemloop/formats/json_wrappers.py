"""Unwrapping JSON values that only hold a list of rows or of messages."""

from typing import Any

from stemloop.chat.message_formats import is_message
from stemloop.records import Json

WRAPPER_KEYS = ("data", "rows", "tasks")
PROMPT_FIELDS = {"messages", "conversations", "conversation", "prompt", "instruction"}
# An object with one of these fields is itself a row.
ROW_FIELDS = PROMPT_FIELDS | {"question", "problem", "request"}


def is_message_list(value: Any) -> bool:
    """Whether a value is one conversation, written as a bare list of messages."""
    return isinstance(value, list) and bool(value) and is_message(value[0])


def unwrap_rows(value: Any, *, whole_file: bool) -> list[Any] | None:
    """The rows in an array, a pandas frame or an object such as {"data": [...]}, or else None."""
    if isinstance(value, list):  # a list of messages is one conversation
        return value if value and isinstance(value[0], dict) and not is_message(value[0]) else None
    if not isinstance(value, dict):
        return None
    rows = _pandas_rows(value)
    if not rows and ROW_FIELDS.isdisjoint(value):
        rows = next((value[key] for key in WRAPPER_KEYS if isinstance(value.get(key), list)), None)
    if rows is None:
        return None
    objects = [row for row in rows if isinstance(row, dict)]
    if whole_file:
        return rows if objects or not rows else None
    # In JSONL, `data` may be an ordinary field of a row, so its items must look like rows.
    return rows if any(not PROMPT_FIELDS.isdisjoint(row) for row in objects) else None


def _pandas_rows(columns: Json) -> list[Json] | None:
    """The rows of pandas' default `to_json` layout: {column: {row number: cell}}."""
    index = next(iter(columns.values()), None)
    if not isinstance(index, dict) or not index or not all(map(str.isdigit, index)):
        return None
    if not all(isinstance(col, dict) and col.keys() == index.keys() for col in columns.values()):
        return None
    return [{name: cells[number] for name, cells in columns.items()} for number in index]
