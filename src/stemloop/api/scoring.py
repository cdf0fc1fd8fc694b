"""`score` and `tasks`: the stages that need no model."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stemloop.api.console import reporting
from stemloop.api.failures import explained
from stemloop.api.setup import GENERATED, configure
from stemloop.config.common import EnvConfig
from stemloop.config.evaluation import ScoreConfig
from stemloop.envs.base import Env
from stemloop.envs.loading import read_tasks
from stemloop.envs.rewards import Pair
from stemloop.envs.scorer import Scorer
from stemloop.envs.scripts import score_scripts
from stemloop.errors import InputError, unknown
from stemloop.evals.changes import change, compare
from stemloop.evals.replay import replayed
from stemloop.evals.saved import Index, asks_the_same, lacks_results, trace_of
from stemloop.evals.summary import summarise
from stemloop.records import Json, Task, Trace
from stemloop.store import files
from stemloop.store.rows import Row, read_rows
from stemloop.store.traces import task_row, trace_row

log = logging.getLogger("stemloop")

MAX_GENERATED = 1_000_000


def score(traces: str | Path, *, config: str | Path | None = None, **options: Any) -> Json:
    """Grade saved replies or episodes against the tasks in `data`.

    Writes the same rows to `out`, with `reward`, `scores` and `passed`, and returns a summary.
    With `against` or `against_args`, both also say what changed from that other grader.
    """
    with reporting(), explained():
        rival = None if isinstance(options.get("against"), str) else options.pop("against", None)
        settings, env = configure(ScoreConfig, config, options)
        if settings.data is None:
            raise InputError("data is required: pass --data, the tasks that the replies answer")
        out = _jsonl_target(settings.out)
        if out.exists() and Path(settings.data).exists() and out.samefile(settings.data):
            raise InputError(f"--out would overwrite the tasks in {out}; choose another file")
        graders: list[tuple[EnvConfig, Env]] = [(settings, env)]
        if rival or settings.against or settings.against_args:
            graders.append(_other(settings, options.get("env"), rival or settings.against))
        rows = read_rows(str(traces))
        read = [_pairs(rows, grader, settings.data) for _, grader in graders]
        scored, *others = (_scored(*g, pairs, rows) for g, pairs in zip(graders, read, strict=True))
        earlier: Sequence[Trace | None] = others[0] if others else [None] * len(rows)
        files.write_jsonl(out, map(_graded, rows, scored, earlier))
    return summarise(scored) | ({"against": compare(scored, others[0])} if others else {})


def _other(settings: ScoreConfig, own: Any, rival: Any) -> tuple[EnvConfig, Env]:
    """Another environment with only its own options, or the same one with some changed."""
    options = settings.model_dump(include=set(EnvConfig.model_fields))
    if rival is None or rival == settings.env:
        options |= {"env": own or settings.env}
        options |= {"env_args": settings.env_args | settings.against_args}
    else:
        options |= {"env": rival, "env_args": settings.against_args, "rewards": {}}
    try:
        return configure(EnvConfig, None, options)
    except InputError as error:
        raise InputError(
            f"--against: {str(error).replace('--env-arg', '--against-arg')}"
        ) from error


def _pairs(rows: Sequence[Row], env: Env, data: str) -> list[Pair]:
    index, pairs = Index(read_tasks(env, data), rows, data), []
    for row in rows:
        with row.blamed():
            task = index.task_of(row)
            pairs.append((task, trace_of(row, task, env._interactive)))
    if odd := [row for row, pair in zip(rows, pairs, strict=True) if not asks_the_same(*pair)]:
        log.warning(
            "%d of %d traces have another prompt than their task, such as %s. Is %s right?",
            *(len(odd), len(rows), odd[0].where, data),
        )
    return pairs


def _scored(config: EnvConfig, env: Env, pairs: list[Pair], rows: Sequence[Row]) -> list[Trace]:
    with Scorer(env, config) as scorer:
        traces = replayed(scorer, pairs, [lacks_results(row) for row in rows])
        return scorer.score([(task, t) for (task, _), t in zip(pairs, traces, strict=True)])


def _graded(row: Row, trace: Trace, other: Trace | None) -> Json:
    graded = {**row.fields, **_grades(trace)}
    if isinstance(graded.get("against"), dict):  # from an earlier comparison
        del graded["against"]
    if other:
        graded["against"] = _grades(other) | {"change": change(trace.reward, other.reward)}
    if row.has("trace_format"):
        return graded | {"status": trace.status, "meta": trace.meta}
    return graded | {"error": trace.meta["error"]} if trace.reward is None else graded


def _grades(trace: Trace) -> Json:
    return {"reward": trace.reward, "scores": trace.scores, "passed": trace.passed}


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

    `traces` gets a scored demonstration of each, of which the share `mistakes` go wrong.
    """
    with reporting(), explained():
        options = {"env": env, "env_args": env_args, "data": data}
        settings, source = configure(EnvConfig, None, options)
        if settings.data and split != "train":
            raise InputError("--split is for generated tasks; leave it out with --data")
        if not (settings.data or source._splits):
            raise InputError(
                f"the environment {settings.env} reads its tasks from a file: pass --data. "
                "triage and retail generate theirs"
            )
        if not settings.data and split not in source._splits:
            raise InputError(unknown("split", split, source._splits))
        if count is not None and not 1 <= count <= MAX_GENERATED:
            raise InputError(f"count must be between 1 and {MAX_GENERATED:,}; got {count}")
        _check_demonstrations(settings, source, traces, mistakes)
        target, log = (None if path is None else _jsonl_target(path) for path in (out, traces))
        if target and log and target.resolve() == log.resolve():
            raise InputError(f"--out and --traces both name {log}; give each its own file")
        written = {path.resolve() for path in (target, log) if path}
        if not settings.data:
            made = source._generate(split, count or GENERATED[split], seed)
        elif Path(settings.data).expanduser().resolve() in written:
            raise InputError(f"{settings.data} holds the tasks; write to another file")
        else:
            made = read_tasks(source, settings.data)[:count]
        if log:
            shown = demonstrations(settings, source, made, mistakes, seed)
            files.write_jsonl(log, map(trace_row, shown))
        if target:
            files.write_jsonl(target, map(task_row, made))
    return made


