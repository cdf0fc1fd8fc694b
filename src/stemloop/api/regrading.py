"""Grading both sides of a gate with one grader, as it is now."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from stemloop.api.setup import configure, tasks_from
from stemloop.config.evaluation import EvalConfig
from stemloop.envs.base import Env
from stemloop.envs.rewards import Pair
from stemloop.envs.scorer import Scorer
from stemloop.errors import InputError
from stemloop.evals.regrading import rescored, restored
from stemloop.evals.results import Result
from stemloop.records import Json, Task
from stemloop.store.secrets import HIDDEN
from stemloop.store.traces import tasks_hash

# An environment that is a Python object, or has a secret among its options, can't be loaded from
# a summary. So each evaluation leaves its own here, by its folder, for a gate in the same process.
_GRADERS: dict[tuple[Path, str], tuple[Env, EvalConfig]] = {}


class Unavailable(Exception):
    """The grader or the tasks of an evaluation can't be had here."""


def remember(folder: Path, summary: Json, env: Env, settings: EvalConfig) -> None:
    if _why_unloadable(summary["config"]):
        _GRADERS[folder.resolve(), summary["grader"]["sha256"]] = env, settings


def _why_unloadable(config: Json) -> str | None:
    if any(str(config.get(key)).startswith("python: ") for key in ("env", "agent")):
        return "the grader was a Python object of another process"
    return (
        "a secret of the grader was not stored" if HIDDEN in str(config.get("env_args")) else None
    )


def regrade(candidate: Result, baseline: Result) -> None:
    """Replace the outcomes of both by what the candidate's grader says now. No file changes."""
    sides = candidate, baseline
    for side in sides:
        if not side.part("config") or not all(row.has("trace_format") for row in side.rows):
            raise Unavailable(f"{side.path} was not made by stemloop eval")
    folder = candidate.path.resolve()
    start = (folder / candidate.part("grader").get("cwd", Path.cwd())).resolve()
    with chdir(start if start.is_dir() else Path.cwd()):
        try:
            env, settings = _load(folder, candidate)
            tasks = tasks_from(env, settings.data, "test", 0)[: settings.limit]
        except InputError as error:
            raise Unavailable(str(error)) from error
        if tasks_hash(tasks) != candidate.part("data").get("sha256"):
            raise Unavailable("the tasks have changed since")
        by_id = {task.id: task for task in tasks}
        pairs = [pair for i, side in enumerate(sides) for pair in _pairs(side, i, by_id, env)]
        with Scorer(env, settings) as scorer:
            traces = rescored(scorer, pairs)
            graded = scorer.score([(task, t) for (task, _), t in zip(pairs, traces, strict=True)])
    candidate.take_grades(graded[: len(candidate.rows)])
    baseline.take_grades(graded[len(candidate.rows) :])


def _load(folder: Path, result: Result) -> tuple[Env, EvalConfig]:
    stored = result.part("config")
    if not (why := _why_unloadable(stored)):
        settings, env = configure(EvalConfig, None, stored | {"request": {}})
        return env, settings
    if (key := (folder, result.part("grader").get("sha256", ""))) not in _GRADERS:
        raise Unavailable(why)
    return _GRADERS[key]


def _pairs(side: Result, number: int, tasks: dict[str, Task], env: Env) -> list[Pair]:
    pairs = []
    for row in side.rows:
        with row.blamed():
            if (task := tasks.get(row.get("task_id"))) is None:
                raise ValueError(f"there is no task {row.get('task_id')!r}")
            # A reward that compares a task's samples must not see those of the other model.
            pairs.append((task, replace(restored(row, task, env), group_id=f"{number}/{task.id}")))
    return pairs
