"""JSON values that only wrap a list of rows."""

from typing import Any

from stemloop.chat.message_formats import is_message
from stemloop.records import Json

WRAPPER_KEYS = ("data", "rows", "tasks")
PROMPT_FIELDS = {"messages", "conversations", "conversation", "prompt", "instruction"}
# An object with one of these is a row itself, whatever else it holds.
ROW_FIELDS = PROMPT_FIELDS | {"question", "problem", "request"}


def unwrap_rows(value: Any, *, whole_file: bool) -> list[Any] | None:
    """The rows of an array, a pandas frame or an object such as {"data": [...]}, else None."""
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
    # Among other rows, `data` may be a row's own field, so its items must show that they are rows.
    return rows if any(not PROMPT_FIELDS.isdisjoint(row) for row in objects) else None


def _pandas_rows(columns: Json) -> list[Json] | None:
    """The rows of what pandas' `to_json` writes by default: each column's cells by row number."""
    index = next(iter(columns.values()), None)
    if not isinstance(index, dict) or not index or not all(map(str.isdigit, index)):
        return None
    if not all(isinstance(own, dict) and own.keys() == index.keys() for own in columns.values()):
        return None
    return [{name: own[number] for name, own in columns.items()} for number in index]