def _check_demonstrations(config: EnvConfig, env: Env, traces: Any, mistakes: float) -> None:
    if not isinstance(mistakes, int | float) or not 0 <= mistakes <= 1:
        raise InputError(f"mistakes must be a share from 0 to 1; got {mistakes!r}")
    if mistakes and traces is None:
        raise InputError("--mistakes needs --traces, the file for the demonstrations")
    if traces is not None and env.reference is None:
        raise InputError(f"{config.env} has no reference solution to write --traces with")
    if mistakes and env._blunderer is None:
        raise InputError(f"{config.env} has no scripted mistakes; leave out --mistakes")


def demonstrations(
    config: EnvConfig, env: Env, made: list[Task], mistakes: float, seed: int
) -> list[Trace]:
    rng = random.Random(f"mistakes {seed}")
    wrong = set(rng.sample(range(len(made)), round(mistakes * len(made))))
    scripts = [env._blunderer if i in wrong else env.reference for i in range(len(made))]
    plays = [(task, script) for task, script in zip(made, scripts, strict=True) if script]
    with Scorer(env, config) as scorer:
        scored = score_scripts(scorer, plays)
    return [
        replace(trace, meta=trace.meta | {"script": "mistake" if i in wrong else "reference"})
        for i, trace in enumerate(scored)
    ]


def _jsonl_target(out: str | Path) -> Path:
    path = Path(out).expanduser()
    files.check_writable(path, folder=False)
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
        raise InputError(f"{path}: the output is JSONL; give it a name that ends in .jsonl")
    return path
