"""What a trace does not hold: its task's slices and expected answer, read again from the data.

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
from stemloop.ui.readers.folders import stamp, without_secrets
from stemloop.utils.files import to_json

MAX_BYTES = 2**27
PATIENCE = 1.5  # seconds
MAX_VALUES = 40  # of a field that counts as a slice
ANSWERS = ("expected_resolution", "letter", "answer", "solution", "label", "target", "reference")
NOT_SLICES = ("id", "prompt", "question", "problem", "db_hash", "expected_resolution")


@dataclass(frozen=True)
class Label:
    """`calls` is None if the task expects nothing of the tools, and empty if it expects no call."""

    question: str = ""
    slices: dict[str, str] = field(default_factory=dict)
    calls: list[Json] | None = None
    answer: str | None = None


@dataclass(frozen=True)
class Labels:
    """`missing` says why there are none. `ready` says when it is worth asking again."""

    by_id: dict[str, Label] = field(default_factory=dict)
    missing: str = ""
    ready: Callable[[], bool] | None = None

    def of(self, trace: Trace) -> Label:
        """An id may have gone to another task since, so the question must match too."""
        label = self.by_id.get(trace.task_id or "")
        prompt = trace.messages[: trace.start]
        if not label or not any(label.question in message["content"] for message in prompt):
            label = Label()
        if isinstance(recorded := trace.meta.get("slices"), dict):  # by an evaluation
            label = replace(label, slices=label.slices | {k: str(v) for k, v in recorded.items()})
        return label


def labels(folder: Path, config: Json, phase: str, count: int) -> Labels:
    """For a run's or an evaluation's options. `count` is how many tasks it had, if generated."""
    name = (config.get("eval_data") if phase == "eval" else None) or config.get("data")
    env, args = str(config.get("env")), to_json(config.get("env_args") or {})
    if not name:
        trained = phase == "train" or config.get("holdout")
        split, seed = ("train", config.get("seed")) if trained else ("test", 0)
        return _soon(_generated, env, args, split, count, seed)
    # A relative name was relative to where the command ran, which is likely above the folder.
    places = (place / Path(str(name)).expanduser() for place in (*folder.parents, Path.cwd()))
    for file in places:
        if (found := stamp(file)) and file.is_file():
            if found[1] > MAX_BYTES:
                return Labels(missing=f"{name} is larger than {MAX_BYTES // 2**20} MB")
            return _soon(_from_file, env, args, file, found)
    return Labels(missing=f"the tasks' file, {name}, is not here")


def _soon(read: Callable[..., Labels], *args: Hashable) -> Labels:
    """A large file must not hold up the rollouts: the page is drawn again when it has been read."""
    try:
        return _reading(read, *args).result(PATIENCE)
    except TimeoutError:
        return Labels(missing="the tasks are still being read", ready=_reading(read, *args).done)


@functools.lru_cache(8)
def _reading(read: Callable[..., Labels], *args: Hashable) -> Future[Labels]:
    worker = ThreadPoolExecutor(1)
    future = worker.submit(read, *args)
    worker.shutdown(wait=False)
    return future


def _built_in(name: str, args: str) -> Env:
    with suppress(KeyError, TypeError, ValueError, InputError):
        return load_built_in(name)(**json.loads(args))
    return Env()


def _generated(env: str, args: str, split: str, count: int, seed: int) -> Labels:
    try:
        return _index(_built_in(env, args).generate_tasks(split, count, seed))
    except InputError:
        return Labels()


def _from_file(env: str, args: str, file: Path, _: object) -> Labels:
    for reader in (_built_in(env, args), Env()):
        with suppress(InputError):
            return _index(read_tasks(reader, str(file)))
    return Labels(missing=f"{file.name} can't be read as tasks")


def _index(tasks: Sequence[Task]) -> Labels:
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
    rows = without_secrets({task.id: _fields(task, names) for task in tasks})
    return Labels({key: Label(**row) for key, row in rows.items()})


def _fields(task: Task, slices: list[str]) -> Json:
    info = task.info
    asked = [m["content"] for m in task.messages if m["role"] == "user"]
    answer = next((info[name] for name in ANSWERS if info.get(name) is not None), None)
    wanted: Any = info.get("expected_calls", info.get("expected_tools"))
    calls = None
    if isinstance(wanted, list):
        calls = [c if isinstance(c, dict) and "name" in c else {"name": str(c)} for c in wanted]
    return {
        "question": asked[-1] if asked else "",
        "slices": {name: str(info[name]) for name in slices if info.get(name) is not None},
        "calls": calls,
        "answer": None if answer is None else str(answer),
    }


def tool_marks(expected: Sequence[Json], made: Sequence[Json]) -> tuple[list[bool], list[bool]]:
    """By name: which expected calls were made, and which of those made were expected."""
    names = [call["name"] for call in made]
    wanted = [resolve_tool_name(str(call["name"]), names) for call in expected]
    met = [wanted[: i + 1].count(name) <= names.count(name) for i, name in enumerate(wanted)]
    return met, [name in wanted for name in names]
