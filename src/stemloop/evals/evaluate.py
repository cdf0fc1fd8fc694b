"""`evaluate`: one model on one set of tasks."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from stemloop.backends.rollouts import open_model_rollouts
from stemloop.env_options import load_config_and_env
from stemloop.envs.env import Env, row_id
from stemloop.envs.loading import load_tasks
from stemloop.envs.source_hash import hash_sources
from stemloop.errors import InputError, StemloopError
from stemloop.evals.breakdown import assign_slices, compute_breakdown
from stemloop.evals.config import EvalConfig
from stemloop.evals.playing import Player, play
from stemloop.evals.regrade import refresh_by_replay, remember_grader
from stemloop.evals.reply_store import ReplyStore, check_folder, read_stored_header
from stemloop.evals.results import HEADER, TRACES, hash_json
from stemloop.formats.readers import read_rows
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.options import EvalOptions
from stemloop.provenance import REPLIES, Part, evaluation_provenance
from stemloop.records import Json, Task, Trace
from stemloop.rollout.endpoint_player import Remote, connect, is_endpoint, only_model
from stemloop.rollout.local import Local
from stemloop.rollout.metrics import best_constant, summarise
from stemloop.rollout.request_fields import (
    add_fields_to_replies,
    has_request_fields,
    request_fields,
)
from stemloop.rollout.scorer import PATIENCE, Scorer
from stemloop.runs import outputs
from stemloop.runs.dataset_info import dataset_info
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors
from stemloop.utils.secrets import redact

log = logging.getLogger("stemloop")

Progress = Callable[[str], None]
TRIAL = 64  # replies after which the grader is tried, so that a broken one stops a long job early


def evaluate(*, config: str | Path | None = None, **options: Unpack[EvalOptions]) -> Json:
    """Grade a model's replies, write them and their summary into `out`, and return the summary.

    Repeating a call plays only the episodes that `out` lacks, and grades all of them again.
    """
    with show_progress() as progress, translate_errors(), ExitStack() as stack:
        settings, env = load_config_and_env(EvalConfig, config, options)
        _check_options(settings)
        tasks = load_tasks(env, settings.data, "test", 0)[: settings.limit]
        fields = _request_fields(settings, tasks)
        slices, out = assign_slices(tasks, settings.slices), Path(settings.out).expanduser()
        check_folder(out, [settings.data])
        stack.enter_context(outputs.locked(out))
        scorer = stack.enter_context(Scorer(env, settings))
        model = _find_model(stack, settings, scorer)
        head = _describe(settings, env, model, tasks, out)
        journal = ReplyStore(out, head, outputs.access_of([settings.data, out / TRACES], out))
        if not settings.fresh:
            journal.reuse(env, tasks, settings.samples)
        _check_version(journal, model)
        _drop_asked_differently(journal, fields)
        _drop_outdated(journal, scorer, tasks)
        stored = list(journal.traces)

        kept = [task for task in tasks if task.id not in journal.too_long]
        if stored:
            note = "%d of %d episodes are from an earlier run in %s; --fresh plays them again"
            log.warning(note, len(stored), len(kept) * settings.samples, out)
        if _missing(journal, kept, settings.samples):
            if isinstance(model, Remote):
                player: Player = model
                model.worked = bool(stored)
                model.accepted = {name for task_id, _ in stored for name in fields[task_id]}
            else:
                progress(f"loading {settings.model}")
                episodes, kept = stack.enter_context(
                    open_model_rollouts(model, settings, env, tasks)
                )
                player, scorer = Local(episodes, settings.temperature), episodes.scorer
            _play_missing(journal, player, kept, settings.samples, progress)
            if isinstance(model, Remote):
                model.check_fields()

        progress("grading")
        played = [(t, journal.traces[t.id, i]) for t in kept for i in range(settings.samples)]
        traces = [
            replace(trace, meta=trace.meta | {"slices": slices[str(trace.task_id)]})
            for trace in map(add_fields_to_replies, _grade(scorer, played))
        ]
        if len(served := Counter(_served(journal))) > 1:
            if isinstance(model, Remote) and model.version():
                raise StemloopError("the server changed its model meanwhile; repeat the command")
            log.warning("the endpoint answered as several models: %s", dict(served))  # a router
        provenance = evaluation_provenance(head)
        summary = {
            **HEADER,
            **summarise(traces),
            "best_constant": best_constant(env, kept),
            **compute_breakdown(traces),
            "too_long": len(tasks) - len(kept),
            **head,
            "identity": hash_json(provenance.of_parts(REPLIES | Part.DATA)),
        }
        journal.finish(traces, summary)
        remember_grader(out, summary, env, settings)
    return summary


def _request_fields(settings: EvalConfig, tasks: list[Task]) -> dict[str, Json]:
    """What each task adds to its requests. A local model takes none."""
    found, hosted = {}, is_endpoint(settings.model)
    for task in tasks:
        try:
            found[task.id] = request_fields(task, settings.request) if hosted else {}
        except ValueError as error:
            raise InputError(f"{_place(task, settings.data)}: {error}") from error
    return found


def _place(task: Task, source: str | None) -> str:
    """Its file and line. Where a row gives several tasks, their ids start with the row's."""
    rows = read_rows(source) if source else []
    own = [row for row in rows if task.id.startswith(row_id(row))]
    return max(own, key=lambda row: len(row_id(row))).where if own else f"task {task.id}"


