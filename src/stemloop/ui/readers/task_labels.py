"""A task's slices and expected answer, which traces lack and so are read from the task data.

A user's environment is never loaded, since that would run their code.
"""

import functools
import json
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stemloop.envs.env import Env
from stemloop.envs.loading import load_built_in, read_tasks
from stemloop.envs.toolcall import resolve_tool_name
from stemloop.errors import InputError
from stemloop.records import Json, Task, Trace
from stemloop.ui.readers.folders import read_object, stamp, without_secrets
from stemloop.utils.files import to_json

MAX_BYTES = 2**27
WAIT_SECONDS = 1.5  # then the page is drawn without the labels
MAX_VALUES = 40  # a field with more distinct values is not offered as a slice
ANSWERS = ("expected_resolution", "letter", "answer", "solution", "label", "target", "reference")
NOT_SLICES = ("id", "prompt", "question", "problem", "db_hash", "expected_resolution")

_start_read = functools.lru_cache(8)(ThreadPoolExecutor(8).submit)  # a redraw joins the same read


@dataclass(frozen=True)
class Label:
    """`calls` is None if the task expects nothing of the tools, and empty if it expects no call."""

    question: str = ""
    slices: dict[str, str] = field(default_factory=dict)
    calls: list[Json] | None = None
    answer: str | None = None


@dataclass(frozen=True)
class Labels:
    """Labels by task id. If there are none, `missing` says why and `ready` when to ask again."""

    by_id: dict[str, Label] = field(default_factory=dict)
    missing: str = ""
    ready: Callable[[], bool] | None = None

    def of(self, trace: Trace) -> Label:
        """A trace's label. The data may have changed, so its question must match too."""
        label = self.by_id.get(trace.task_id or "")
        prompt = trace.messages[: trace.start]
        if not label or not any(label.question in message["content"] for message in prompt):
            label = Label()
        if isinstance(recorded := trace.meta.get("slices"), dict):  # evaluations record these
            label = replace(label, slices=label.slices | {k: str(v) for k, v in recorded.items()})
        return label


def load_labels(folder: Path, config: Json, phase: str, count: int) -> Labels:
    """Load the labels of a run or an evaluation. `count` is the number of tasks to generate."""
    name = (config.get("eval_data") if phase == "eval" else None) or config.get("data")
    env, args = str(config.get("env")), to_json(config.get("env_args") or {})
    if not name:
        trained = phase == "train" or config.get("holdout")
        split, seed = ("train", config.get("seed")) if trained else ("test", 0)
        return _read_or_defer(_generate, env, args, split, count, seed)
    # A relative path starts where the command ran, which is probably a parent of the folder.
    places = (place / Path(str(name)).expanduser() for place in (*folder.parents, Path.cwd()))
    for file in places:
        if (found := stamp(file)) and file.is_file():
            if found.size > MAX_BYTES:
                return Labels(missing=f"{name} is larger than {MAX_BYTES // 2**20} MB")
            return _read_or_defer(_from_file, env, args, file, found)
    return Labels(missing=f"the tasks' file, {name}, is not here")


def load_eval_labels(folder: Path) -> Labels:
    summary = read_object(folder / "summary.json")
    return load_labels(folder, summary.get("config") or {}, "eval", summary.get("n") or 0)


def _read_or_defer(read: Callable[..., Labels], *args: Hashable) -> Labels:
    """Read in a thread, so that a large file does not block the page, which is redrawn later."""
    future: Future[Labels] = _start_read(read, *args)
    try:
        return future.result(WAIT_SECONDS)
    except TimeoutError:
        return Labels(missing="the tasks are still being read", ready=future.done)


def _built_in_env(name: str, args: str) -> Env:
    with suppress(KeyError, TypeError, ValueError, InputError):
        return load_built_in(name)(**json.loads(args))
    return Env()


def _generate(env: str, args: str, split: str, count: int, seed: int) -> Labels:
    try:
        return _index_tasks(_built_in_env(env, args).generate_tasks(split, count, seed))
    except InputError:
        return Labels()


def _from_file(env: str, args: str, file: Path, _: object) -> Labels:
    for reader in (_built_in_env(env, args), Env()):
        with suppress(InputError):
            return _index_tasks(read_tasks(reader, str(file)))
    return Labels(missing=f"{file.name} can't be read as tasks")


def _index_tasks(tasks: Sequence[Task]) -> Labels:
    values: dict[str, set[str]] = {}
    for task in tasks:
        for name, value in task.info.items():
            if isinstance(value, str | int) and name not in NOT_SLICES:
                values.setdefault(name, set()).add(str(value))
    names = [
        name
        for name, seen in values.items()
        if 1 < len(seen) <= min(MAX_VALUES, len(tasks) - 1) and max(map(len, seen)) <= 60
    ]
    rows = without_secrets({task.id: _label_fields(task, names) for task in tasks})
    return Labels({key: Label(**row) for key, row in rows.items()})


def _label_fields(task: Task, slices: list[str]) -> Json:
    info = task.info
    questions = [m["content"] for m in task.messages if m["role"] == "user"]
    answer = next((info[name] for name in ANSWERS if info.get(name) is not None), None)
    wanted: Any = info.get("expected_calls", info.get("expected_tools"))
    calls = None
    if isinstance(wanted, list):
        calls = [c if isinstance(c, dict) and "name" in c else {"name": str(c)} for c in wanted]
    return {
        "question": questions[-1] if questions else "",
        "slices": {name: str(info[name]) for name in slices if info.get(name) is not None},
        "calls": calls,
        "answer": None if answer is None else str(answer),
    }


def match_calls(expected: Sequence[Json], made: Sequence[Json]) -> tuple[list[bool], list[bool]]:
    """For each expected call whether it was made, and for each made whether it was expected."""
    names = [call["name"] for call in made]
    wanted = [resolve_tool_name(str(call["name"]), names) for call in expected]
    met = [wanted[: i + 1].count(name) <= names.count(name) for i, name in enumerate(wanted)]
    return met, [name in wanted for name in names]
