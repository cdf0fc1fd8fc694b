"""Finding the runs, evaluations and registries below a folder, and caching what is read."""

import functools
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from stemloop.chat.json_text import dumps, is_deeper, loads
from stemloop.errors import InputError
from stemloop.formats import json_stream as stream
from stemloop.formats.readers import read_text
from stemloop.records import Json
from stemloop.runs.run_dir import KINDS
from stemloop.utils.secrets import redact, scrub

MAX_DEPTH, MAX_FOLDERS, MAX_TRACE_FILES = 6, 5000, 500
TRACE_ENDINGS = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")
# The file that marks a kind of folder, if its `kind` field agrees.
MARKS = {"summary.json": "eval", "gate.json": "gate", "report.json": "curate", "loop.json": "loop"}
SKIPPED = {"node_modules", "__pycache__", "site-packages", "wandb", "mlruns"}
RUN_PARTS = {"checkpoints", "model", "rollouts", "report", "metrics.jsonl"}

F = TypeVar("F", bound=Callable[..., Any])


class FileStamp(NamedTuple):
    mtime_ns: int
    size: int
    inode: int


def stamp(path: Path) -> FileStamp | None:
    """A value that changes whenever the file does. None if there is no such file."""
    try:
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return FileStamp(stat.st_mtime_ns, stat.st_size, stat.st_ino)


def cached(size: int) -> Callable[[F], F]:
    """An LRU cache for a function whose first argument is a file, valid until the file changes."""

    def wrap(read: F) -> F:
        lookup = functools.lru_cache(size)(lambda _stamp, *args: read(*args))
        return cast(F, lambda path, *args: lookup(stamp(path), path, *args))

    return wrap


def without_secrets(value: Any) -> Any:
    """A fast `redact`: one scan of the whole JSON text usually shows that it has no secret."""
    text = dumps(value).decode()
    return value if scrub(text) == text else redact(value)


@cached(4096)
def read_object(path: Path) -> Json:
    """A JSON file's object with its secrets hidden, or {} if the file is missing or damaged."""
    try:
        value = loads(read_text(path, stream.MAX_RECORD_CHARS)) if path.is_file() else None
    except (InputError, ValueError):
        return {}
    is_valid = isinstance(value, dict) and not is_deeper(value, stream.MAX_DEPTH)
    return redact(value) if is_valid else {}


@dataclass
class FolderIndex:
    """What `scan` found below `root`."""

    root: Path
    folders: dict[str, list[Path]] = field(default_factory=dict)  # by kind
    traces: list[Path] = field(default_factory=list)  # files that may hold traces
    is_complete: bool = True  # False if the scan stopped at MAX_FOLDERS

    def __getitem__(self, kind: str) -> list[Path]:
        """The folders of a kind: run, eval, gate, curate, loop or registry."""
        return self.folders.get(kind, [])

    def name(self, path: Path) -> str:
        below = path != self.root and path.is_relative_to(self.root)
        return printable(path.relative_to(self.root).as_posix() if below else path.name)


def printable(text: str) -> str:
    """Replace what UTF-8 can't encode, such as a stray byte in a file name or half an emoji."""
    return text.encode(errors="replace").decode()


def scan(root: Path) -> FolderIndex:
    """Search breadth first, so that in a huge tree only the deepest folders are missed."""
    found, seen = FolderIndex(root), set[str]()
    if root.is_file():
        found.traces.append(root)
    queue = deque([(root, 0)])
    while queue and len(seen) < MAX_FOLDERS:
        folder, depth = queue.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = {entry.name: entry.is_dir() for entry in listing}
        except OSError:
            continue
        kinds = _folder_kinds(folder, set(entries))
        for kind in kinds:
            found.folders.setdefault(kind, []).append(folder)
        if "registry" in kinds:
            continue
        for name in sorted(entries.keys() - SKIPPED - (RUN_PARTS if "run" in kinds else set())):
            if name.startswith("."):
                continue
            if entries[name] and depth < MAX_DEPTH:
                queue.append((folder / name, depth + 1))
            elif name.endswith((".jsonl", ".jsonl.gz")) and len(found.traces) < MAX_TRACE_FILES:
                found.traces.append(folder / name)
    found.is_complete = not queue
    for paths in found.folders.values():
        paths.sort()
    return found


def _folder_kinds(folder: Path, names: set[str]) -> list[str]:
    stated = {name: read_object(folder / name).get("kind") for name in names & MARKS.keys()}
    kinds = [kind for name, kind in MARKS.items() if stated.get(name) == kind]
    if "registry.json" in names:  # it is ours if it says so, or is damaged and has models/
        mark = read_object(folder / "registry.json")
        if mark.get("kind") == "registry" or (not mark and "models" in names):
            kinds.append("registry")
    is_run = "manifest.json" in names and read_object(folder / "manifest.json").get("kind") in KINDS
    if is_run or {"manifest.json", "config.yaml", "metrics.jsonl"} <= names:
        kinds.append("run")
    return kinds
