"""Grading stored replies again. A stored grade is never reused: its grader may have changed."""

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from stemloop.config_loader import merge
from stemloop.env_options import load_config_and_env
from stemloop.envs.env import Env
from stemloop.envs.loading import load_tasks
from stemloop.envs.rewards import Pair
from stemloop.envs.source_hash import hash_sources
from stemloop.errors import InputError
from stemloop.evals.config import EvalConfig
from stemloop.evals.replay import has_episode_score, play_again
from stemloop.evals.results import Evaluation
from stemloop.evals.saved_replies import parse_saved_reply
from stemloop.formats.readers import Row
from stemloop.formats.traces import hash_tasks
from stemloop.records import Json, Task, Trace
from stemloop.rollout.endpoint_player import is_endpoint
from stemloop.rollout.request_fields import has_request_fields, request_fields
from stemloop.rollout.scorer import Scorer
from stemloop.utils.secrets import HIDDEN


def restore_trace(row: Row, task: Task, env: Env) -> Trace:
    """One of our stored traces, without its grades. Raises ValueError if the row is damaged."""
    trace, status = parse_saved_reply(row, task, env.is_interactive), row.get("status")
    if has_episode_score(env) and "score" not in trace.meta and status in ("failed", "error"):
        # The episode's own `score` raised. Only a replay can mend that.
        error = row.fields["meta"].get("error", "score failed")
        return replace(trace, status=status, meta=trace.meta | {"error": error})
    return trace


def refresh_by_replay(
    scorer: Scorer, pairs: Sequence[Pair], code: Json | None
) -> list[Trace | None]:
    """The traces, ready to be graded, with None for each that has to be played again.

    `code` is what their evaluation recorded. A replay gives the episode's own `score` afresh. It
    also shows whether a tool's failure was a passing one and, where no code was recorded, whether
    the tools still answer as they did. If it goes another way, as in an environment with chance in
    it, the trace is good only while the code is the same.
    """
    env, same_code = scorer.env, code == hash_sources(scorer.env)
    always = has_episode_score(env) or not code

    def needs_replay(trace: Trace) -> bool:
        stopped = trace.meta.get("stopped")
        return env.is_interactive and stopped != "error" and (always or stopped == "failed")

    replays = iter(play_again(scorer.runner, [p for p in pairs if needs_replay(p[1])]))
    return [_rescore(t, next(replays), same_code) if needs_replay(t) else t for _, t in pairs]


def _rescore(trace: Trace, again: Trace, same_code: bool) -> Trace | None:
    if _crashed_in_play(trace):  # if the same calls work now, the model was not to blame
        return None if _agree(trace, again) and not _crashed_in_play(again) else trace
    if _crashed_in_play(again) or _text(again) != _text(trace):
        return trace if same_code and trace.status != "error" else None
    meta = {key: value for key, value in trace.meta.items() if key not in ("score", "error")}
    meta |= {key: again.meta[key] for key in ("score", "error") if key in again.meta}
    if again.status in ("failed", "error"):
        return replace(trace, meta=meta, status=again.status)
    return replace(trace, meta=meta, status="truncated" if "stopped" in meta else "ok")


def _agree(trace: Trace, again: Trace) -> bool:
    """Does the replay go the same way, as far as the trace goes?"""
    return _text(again)[: len(trace.messages)] == _text(trace)


def _crashed_in_play(trace: Trace) -> bool:
    return trace.meta.get("stopped") in ("failed", "error")


def _text(trace: Trace) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in trace.messages]


# An environment that is a Python object, or has a secret among its options, can't be loaded from
# a summary. So each evaluation leaves its own here, by its folder, for a gate in the same process.
_GRADERS: dict[tuple[Path, str], tuple[Env, EvalConfig]] = {}


class Unavailable(Exception):
    """The grader or the tasks of an evaluation can't be had here."""


