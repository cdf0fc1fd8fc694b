"""`evaluate`: one model on one set of tasks."""

from pathlib import Path
from typing import Any

from stemloop.api.console import reporting
from stemloop.api.failures import explained
from stemloop.api.setup import configure, described, tasks_from, text_side
from stemloop.config import EvalConfig
from stemloop.envs.scorer import Scorer
from stemloop.errors import InputError
from stemloop.model.sources import locate, read_json
from stemloop.records import Json
from stemloop.store import files
from stemloop.store.runs import locked
from stemloop.store.secrets import redact
from stemloop.store.traces import trace_row

SUMMARY = {"format": 1, "kind": "eval"}


def evaluate(*, config: str | Path | None = None, **options: Any) -> Json:
    """Grade a model's replies, write them and their summary into `out`, and return the summary."""
    with reporting() as progress, explained():
        settings, env = configure(EvalConfig, config, options)
        tasks = tasks_from(env, settings.data, "test", 0)[: settings.limit]
        out = Path(settings.out).expanduser()
        _check_ours(out)
        with locked(out):
            source = locate(settings.model)
            progress(f"loading {settings.model}")
            from stemloop.backends.sampler import local_sampler
            from stemloop.evals.held_out import run_eval
            from stemloop.model.loading import load_policy
            from stemloop.rollout.episodes import Episodes, fitting

            side = text_side(source, settings, env, tasks)
            kept = fitting(
                tasks, side.chat, side.max_prompt_tokens, settings.data or "generated tasks"
            )
            sampler = local_sampler(
                load_policy(source, side.chat.tokenizer, settings.backend, None)
            )
            with Scorer(env, settings) as scorer:
                episodes = Episodes(sampler, side.chat, scorer, side.max_new_tokens, settings.seed)
                figures, traces = run_eval(episodes, kept, settings.temperature, progress)
            summary = {
                **SUMMARY,
                **figures,
                "too_long": len(tasks) - len(kept),
                "model": {"name": source.name, "sha256": source.fingerprint},
                "data": described(settings.data, tasks),
                "config": redact(settings.model_dump() | {"max_new_tokens": side.max_new_tokens}),
            }
            # Until both files are new, the summary must not describe the old traces.
            files.write_json(out / "summary.json", {**SUMMARY, "incomplete": True})
            files.write_jsonl(out / "traces.jsonl", map(trace_row, traces))
            files.write_json(out / "summary.json", summary)
    return summary


def _check_ours(out: Path) -> None:
    """An earlier evaluation may be replaced, but nobody else's files."""
    summary = out / "summary.json"
    if summary.exists() or (out / "traces.jsonl").exists():
        kind = read_json(summary).get("kind") if summary.exists() else None
        if kind != "eval":
            raise InputError(f"{out} holds files that are not an evaluation; choose another --out")
