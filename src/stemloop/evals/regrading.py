"""Grading stored replies again. A stored grade is never reused: its grader may have changed."""

from collections.abc import Sequence
from dataclasses import replace

from stemloop.envs.base import Env
from stemloop.envs.rewards import Pair
from stemloop.envs.scorer import Scorer
from stemloop.evals.replay import replayed
from stemloop.evals.saved import trace_of
from stemloop.records import Task, Trace
from stemloop.store.rows import Row


def restored(row: Row, task: Task, env: Env) -> Trace:
    """One of our stored traces, without its grades. Raises ValueError if the row is damaged."""
    return trace_of(row, task, env._interactive)


def rescored(scorer: Scorer, pairs: Sequence[Pair]) -> list[Trace]:
    """The traces, each with a fresh `score` from the episode's class, if it has that method.

    That takes a replay. Where the replay goes another way, as in an environment with chance in
    it, its score would be that of another episode, so the first one stays.
    """
    traces = [trace for _, trace in pairs]
    if scorer.env.episode is None or "score" not in scorer.env.rewards:
        return traces
    return [
        replace(trace, meta=trace.meta | {"score": again.meta["score"]})
        if again.status == trace.status and "score" in again.meta and _text(again) == _text(trace)
        else trace
        for trace, again in zip(traces, replayed(scorer, pairs, [True] * len(pairs)), strict=True)
    ]


def _text(trace: Trace) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in trace.messages]
