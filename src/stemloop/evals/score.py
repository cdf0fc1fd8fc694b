"""`score`: grading saved replies, with no model."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from stemloop.env_options import load_config_and_env
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.envs.loading import read_tasks
from stemloop.envs.rewards import Pair
from stemloop.errors import InputError
from stemloop.evals.changes import change, compare
from stemloop.evals.config import ScoreConfig
from stemloop.evals.replay import replay_traces
from stemloop.evals.results import hash_json
from stemloop.evals.saved_replies import lacks_results, parse_saved_reply
from stemloop.evals.task_index import TaskIndex
from stemloop.formats.readers import Row, read_rows
from stemloop.options import ScoreOptions
from stemloop.records import Json, Trace
from stemloop.rollout.metrics import summarise
from stemloop.rollout.scorer import Scorer
from stemloop.runs import outputs
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors


def score(
    traces: str | Path, *, config: str | Path | None = None, **options: Unpack[ScoreOptions]
) -> Json:
    """Grade saved replies or episodes against the tasks in `data`.

    Writes the same rows to `out`, with `reward`, `scores` and `passed`, and returns a summary.
    With `against` or `against_args`, both also say what changed from that other grader.
    """
    with show_progress(), translate_errors(), ExitStack() as stack:
        rival = None if isinstance(options.get("against"), str) else options.pop("against", None)
        settings, env = load_config_and_env(ScoreConfig, config, options)
        if settings.data is None:
            raise InputError("data is required: pass --data, the tasks that the replies answer")
        out = files.check_jsonl_path(settings.out)
        graders: list[tuple[EnvConfig, Env]] = [(settings, env)]
        if rival or settings.against or settings.against_args:
            graders.append(_other(settings, options.get("env"), rival or settings.against))
        rows = read_rows(str(traces))
        inputs = [traces, settings.data]
        access = stack.enter_context(outputs.claim(out, inputs, _scored_earlier(rows)))
        own = Path(traces).expanduser().resolve() == Path(settings.data).expanduser().resolve()
        read = [_pairs(rows, grader, settings.data, own) for _, grader in graders]
        scored, *others = (_scored(*g, pairs, rows) for g, pairs in zip(graders, read, strict=True))
        earlier: Sequence[Trace | None] = others[0] if others else [None] * len(rows)
        files.write_jsonl(out, map(_graded, rows, scored, earlier), access)
    return summarise(scored) | ({"against": compare(scored, others[0])} if others else {})


def _scored_earlier(rows: Sequence[Row]) -> outputs.IsOurs:
    """The episodes of an evaluation or a run look like scored rows, and may have cost money.
    So a file of episodes is replaced only by the same ones."""
    given = {hash_json(row.get("messages")) for row in rows}

    def is_scored(row: Json) -> bool:
        graded = row["scores"] and row["reward"] is not None and "passed" in row
        broken = row.get("status") in ("error", "failed") or {"error", "failure"} & row.keys()
        if not (graded or broken):
            return False
        is_episode = row.get("group_id") or "script" in (row.get("meta") or {})
        return not is_episode or hash_json(row["messages"]) in given

    return outputs.every_row(is_scored)


def _other(settings: ScoreConfig, own: Any, rival: Any) -> tuple[EnvConfig, Env]:
    """Another environment with only its own options, or the same one with some changed."""
    options = settings.model_dump(include=set(EnvConfig.model_fields))
    if rival is None or rival == settings.env:
        options |= {"env": own or settings.env}
        options |= {"env_args": settings.env_args | settings.against_args}
    else:
        options |= {"env": rival, "env_args": settings.against_args, "rewards": {}}
    try:
        return load_config_and_env(EnvConfig, None, options)
    except InputError as error:
        raise InputError(
            f"--against: {str(error).replace('--env-arg', '--against-arg')}"
        ) from error


def _pairs(rows: Sequence[Row], env: Env, data: str, own: bool) -> list[Pair]:
    """`own` says that the rows are also the tasks."""
    tasks = read_tasks(env, data)
    if not own or len(tasks) != len(rows):
        tasks = TaskIndex(tasks, rows, data, env.is_interactive).pair()
    pairs = []
    for row, task in zip(rows, tasks, strict=True):
        with row.locate_errors():
            pairs.append((task, parse_saved_reply(row, task, env.is_interactive)))
    return pairs


def _scored(config: EnvConfig, env: Env, pairs: list[Pair], rows: Sequence[Row]) -> list[Trace]:
    with Scorer(env, config) as scorer:
        traces = replay_traces(scorer.runner, pairs, [lacks_results(row) for row in rows])
        return scorer.score([(task, t) for (task, _), t in zip(pairs, traces, strict=True)])


def _graded(row: Row, trace: Trace, other: Trace | None) -> Json:
    graded = {**row.fields, **_grades(trace)}
    if isinstance(graded.get("against"), dict):  # from an earlier comparison
        del graded["against"]
    if other:
        graded["against"] = _grades(other) | {"change": change(trace.reward, other.reward)}
    if row.has("trace_format"):
        return graded | {"status": trace.status, "meta": trace.meta}
    for key in ("error", "failure") if row.has("scores") else ():
        if str(graded.get(key)).startswith(("reward '", "replay: ")):  # from an earlier grading
            del graded[key]
    if trace.graded:
        return graded
    # Not `error` for a failed row: `gate` takes that to mean masked, and would leave it out.
    return graded | {"failure" if trace.status == "failed" else "error": trace.meta["error"]}


def _grades(trace: Trace) -> Json:
    return {"reward": trace.reward, "scores": trace.scores, "passed": trace.passed}
