"""Finding what Stemloop has written below a folder, and reading it as it may be found: damaged."""

import functools
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from stemloop.chat.json_text import dumps, is_deeper, loads
from stemloop.errors import InputError
from stemloop.formats import json_stream as stream
from stemloop.formats.readers import read_text
from stemloop.records import Json
from stemloop.runs.run_dir import KINDS
from stemloop.utils.secrets import redact, scrub

MAX_DEPTH, MAX_FOLDERS, MAX_TRACE_FILES = 6, 5000, 500
TRACE_ENDINGS = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")
MARKS = {"summary.json": "eval", "gate.json": "gate", "report.json": "curate", "loop.json": "loop"}
OPAQUE = {"node_modules", "__pycache__", "site-packages", "wandb", "mlruns"}
RUN_PARTS = {"checkpoints", "model", "rollouts", "report", "metrics.jsonl"}

T = TypeVar("T")
P = ParamSpec("P")


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes whenever the file does."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_mtime_ns, found.st_size, found.st_ino


def cached(
    size: int,
) -> Callable[[Callable[Concatenate[Path, P], T]], Callable[Concatenate[Path, P], T]]:
    """Keep what was read from a file until the file changes."""

    def wrap(read: Callable[Concatenate[Path, P], T]) -> Callable[Concatenate[Path, P], T]:
        @functools.lru_cache(size)
        def kept(_: object, path: Path, *args: Any, **options: Any) -> T:
            return read(path, *args, **options)

        return lambda path, /, *args, **options: kept(stamp(path), path, *args, **options)

    return wrap


def without_secrets(value: Any) -> Any:
    """One look at the whole is much quicker than one at each string."""
    text = dumps(value).decode()
    return value if scrub(text) == text else redact(value)


@cached(4096)
def read_object(path: Path) -> Json:
    """Empty if the file is missing or holds no object."""
    try:
        value = loads(read_text(path, stream.MAX_RECORD_CHARS)) if path.is_file() else None
    except (InputError, ValueError):
        return {}
    is_sound = isinstance(value, dict) and not is_deeper(value, stream.MAX_DEPTH)
    return redact(value) if is_sound else {}


@dataclass
class Found:
    root: Path
    folders: dict[str, list[Path]] = field(default_factory=dict)  # by kind
    traces: list[Path] = field(default_factory=list)  # files that may hold traces
    whole: bool = True  # whether every folder was looked at

    def __getitem__(self, kind: str) -> list[Path]:
        """run, eval, gate, curate, loop or registry."""
        return self.folders.get(kind, [])

    def name(self, path: Path) -> str:
        below = path != self.root and path.is_relative_to(self.root)
        return printable(path.relative_to(self.root).as_posix() if below else path.name)


def printable(text: str) -> str:
    """A file's name need not be UTF-8, but the page must be."""
    return text.encode(errors="replace").decode()


def scan(root: Path) -> Found:
    """Breadth first, so that a huge tree loses only its depths."""
    found, seen = Found(root), set[str]()
    if root.is_file():
        found.traces.append(root)
    waiting = deque([(root, 0)])
    while waiting and len(seen) < MAX_FOLDERS:
        folder, depth = waiting.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = {entry.name: entry.is_dir() for entry in listing}
        except OSError:
            continue
        kinds = _kinds(folder, set(entries))
        for kind in kinds:
            found.folders.setdefault(kind, []).append(folder)
        if "registry" in kinds:
            continue
        for name in sorted(entries.keys() - OPAQUE - (RUN_PARTS if "run" in kinds else set())):
            if name.startswith("."):
                continue
            if entries[name] and depth < MAX_DEPTH:
                waiting.append((folder / name, depth + 1))
            elif name.endswith((".jsonl", ".jsonl.gz")) and len(found.traces) < MAX_TRACE_FILES:
                found.traces.append(folder / name)
    found.whole = not waiting
    for paths in found.folders.values():
        paths.sort()
    return found


def _kinds(folder: Path, names: set[str]) -> list[str]:
    kinds = [
        kind
        for name, kind in MARKS.items()
        if name in names and read_object(folder / name).get("kind") == kind
    ]
    if "registry.json" in names:  # ours, if it says so or is damaged and has models beside it
        mark = read_object(folder / "registry.json")
        if mark.get("kind") == "registry" or (not mark and "models" in names):
            kinds.append("registry")
    ours = "manifest.json" in names and read_object(folder / "manifest.json").get("kind") in KINDS
    if ours or {"manifest.json", "config.yaml", "metrics.jsonl"} <= names:
        kinds.append("run")
    return kinds
