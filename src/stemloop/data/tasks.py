"""`tasks`: writes an environment's tasks, and scripted demonstrations of them, with no model."""

import random
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stemloop.env_options import load_config_and_env
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.envs.loading import DEFAULT_TASK_COUNTS, read_tasks
from stemloop.errors import InputError, unknown
from stemloop.formats.traces import task_to_row, trace_to_row
from stemloop.records import Json, Task, Trace
from stemloop.rollout.scorer import Scorer
from stemloop.rollout.script_player import score_scripts
from stemloop.runs import outputs
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors

MAX_GENERATED = 1_000_000


def tasks(
    *,
    env: Any,
    split: str = "train",
    count: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    traces: str | Path | None = None,
    mistakes: float = 0.0,
    env_args: Json | None = None,
    data: str | Path | None = None,
) -> list[Task]:
    """Generate tasks, or read them from `data`. If `out` is given, write them there as JSONL.

    If `traces` is given, write a scored demonstration of each task there, played by the
    environment's reference solution. The share `mistakes` of them are selected to go wrong.
    """
    with show_progress(), translate_errors():
        options = {"env": env, "env_args": env_args, "data": data}
        settings, source = load_config_and_env(EnvConfig, None, options)
        if settings.data and split != "train":
            raise InputError("--split is for generated tasks; leave it out with --data")
        if not (settings.data or source.generated_splits):
            raise InputError(
                f"the environment {settings.env} reads its tasks from a file: pass --data. "
                "triage and retail generate theirs"
            )
        if not settings.data and split not in source.generated_splits:
            raise InputError(unknown("split", split, source.generated_splits))
        if count is not None and not 1 <= count <= MAX_GENERATED:
            raise InputError(f"count must be between 1 and {MAX_GENERATED:,}; got {count}")
        _check_demonstrations(settings, source, traces, mistakes)
        target, log = (
            None if path is None else files.check_jsonl_path(path) for path in (out, traces)
        )
        if target and log and target.resolve() == log.resolve():
            raise InputError(f"--out and --traces both name {log}; give each its own file")
        if settings.data:
            known = read_tasks(source, settings.data)
            selected, same = known[:count], {files.to_json(task_to_row(task)) for task in known}
            is_ours = outputs.every_row(lambda row: files.to_json(row) in same)
        else:
            selected = source.generate_tasks(split, count or DEFAULT_TASK_COUNTS[split], seed)
            is_ours = outputs.every_row(partial(_is_generated, source, task_to_row(selected[0])))
        with ExitStack() as stack:
            if target:
                access = stack.enter_context(outputs.claim(target, [settings.data], is_ours))
            if log:
                is_ours = outputs.every_row(lambda row: row["meta"]["script"])
                log_access = stack.enter_context(outputs.claim(log, [settings.data], is_ours))
                played = demonstrations(settings, source, selected, mistakes, seed)
                files.write_jsonl(log, map(trace_to_row, played), log_access)
            if target:
                files.write_jsonl(target, map(task_to_row, selected), access)
    return selected


def _is_generated(env: Env, example: Json, row: Json) -> bool:
    return (
        row.keys() == example.keys() and str(row["id"]).rpartition("-")[0] in env.generated_splits
    )


def _check_demonstrations(config: EnvConfig, env: Env, traces: Any, mistakes: float) -> None:
    if not isinstance(mistakes, int | float) or not 0 <= mistakes <= 1:
        raise InputError(f"mistakes must be a share from 0 to 1; got {mistakes!r}")
    if mistakes and traces is None:
        raise InputError("--mistakes needs --traces, the file for the demonstrations")
    if traces is not None and env.reference is None:
        raise InputError(f"{config.env} has no reference solution to write --traces with")
    if mistakes and env.faulty_reference is None:
        raise InputError(f"{config.env} has no scripted mistakes; leave out --mistakes")


def demonstrations(
    config: EnvConfig, env: Env, selected: list[Task], mistakes: float, seed: int
) -> list[Trace]:
    """Play and score each task by script. The share `mistakes` of them use the faulty script."""
    rng = random.Random(f"mistakes {seed}")
    wrong = set(rng.sample(range(len(selected)), round(mistakes * len(selected))))
    scripts = [env.faulty_reference if i in wrong else env.reference for i in range(len(selected))]
    plays = [(task, script) for task, script in zip(selected, scripts, strict=True) if script]
    with Scorer(env, config) as scorer:
        scored = score_scripts(scorer, plays)
    return [
        replace(trace, meta=trace.meta | {"script": "mistake" if i in wrong else "reference"})
        for i, trace in enumerate(scored)
    ]
