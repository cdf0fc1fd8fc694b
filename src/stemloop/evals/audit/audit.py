"""`audit`: checking a reward, and its tasks, before training on them."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Unpack

from stemloop.backends.rollouts import open_model_rollouts
from stemloop.env_options import load_config_and_env
from stemloop.envs.env import Env, row_id
from stemloop.envs.loading import load_tasks, read_tasks
from stemloop.errors import StemloopError
from stemloop.evals.audit.policies import Audit
from stemloop.evals.audit.task_checks import overlap, readiness
from stemloop.evals.config import AuditConfig
from stemloop.formats.readers import read_rows
from stemloop.model.resolve import resolve_model
from stemloop.options import AuditOptions
from stemloop.records import Json, Task, Trace
from stemloop.rollout.scorer import Scorer
from stemloop.rollout.script_player import score_scripts
from stemloop.runs import outputs
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors
from stemloop.utils.secrets import redact

REPORT = {"format": 1, "kind": "audit"}
FOR_POLICIES, FOR_MODEL = 200, 32  # tasks, unless `limit` says otherwise


def audit(*, config: str | Path | None = None, **options: Unpack[AuditOptions]) -> Json:
    """Try to get an environment's reward without earning it, and return what was found.

    `ok` is false if there are `holes`. If `out` is given, the report is also written there.
    """
    with show_progress() as progress, translate_errors(), ExitStack() as stack:
        settings, env = load_config_and_env(AuditConfig, config, options)
        train, test = _tasks(settings, env)
        if out := settings.out and Path(settings.out).expanduser():
            inputs = [settings.data, settings.eval_data]
            access = stack.enter_context(outputs.claim(out, inputs, outputs.of_kind("audit")))
        if settings.model:
            resolve_model(settings.model, registry=settings.registry)
        tasks = train[: settings.limit]
        sample = _sample(tasks, settings.limit or FOR_POLICIES, settings.seed)
        scorer = Scorer(env, settings)
        with closing(scorer):  # a reward that no lazy reply gets past is a hole, not an error
            solved: dict[str, Trace] = {}
            wrong: list[Json] = []
            if env.reference:
                progress("trying the reference")
                solved = _solve(scorer, tasks)
                wrong += _contradicted(solved, train, settings.data)
                if settings.eval_data:
                    held_out = _solve(scorer, test[: settings.limit])
                    wrong += _contradicted(held_out, test, settings.eval_data)
            trial = Audit(scorer, sample, progress)
            found = trial.run({task.id: solved[task.id] for task in sample if solved})
        shared = overlap(train, test) if test else None
        report: Json = {
            **REPORT,
            "ok": not trial.holes,
            "holes": trial.holes,
            "warnings": [*_warnings(wrong, shared), *trial.warnings],
            "tasks": len(train),
            "n": len(sample),
            **found,
            "contradicted": wrong,
            "overlap": shared,
            "model": None,
            "config": redact(settings.model_dump()),
        }
        if settings.model:
            few = _sample(tasks, settings.limit or FOR_MODEL, settings.seed)
            groups = sample_groups(settings, env, few, progress)
            if not any(trace.graded for group in groups for trace in group):
                raise StemloopError("none of the model's replies could be graded")
            report["model"] = readiness(groups)
        if out:
            files.write_json(out, report, access)
    return report


def _tasks(settings: AuditConfig, env: Env) -> tuple[list[Task], list[Task]]:
    if settings.data:
        train = read_tasks(env, settings.data)
    else:
        train = env.generate_tasks("train", settings.limit or FOR_POLICIES, settings.seed)
    if settings.eval_data or (not settings.data and "test" in env.generated_splits):
        return train, load_tasks(env, settings.eval_data, "test", 0)
    return train, []


def _sample(tasks: list[Task], count: int, seed: int) -> list[Task]:
    """At random, since files are often sorted by kind of task."""
    chosen = random.Random(f"audit {seed}").sample(range(len(tasks)), min(count, len(tasks)))
    return [tasks[i] for i in sorted(chosen)]


def _solve(scorer: Scorer, tasks: Sequence[Task]) -> dict[str, Trace]:
    assert scorer.env.reference
    scored = score_scripts(scorer, [(task, scorer.env.reference) for task in tasks])
    scorer.check()
    return {task.id: trace for task, trace in zip(tasks, scored, strict=True)}


def _contradicted(solved: dict[str, Trace], tasks: list[Task], source: str | None) -> list[Json]:
    failed = {key: trace for key, trace in solved.items() if not trace.passed}
    numbers = {task.id: i for i, task in enumerate(tasks)}
    rows = read_rows(source) if source and failed else []
    if rows and any(":" in key for key in numbers):  # a conversation's tasks are ROW:TURN
        by_id = {row_id(row): row.number for row in rows}
        numbers = {
            key: by_id.get(key, by_id.get(key.rpartition(":")[0], i)) for key, i in numbers.items()
        }
    return [
        {
            "task_id": key,
            "file": source,
            "row": numbers[key],
            "reward": trace.reward,
            "scores": trace.scores,
            "reference": trace.reply,
            "error": trace.meta.get("error"),
        }
        for key, trace in failed.items()
    ]


def _warnings(wrong: list[Json], shared: Json | None) -> Iterator[str]:
    for source in dict.fromkeys(entry["file"] for entry in wrong):
        rows = [entry["row"] for entry in wrong if entry["file"] == source]
        yield (
            f"the reference fails {len(rows)} of the tasks in {source or 'the generated set'}, so "
            f"it or their labels are wrong: rows {_listed(list(dict.fromkeys(rows)))} (from 0)"
        )
    for kind, words in {"prompts": "have a prompt", "clusters": "are in a cluster"}.items():
        if shared and (ids := shared[kind]):
            yield (
                f"{len(ids)} of {shared['n']} test tasks {words} that is also trained on, so the "
                f"test will flatter the model: ids {_listed(ids, 5)}"
            )


def _listed(items: Sequence[object], most: int = 50) -> str:
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def sample_groups(
    config: AuditConfig, env: Env, tasks: list[Task], progress: Callable[[str], None]
) -> list[list[Trace]]:
    """A scored group of episodes for each task, by `config.model`."""
    source, n = resolve_model(config.model or "", registry=config.registry), config.group_size
    progress(f"loading {config.model}")
    with open_model_rollouts(source, config, env, tasks) as (rollouts, kept):
        progress(f"sampling {n} episodes of each of {len(kept)} tasks")
        pairs = rollouts.finish(rollouts.start(kept, n, config.temperature, "audit"))
        traces = rollouts.score(pairs)
    return [traces[i : i + n] for i in range(0, len(traces), n)]
