"""Figures over a set of scored traces."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from stemloop.envs.base import Env, unscored
from stemloop.records import Json, Task, Trace


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def summarise(traces: Sequence[Trace]) -> Json:
    """Means leave out masked traces. The pass rate counts them as failed, so errors can't help."""
    names = dict.fromkeys(name for trace in traces for name in trace.scores)
    return {
        "n": len(traces),
        "reward": mean(trace.reward for trace in traces),
        "pass_rate": mean(trace.passed for trace in traces),
        "rewards": {name: mean(trace.scores.get(name) for trace in traces) for name in names},
        "truncated": mean(map(was_cut, traces)),
        "errors": mean(trace.reward is None for trace in traces),
        "turns": mean(len(replies(trace)) for trace in traces),
        "sampled_tokens": sum(len(turn.tokens) for trace in traces for turn in trace.turns),
    }


def replies(trace: Trace) -> list[Json]:
    return [message for message in trace.messages[trace.start :] if message["role"] == "assistant"]


def was_cut(trace: Trace) -> bool:
    return trace.status == "truncated" or any(turn.finish == "length" for turn in trace.turns)


def best_constant(env: Env, tasks: Sequence[Task]) -> Json | None:
    """The most that one reply, given to every task, scores: figure by figure.

    Only the built-in tasks know which replies to try, and only their own rewards are run.
    """
    replies = env._constant_replies(tasks)
    if env._decider is None or not replies:
        return None
    reward = env.rewards[env._decider]
    best = {
        name: max(fmean(fn(task, unscored(task, reply)) for task in tasks) for reply in replies)
        for name, fn in env.rewards.items()
        if getattr(fn, "__module__", None) == reward.__module__
    }
    return {"pass_rate": best[env._decider], "rewards": best}
