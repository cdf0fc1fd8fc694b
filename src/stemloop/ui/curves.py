"""A run's metrics as panels of curves, which the dashboard and the report both draw."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stemloop.records import Json

Reader = str | Callable[[Json], Any]  # a field of a metrics row, or a function of the row


@dataclass(frozen=True)
class Point:
    """`low` and `high` bound a 95% interval, where there is one."""

    step: int
    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Curve:
    name: str
    phase: str  # train or eval
    points: list[Point]


@dataclass(frozen=True)
class Panel:
    """The curves of one chart."""

    title: str
    note: str
    curves: list[Curve]
    is_fraction: bool = False  # its values run from 0 to 1
    stacked: bool = False


def main_metric(metrics: Sequence[Json]) -> str:
    """The metric that a run is judged by. In pure distillation, every reward is 0."""
    if any("teacher_kl" in row for row in metrics) and not any(r.get("rewards") for r in metrics):
        return "teacher_kl"
    return "reward" if any("reward" in row for row in metrics) else "loss"


def build_panels(metrics: Sequence[Json]) -> list[Panel]:
    """The panels that have any data. The first shows the run's main metric."""
    rows = {phase: [r for r in metrics if r.get("phase") == phase] for phase in ("train", "eval")}

    def curves(readers: Mapping[str, Reader], phase: str = "train") -> list[Curve]:
        found = (Curve(name, phase, _points(rows[phase], read)) for name, read in readers.items())
        return [curve for curve in found if curve.points]

    def both(read: Reader) -> list[Curve]:
        return curves({"train": read}) + curves({"eval": read}, "eval")

    names = reward_names(metrics)
    parts = {name: _reward_reader(name) for name in names if len(names) > 1}
    groups = curves({"all right": "all_right", "mixed": "mixed", "all wrong": "all_wrong"})
    equal, saved = curves({"train": "flat_groups"}), curves({"train": _share_saved})
    ends = curves({"cut off": "truncated", "failed": "failed", "masked": "errors"})
    phases = {"sampling": "sample_seconds", "scoring": "score_seconds", "update": "update_seconds"}
    times, total = curves(phases), curves({"step": "step_seconds"})
    tokens = curves({"without sharing": "flat_tokens", "computed": "computed_tokens"})
    fraction = partial(Panel, is_fraction=True)
    reward_panels = [
        Panel("Reward", "Mean reward. Evaluation uses greedy decoding.", both("reward")),
        fraction("Pass rate", "Share of episodes that passed.", both("pass_rate")),
        Panel("Reward parts", "Each reward's unweighted mean in training.", curves(parts)),
        Panel("Reward parts, held out", "Each reward's unweighted mean.", curves(parts, "eval")),
        fraction("Groups", "Share of groups, by how many episodes passed.", groups, stacked=True),
        fraction("Zero-variance groups", "Share of groups whose rewards were all equal.", equal),
    ]
    panels = [
        Panel("Loss", "Mean loss per trained token.", both("loss")),
        Panel("Entropy", "Mean negative log-prob of the sampled tokens.", both("entropy")),
        Panel("KL", "KL divergence from the policy that the run started with.", both("kl")),
        Panel("KL to the teacher", "Reverse KL per sampled token.", both("teacher_kl")),
        Panel("Log-prob gap", "Between sampler and learner, per token.", both("logprob_gap")),
        Panel("Gradient norm", "Before clipping.", both("grad_norm")),
        Panel("Learning rate", "With warmup and decay applied.", both("lr")),
        Panel("Reply length", "Sampled tokens per episode.", both("reply_tokens")),
        Panel("Turns", "Assistant messages per episode.", both("turns")),
        fraction("Cut off, failed and masked", "Hit a limit, raised, or got no reward.", ends),
        fraction("Same answer", "Share that gave the most common answer.", both("same_answer")),
        Panel("Staleness", "Most steps between sampling and training.", both("staleness")),
        Panel("Step time", "Seconds.", times or total, stacked=bool(times)),
        Panel("Tokens trained", "In one pass, without and with prefix sharing.", tokens),
        fraction("Tokens saved by sharing", "Share of training tokens not computed.", saved),
    ]
    if main_metric(metrics) == "teacher_kl":
        panels.sort(key=lambda panel: panel.title != "KL to the teacher")
    else:
        panels = reward_panels + panels
    return [panel for panel in panels if panel.curves]


def reward_names(metrics: Sequence[Json]) -> list[str]:
    return list(dict.fromkeys(name for row in metrics for name in row.get("rewards") or ()))


def _points(rows: Sequence[Json], read: Reader) -> list[Point]:
    points = []
    for row in rows:
        value = row.get(read) if isinstance(read, str) else read(row)
        if isinstance(value, int | float) and math.isfinite(value):
            bounds = row.get("reward_interval") if read == "reward" else None
            points.append(Point(row["step"], value, *(bounds or ())))
    return points


def _reward_reader(name: str) -> Reader:
    return lambda row: (row.get("rewards") or {}).get(name)


def _share_saved(row: Json) -> Any:
    computed, unshared = row.get("computed_tokens"), row.get("flat_tokens")
    return 1 - computed / unshared if unshared and computed is not None else None