def _find_model(stack: ExitStack, settings: EvalConfig, scorer: Scorer) -> Remote | ModelSource:
    if not is_endpoint(settings.model):
        return resolve_model(settings.model, registry=settings.registry)
    api = connect(settings)
    name = settings.model_name or only_model(api, settings.request_timeout)
    return stack.enter_context(closing(Remote(api, name, scorer, settings)))


def _describe(
    settings: EvalConfig, env: Env, model: Remote | ModelSource, tasks: list[Task], out: Path
) -> Json:
    """The fields of the summary that make up its provenance."""
    code, added = hash_sources(env), (key for key in settings.rewards if ":" in key)
    resolved = {"max_new_tokens": settings.max_new_tokens or env.default_max_new_tokens}
    return {
        "model": {"name": model.name, "sha256": None}
        if isinstance(model, Remote)
        else model.described(read_stored_header(out)[0].get("model")),
        "data": dataset_info(settings.data, tasks),
        "grader": {
            "name": " + ".join(filter(None, [settings.env, settings.agent, *added])),
            "sha256": hash_json([code, redact(settings.env_args)]),
            "cwd": os.path.relpath(Path.cwd(), out.resolve()),  # where its relative paths start
        },
        "code": code,
        "config": redact(settings.model_dump() | resolved),
    }


def _check_version(journal: ReplyStore, model: Remote | ModelSource) -> None:
    """Our own server says which version a name stands for, so stale replies are found early."""
    now = model.version() if isinstance(model, Remote) and journal.traces else None
    if now and (stale := [k for k, t in journal.traces.items() if t.meta.get("model") != now]):
        journal.forget(stale)


def _drop_asked_differently(journal: ReplyStore, fields: dict[str, Json]) -> None:
    if other := [
        k for k, trace in journal.traces.items() if not has_request_fields(trace, fields[k[0]])
    ]:
        note = "%d episodes had another response_format or tool_choice, and are played again"
        log.warning(note, len(other))
        journal.forget(other)


def _drop_outdated(journal: ReplyStore, scorer: Scorer, tasks: list[Task]) -> None:
    by_id, keys = {task.id: task for task in tasks}, list(journal.traces)
    pairs = [(by_id[key[0]], journal.traces[key]) for key in keys]
    found = dict(zip(keys, refresh_by_replay(scorer, pairs, journal.code), strict=True))
    journal.traces |= {key: trace for key, trace in found.items() if trace}
    if outdated := [key for key, trace in found.items() if not trace]:
        log.warning("%d episodes go another way now, and are played again", len(outdated))
        journal.forget(outdated)


def _missing(journal: ReplyStore, tasks: list[Task], samples: int) -> list[tuple[Task, int]]:
    return [(t, i) for t in tasks for i in range(samples) if (t.id, i) not in journal.traces]


def _play_missing(
    journal: ReplyStore, player: Player, tasks: list[Task], samples: int, progress: Progress
) -> None:
    by_id, total = {task.id: task for task in tasks}, len(tasks) * samples
    earlier, names = list(journal.traces), set(_served(journal))
    wanted, shown = _missing(journal, tasks, samples), -1
    trial = max(TRIAL, PATIENCE * samples)
    tried = bool(earlier) or total <= trial
    while wanted:
        batches, wanted = play(player, wanted), []
        for traces in batches:
            # Another model behind the same name, as after a promotion, makes earlier rows useless.
            if names and (new := {t.meta.get("model") for t in traces} - names - {None}):
                log.warning("the endpoint now answers as %s, so those are played again", new.pop())
                journal.forget(earlier)
                names, wanted = set(), [(by_id[task_id], sample) for task_id, sample in earlier]
            journal.add(traces)
            if not tried and len(journal.traces) >= trial:
                tried, first = True, list(journal.traces.items())
                if pairs := [(by_id[key[0]], t) for key, t in first if t.status != "error"]:
                    player.scorer.score(pairs)
            if shown != (shown := len(journal.traces) * 20 // total):
                progress(f"evaluating: {len(journal.traces)} of {total} episodes done")


def _grade(scorer: Scorer, played: list[tuple[Task, Trace]]) -> list[Trace]:
    traces = scorer.score(played)
    scorer.check()  # before anything is written
    return traces


def _served(journal: ReplyStore) -> list[str]:
    return [trace.meta["model"] for trace in journal.traces.values() if "model" in trace.meta]


def _check_options(settings: EvalConfig) -> None:
    if is_endpoint(settings.model):
        return
    for name in ("model_name", "api_key_env", "request"):
        if getattr(settings, name):
            raise InputError(f"{name} is for an endpoint: give --model as a URL, https://host/v1")
    if settings.samples > 1 and not settings.temperature:
        raise InputError("greedy samples would all be the same; pass --temperature, such as 1")
