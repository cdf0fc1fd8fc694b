"""Rendering the page's HTML. Users' and models' text always goes through here, to be escaped."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from stemloop.records import Json, split_reasoning
from stemloop.ui.readers.folders import printable
from stemloop.ui.readers.task_labels import match_calls
from stemloop.utils.files import to_json

HERE = Path(__file__).parent
MAX_CHARS = 20_000  # of one message


@dataclass
class Block:
    """A message as it is displayed, with each tool result attached to its call."""

    role: str
    text: str
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)


def to_blocks(messages: Sequence[Json]) -> list[Block]:
    found: list[Block] = []
    for message in messages:
        waiting = [c for c in found[-1].calls if c["result"] is None] if found else []
        if message["role"] == "tool" and waiting:
            matching = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            (matching or waiting)[0]["result"] = message["content"]
            continue
        thought, text = "", message["content"]
        if message["role"] == "assistant":
            thought, text = split_reasoning(text)
        thought = thought.strip().removeprefix("<think>").removesuffix("</think>")
        calls = [
            {**call["function"], "id": call.get("id"), "result": None}
            for call in message.get("tool_calls") or []
        ]
        reasoning = f"{message.get('reasoning_content') or ''}\n{thought}".strip()
        found.append(Block(message["role"], text.strip(), reasoning, calls))
    return found


def summarize(messages: Sequence[Json]) -> str:
    """A one-line summary of the last assistant message."""
    for block in reversed(to_blocks(messages)):
        if block.role == "assistant":
            return short(block.text or " ".join(map(call_text, block.calls)) or block.reasoning)
    return ""


def call_text(call: Json) -> str:
    arguments = call.get("arguments", call.get("accepted"))
    if not isinstance(arguments, dict):
        return str(call["name"])
    return f"{call['name']}({', '.join(f'{k}={to_json(v)}' for k, v in arguments.items())})"


def short(text: object, limit: int = 200) -> str:
    line = " ".join(str(text)[: limit * 4].split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def short_name(name: object) -> str:
    """The last two parts of a model's path or hub id."""
    parts = str(name).rstrip("/").split("/")
    if parts[2:][-1:] == ["model"]:  # every run has a model/, so it says nothing
        parts.pop()
    return short("/".join(parts[-2:]), 50)


def clip(text: str, limit: int = MAX_CHARS) -> str:
    """Cut the middle out of a long text."""
    if len(text) <= limit:
        return text
    head, end = text[: limit * 2 // 3], text[-limit // 3 :]
    return f"{head} [… {len(text) - len(head) - len(end):,} characters …] {end}"


def indent_json(text: str) -> str:
    try:
        return json.dumps(json.loads(text), indent=2, ensure_ascii=False)
    except (ValueError, RecursionError):
        return text


def number(value: Any, form: str = ".3f") -> str:
    return format(value, form) if isinstance(value, int | float) else "-"


def duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def timestamp(moment: float | str | None) -> str:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment).timestamp()
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M}" if moment else "-"


def fraction(value: Any, low: float = 0, high: float = 1) -> float:
    """Where a value lies between `low` and `high`, from 0 to 1."""
    if not isinstance(value, int | float):
        return 0
    return round(min(max((value - low) / (high - low), 0), 1), 4) if high > low else 0.5


def value_range(values: Iterable[float | None]) -> tuple[float, float]:
    """A scale from 0 to 1, widened to include every value."""
    known = [value for value in values if value is not None]
    return min([0, *known]), max([1, *known])


def colour(value: Any, low: float = 0, high: float = 1) -> str:
    """A value's colour, from orange through grey to teal, which suits colour-blind readers."""
    if not isinstance(value, int | float):
        return "#8b929c"
    place = fraction(value, low, high) * 2 - 1
    end = (13, 148, 136) if place > 0 else (224, 88, 42)
    mixed = (g + abs(place) * (e - g) for g, e in zip((139, 146, 156), end, strict=True))
    return "#" + "".join(f"{round(part):02x}" for part in mixed)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(HERE / "templates"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEXT_FILTERS = (to_blocks, summarize, call_text, short, short_name, clip, indent_json)
for _filter in (*_TEXT_FILTERS, number, duration, timestamp, fraction, colour):
    _TEMPLATES.filters[_filter.__name__] = _filter
_TEMPLATES.globals.update(match_calls=match_calls, zip=zip)


def render(macro: str, *args: Any, **options: Any) -> str:
    """Render the macro FILE.NAME of templates/FILE.html."""
    file, name = macro.split(".")
    body = getattr(_TEMPLATES.get_template(f"{file}.html").module, name)(*args, **options)
    return printable(f'<div class="sl">{body}</div>')
