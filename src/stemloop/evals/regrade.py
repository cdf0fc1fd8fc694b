"""Grading stored replies again. A stored grade is never reused: its grader may have changed."""

from collections.abc import Sequence
from dataclasses import replace

from stemloop.envs.env import Env
from stemloop.envs.rewards import Pair
from stemloop.envs.source_hash import hash_sources
from stemloop.evals.replay import finished, has_episode_score, play_again
from stemloop.evals.saved_replies import trace_of
from stemloop.formats.readers import Row
from stemloop.records import Json, Task, Trace
from stemloop.rollout.scorer import Scorer


def restored(row: Row, task: Task, env: Env) -> Trace:
    """One of our stored traces, without its grades. Raises ValueError if the row is damaged."""
    trace, status = trace_of(row, task, env.is_interactive), row.get("status")
    if has_episode_score(env) and "score" not in trace.meta and status in ("failed", "error"):
        # The episode's own `score` raised. Only a replay can mend that.
        error = row.fields["meta"].get("error", "score failed")
        return replace(trace, status=status, meta=trace.meta | {"error": error})
    return trace


def rescored(scorer: Scorer, pairs: Sequence[Pair], code: Json | None) -> list[Trace | None]:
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

    plays = (play_again(scorer, task, trace) for task, trace in pairs if needs_replay(trace))
    replays = iter(finished(scorer, plays))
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
