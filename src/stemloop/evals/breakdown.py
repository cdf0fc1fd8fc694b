"""What an evaluation reports beyond its means: intervals, pass@k, slices, tokens and latency."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import comb
from typing import TypeVar

import numpy as np

from stemloop.envs.failures import apply_failure_reward
from stemloop.errors import InputError, unknown
from stemloop.evals.results import Outcome, is_label, to_label
from stemloop.formats.fields import normalize_name
from stemloop.records import Json, Task, Trace
from stemloop.rollout.metrics import is_truncated, mean, part_scores
from stemloop.utils.stats import confidence_interval

T = TypeVar("T")
USUAL = ("difficulty", "level", "subject", "subject_name", "scenario", "category", "outcome")
MAX_USUAL_VALUES = 100  # a field with more is no slice, unless it is asked for


def assign_slices(tasks: Sequence[Task], asked: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each task's value in each field that the results are broken down by."""
    labels = {task.id: _labels(task) for task in tasks}
    values: dict[str, set[str]] = defaultdict(set)
    for own in labels.values():
        for field, value in own.items():
            values[field].add(value)
    fields = [field for field in USUAL if 0 < len(values.get(field, ())) <= MAX_USUAL_VALUES]
    for field in map(normalize_name, asked):
        if field not in values:
            raise InputError(f"--slice: {unknown('task field', field, values)}")
        fields.append(field)
    return {key: {f: own[f] for f in fields if f in own} for key, own in labels.items()}


def _labels(task: Task) -> dict[str, str]:
    # The public retail rows number each paraphrase of a scenario, and the cluster is its name.
    given = {"cluster": task.cluster, "scenario": task.info.get("scenario_id") and task.cluster}
    given |= {normalize_name(str(key)): value for key, value in task.info.items()}
    return {key: to_label(value) for key, value in given.items() if is_label(value)}


def summarise_outcomes(outcomes: Sequence[Outcome]) -> Json:
    """The reward leaves masked episodes out, and the pass rate counts them as not passed."""
    rewards, passes = [o.reward for o in outcomes], [float(o.passed) for o in outcomes]
    families = [outcome.family for outcome in outcomes]
    return {
        "n": len(outcomes),
        "reward": mean(rewards),
        "pass_rate": mean(passes),
        "intervals": {"reward": _range(rewards, families), "pass_rate": _range(passes, families)},
    }


def compute_breakdown(traces: Sequence[Trace]) -> Json:
    traces = apply_failure_reward(traces)
    outcomes = [
        Outcome(str(t.task_id), t.cluster, t.reward, t.passed, t.meta["slices"]) for t in traces
    ]
    families = [outcome.family for outcome in outcomes]
    tasks = list(group_by(outcomes, lambda outcome: outcome.task_id).values())
    parts = dict.fromkeys(name for trace in traces for name in trace.scores)
    usage = [trace.meta.get("usage", {}) for trace in traces]
    columns = {
        "truncated": [float(is_truncated(trace)) for trace in traces],
        "errors": [float(trace.reward is None) for trace in traces],
        "failed": [float(trace.status == "failed") for trace in traces],
        "prompt_tokens": [used.get("prompt_tokens") for used in usage],
        "completion_tokens": [used.get("completion_tokens") for used in usage],
        "latency": [trace.meta.get("seconds") for trace in traces],
    }
    intervals = summarise_outcomes(outcomes)["intervals"]
    intervals |= {name: _range(column, families) for name, column in columns.items()}
    intervals["rewards"] = {p: _range(part_scores(traces, p), families) for p in parts}
    samples, repeated = len(tasks[0]), {}
    ks = sorted({samples, *(2**i for i in range(samples.bit_length()))})
    wins = [sum(outcome.passed for outcome in own) for own in tasks]
    for name, estimate in (("pass_at_k", pass_at_k), ("pass_hat_k", pass_hat_k)):
        by_k = {str(k): [estimate(samples, won, k) for won in wins] for k in ks}
        repeated[name] = {k: mean(values) for k, values in by_k.items()}
        intervals[name] = {k: _range(v, [own[0].family for own in tasks]) for k, v in by_k.items()}
    return {
        "tasks": len(tasks),
        "clusters": len(set(families)),
        "samples": samples,
        **repeated,
        "sampled_tokens": sum(filter(None, columns["completion_tokens"])),
        "tokens": {side: mean(columns[f"{side}_tokens"]) for side in ("prompt", "completion")},
        "latency": _latency([seconds for seconds in columns["latency"] if seconds is not None]),
        "intervals": intervals,
        "slices": _by_slice(outcomes),
    }


def pass_at_k(n: int, passes: int, k: int) -> float:
    """The chance that any of k tries passes, estimated without bias from n."""
    return 1 - comb(n - passes, k) / comb(n, k)


def pass_hat_k(n: int, passes: int, k: int) -> float:
    """The chance that all of k tries pass, estimated without bias from n."""
    return comb(passes, k) / comb(n, k)


def group_by(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _by_slice(outcomes: Sequence[Outcome]) -> Json:
    members: dict[str, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        for field, value in outcome.slices.items():
            members[field][value].append(outcome)
    return {f: {v: summarise_outcomes(own[v]) for v in sorted(own)} for f, own in members.items()}


def _range(values: Sequence[float | None], families: Sequence[Hashable]) -> list[float] | None:
    known = [(v, family) for v, family in zip(values, families, strict=True) if v is not None]
    found = confidence_interval([value for value, _ in known], [family for _, family in known])
    return list(found) if found else None


def _latency(seconds: list[float]) -> Json:
    p50, p95 = np.quantile(seconds, [0.5, 0.95]).tolist() if seconds else (None, None)
    return {"mean": mean(seconds), "p50": p50, "p95": p95}