def remember_grader(folder: Path, summary: Json, env: Env, settings: EvalConfig) -> None:
    if _why_unloadable(summary["config"]):
        _GRADERS[folder.resolve(), summary["grader"]["sha256"]] = env, settings


def _why_unloadable(config: Json) -> str | None:
    if any(str(config.get(key)).startswith("python: ") for key in ("env", "agent")):
        return "the grader was a Python object of another process"
    return (
        "a secret of the grader was not stored" if HIDDEN in str(config.get("env_args")) else None
    )


def regrade(candidate: Evaluation, baseline: Evaluation, given: Json) -> None:
    """Replace the outcomes of both by what the candidate's grader says now. No file changes.

    `given` may have an `env` and `env_args` that take the place of the stored ones.
    """
    sides = candidate, baseline
    if not all(side.is_ours for side in sides):
        raise Unavailable("one of the two was not made by stemloop eval")
    # Relative paths start where `eval` ran or, if its folder has been moved alone, here.
    recorded = (candidate.path / candidate.part("grader").get("cwd", Path.cwd())).resolve()
    places = [] if given or not recorded.is_dir() else [recorded]
    folder, causes, changed = candidate.path.resolve(), [], None
    for place in dict.fromkeys([*places, Path.cwd()]):
        with chdir(place):
            try:
                env, settings = _load(folder, candidate, given)
                tasks = load_tasks(env, settings.data, "test", 0)[: settings.limit]
            except InputError as error:
                causes.append(str(error))
                continue
            if hash_tasks(tasks) == candidate.part("data").get("sha256"):
                return _grade(sides, {task.id: task for task in tasks}, env, settings)
            changed = settings.data or "the generated tasks"
    if changed and candidate.part("code"):
        raise InputError(f"{changed} changed after the evaluations; repeat both")
    raise Unavailable(causes[0] if causes else "the tasks have changed since")


def _grade(
    sides: Sequence[Evaluation], tasks: dict[str, Task], env: Env, config: EvalConfig
) -> None:
    pairs: list[Pair] = []
    with Scorer(env, config) as scorer:
        for number, side in enumerate(sides):
            own = _pairs(side, number, tasks, env)
            found = refresh_by_replay(scorer, own, side.summary.get("code"))
            for (task, stored), trace in zip(own, found, strict=True):
                if trace is None and stored.status not in ("failed", "error"):
                    raise InputError(
                        f"the episodes in {side.path} go another way now, so they can't be graded "
                        "again; repeat its eval"
                    )
                pairs.append((task, trace or replace(stored, status="error")))
        graded = iter(scorer.score(pairs))
    for side in sides:
        side.take_grades([next(graded) for _ in side.rows])


def _load(folder: Path, result: Evaluation, given: Json) -> tuple[Env, EvalConfig]:
    stored = merge(result.part("config") | {"request": {}}, given)
    if not (why := _why_unloadable(stored)):
        settings, env = load_config_and_env(EvalConfig, None, stored)
        return env, settings
    if given or (key := (folder, result.part("grader").get("sha256", ""))) not in _GRADERS:
        raise Unavailable(why)
    return _GRADERS[key]


def _pairs(side: Evaluation, number: int, tasks: dict[str, Task], env: Env) -> list[Pair]:
    pairs = []
    for row in side.rows:
        with row.locate_errors():
            if (task := tasks.get(row.get("task_id"))) is None:
                raise ValueError(f"there is no task {row.get('task_id')!r}")
            trace, config = restore_trace(row, task, env), side.part("config")
            if is_endpoint(config.get("model", "")) and not has_request_fields(
                trace, request_fields(task, config.get("request") or {})
            ):
                raise ValueError(
                    "this reply was made without its task's response_format or tool_choice; "
                    "repeat that eval"
                )
            # A reward that compares a task's samples must not see those of the other model.
            pairs.append((task, replace(trace, group_id=f"{number}/{task.id}")))
    return pairs
