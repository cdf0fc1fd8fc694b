"""Translating between the surrogates in curated tasks and the real values that they replace.

A surrogate, or stand-in, is a made-up value that redaction puts in place of personal data. A tool
can't find one in a real database, so `curate` saves the real values in an owner-only file outside
the data folder. The model sees only surrogates, and the environment's code only real values.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

from stemloop.errors import InputError, check_version
from stemloop.formats.json_stream import read_json_records
from stemloop.records import Json, Task, Trace

FORMAT = 1
SUFFIX = ".originals"
ORIGINALS_KEY = "originals_key"  # a field of a task or of a trace's meta: its key in the file
HEADER = {"kind": "originals", "format": FORMAT}
NUMBER_KINDS = ("phone", "card", "ssn", "iban", "account")

Swap = tuple[str, str, str]  # (kind, surrogate, original)
T = TypeVar("T")


@dataclass(frozen=True)
class _RedactedTask(Task):
    swaps: tuple[Swap, ...] = field(default=(), repr=False)  # not in `info`, which is stored


def originals_path(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def swaps_key(task_id: str, swaps: Sequence[Swap]) -> str:
    """The key of a task's line in the originals file. It is public, so it hashes no original."""
    named = [task_id, *(surrogate for _, surrogate, _ in swaps)]
    return hashlib.sha256(ascii(named).encode()).hexdigest()[:16]


def check_originals_file(file: Path) -> None:
    """Refuse an existing file that `curate` did not write."""
    if file.exists():
        header = next(read_json_records(str(file)), None) if file.is_file() else None
        fields = header.value if header and isinstance(header.value, dict) else {}
        if fields.get("kind") != HEADER["kind"]:
            raise InputError(f"{file} was not written by curate; move it, or choose another --out")
        check_version(fields.get("format"), FORMAT, file)


def attach_originals(tasks: list[Task], source: str, required: bool) -> list[Task]:
    """Load the real values of the tasks in `source`. If `required`, missing ones are an error."""
    keys = [str(task.info.get(ORIGINALS_KEY, "")) for task in tasks]
    if not any(keys):
        return tasks
    path = Path(source).expanduser().resolve()
    swaps = read_originals(path)
    for task, key in zip(tasks, keys, strict=True):
        if required and key and key not in swaps:
            what = f"{source}: the task {task.id!r}"
            raise missing_originals(what, path, "curate with --no-originals")
    return [attach_swaps(task, swaps.get(key, ())) for task, key in zip(tasks, keys, strict=True)]


def missing_originals(what: str, data: Path, advice: str) -> InputError:
    return InputError(
        f"{what} holds stand-ins, which tools can't look up. Copy the {SUFFIX} file that curate "
        f"wrote with it to {originals_path(data)} or, if no tool needs the real values, {advice}"
    )


def attach_swaps(task: Task, swaps: Sequence[Swap]) -> Task:
    frozen = tuple((kind, surrogate, original) for kind, surrogate, original in swaps)
    fields: Json = vars(task) | {"swaps": frozen}
    return _RedactedTask(**fields) if frozen else task


def find_originals(data: Path) -> Path | None:
    """A data file's originals are next to it, or next to its folder."""
    data = data.resolve()
    places = (originals_path(path) for path in (data, data.parent) if path.name)
    return next(filter(Path.exists, places), None)


def read_originals(data: Path) -> dict[str, tuple[Swap, ...]]:
    """Read a data file's swaps, by key."""
    if not (file := find_originals(data)):
        return {}
    check_originals_file(file)
    swaps = {}
    for record in islice(read_json_records(str(file)), 1, None):
        try:
            swaps[record.value["key"]] = tuple((a, b, c) for a, b, c in record.value["swaps"])
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{record.where} is damaged; run curate again") from None
    return swaps


def to_originals(value: T, task: Task) -> T:
    """Replace the task's surrogates with real values, in a text, JSON value, task or trace."""
    if not isinstance(task, _RedactedTask):
        return value
    return cast(T, _translation(task.swaps).apply(value))


def to_surrogates(value: T, task: Task) -> T:
    """The reverse of `to_originals`."""
    if not isinstance(task, _RedactedTask):
        return value
    swaps = tuple((kind, original, surrogate) for kind, surrogate, original in task.swaps)
    return cast(T, _translation(swaps).apply(value))


class _Translation:
    """Replaces values in text, even a number with other separators or an address in other case."""

    def __init__(self, swaps: tuple[Swap, ...]) -> None:
        exact, loose = [], []
        for kind, old, new in sorted(swaps, key=lambda swap: -len(swap[1])):
            edge = r"\d" if kind in (*NUMBER_KINDS, "ending") else r"[^\W_]"
            end = rf"{edge}|@" if kind == "mailbox" else edge
            for a, b in ((old, new), (json.dumps(old)[1:-1], json.dumps(new)[1:-1])):
                after_escape = r"(?<=\\[nrt])"
                exact.append((rf"(?:(?<!{edge})|{after_escape}){re.escape(a)}(?!{end})", "", b))
            if kind == "email":
                loose.append((rf"(?<![\w.+-])(?i:{re.escape(old)})", "", new.lower()))
            elif kind in NUMBER_KINDS:
                loose.append(_number_rule(old, new))
        self.rules = [(kind, new) for _, kind, new in exact + loose]
        self.pattern = re.compile("|".join(f"({pattern})" for pattern, _, _ in exact + loose))

    def apply(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.pattern.sub(self._replacement, value)
        if isinstance(value, dict):
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.apply, value))
        if isinstance(value, Task | Trace):
            names = vars(value).keys() & {"messages", "tools", "info"}
            return replace(value, **{name: self.apply(getattr(value, name)) for name in names})
        if type(value) is int and (digits := self.apply(str(value))).isdigit():
            return int(digits)
        return value

    def _replacement(self, match: re.Match[str]) -> str:
        kind, new = self.rules[(match.lastindex or 1) - 1]
        if kind != "number":
            return new
        characters = iter(new)
        return "".join(next(characters) if c.isalnum() else c for c in match[0])


_translation = lru_cache(1024)(_Translation)


def _number_rule(old: str, new: str) -> tuple[str, str, str]:
    """Match a number without the prefix that both share: a model may leave off a country code."""
    old, new = (re.sub(r"[\W_]", "", number) for number in (old, new))
    latest = max(len(old) - 7, 0)
    start = next((i for i in range(latest) if old[i] != new[i : i + 1]), latest)
    return "(?i:" + r"[ ()./-]{0,3}".join(old[start:]) + r")(?!\d)", "number", new[start:]
