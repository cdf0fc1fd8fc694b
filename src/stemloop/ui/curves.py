"""Which curves a run has. Plain data: the dashboard and the report each draw it their own way."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    """Curves on one pair of axes. `share`: values run from 0 to 1. `stacked`: they add up."""

    title: str
    note: str
    curves: list[Curve]
    share: bool = False
    stacked: bool = False


def main_figure(metrics: Sequence[Json]) -> str:
    """What a run is judged by. With a teacher alone, the rewards on record are all 0."""
    if any("teacher_kl" in row for row in metrics) and not any(r.get("rewards") for r in metrics):
        return "teacher_kl"
    return "reward" if any("reward" in row for row in metrics) else "loss"


def build_panels(metrics: Sequence[Json]) -> list[Panel]:
    """Those that have points. The first is the run's main one: reward, or loss for SFT."""
    rows = {phase: [r for r in metrics if r.get("phase") == phase] for phase in ("train", "eval")}

    def train(curves: dict[str, Reader], phase: str = "train") -> list[Curve]:
        found = (Curve(name, phase, _points(rows[phase], read)) for name, read in curves.items())
        return [curve for curve in found if curve.points]

    def both(read: Reader) -> list[Curve]:
        return train({"train": read}) + train({"eval": read}, "eval")

    names = dict.fromkeys(name for row in metrics for name in row.get("rewards") or ())
    parts: dict[str, Reader] = {name: _part(name) for name in names if len(names) > 1}
    groups = train({"all right": "all_right", "mixed": "mixed", "all wrong": "all_wrong"})
    times = train(
        {"sampling": "sample_seconds", "scoring": "score_seconds", "update": "update_seconds"}
    )
    tokens = train({"without sharing": "flat_tokens", "computed": "computed_tokens"})
    found = [
        Panel("Reward", "Mean reward. Evaluation is greedy.", both("reward")),
        Panel("Pass rate", "Share of episodes that passed.", both("pass_rate"), share=True),
        Panel("Reward parts", "Each part's mean in training, unweighted.", train(parts)),
        Panel("Reward parts, held out", "The same on held-out tasks.", train(parts, "eval")),
        Panel("Groups", "By which of a group's episodes passed.", groups, True, stacked=True),
        Panel(
            "Groups that teach nothing",
            "Share of groups whose rewards were all equal.",
            train({"train": "flat_groups"}),
            share=True,
        ),
        Panel("Loss", "Per trained token.", both("loss")),
        Panel("Entropy", "Mean negative log-prob of the sampled tokens.", both("entropy")),
        Panel("KL", "To the policy that the run started from.", both("kl")),
        Panel("KL to the teacher", "Reverse KL per sampled token.", both("teacher_kl")),
        Panel("Log-prob gap", "Between sampler and learner, per token.", both("logprob_gap")),
        Panel("Gradient norm", "Before clipping.", both("grad_norm")),
        Panel("Learning rate", "As scheduled.", both("lr")),
        Panel("Reply length", "Sampled tokens in an episode.", both(_reply_tokens)),
        Panel("Turns", "The model's messages in an episode.", both("turns")),
        Panel(
            "Cut off, failed and masked",
            "Share that met a limit, whose reward or tool raised, or that got no reward.",
            train({"cut off": "truncated", "failed": "failed", "masked": "errors"}),
            share=True,
        ),
        Panel("Same answer", "Share that gave the commonest answer.", both("same_answer"), True),
        Panel("Staleness", "Most steps between sampling and training.", both("staleness")),
        Panel(
            "Step time",
            "Seconds.",
            times or train({"step": "step_seconds"}),
            stacked=bool(times),
        ),
        Panel("Tokens trained", "In one pass, without and with shared prefixes.", tokens),
        Panel(
            "Tokens saved by sharing",
            "Share of the training pass that was not computed.",
            train({"train": _saved}),
            share=True,
        ),
    ]
    if main_figure(metrics) == "teacher_kl":
        found = sorted(found[6:], key=lambda panel: panel.title != "KL to the teacher")
    return [panel for panel in found if panel.curves]


def _points(rows: Sequence[Json], read: Reader) -> list[Point]:
    points = []
    for row in rows:
        value = row.get(read) if isinstance(read, str) else read(row)
        if isinstance(value, int | float) and math.isfinite(value):
            bounds = row.get("reward_interval") if read == "reward" else None
            points.append(Point(row["step"], value, *(bounds or ())))
    return points


def _part(name: str) -> Reader:
    return lambda row: (row.get("rewards") or {}).get(name)


def _reply_tokens(row: Json) -> Any:
    """Worked out, since older runs did not record it."""
    tokens, count = row.get("sampled_tokens"), row.get("n")
    return tokens / count if count and tokens is not None else None


def _saved(row: Json) -> Any:
    computed, whole = row.get("computed_tokens"), row.get("flat_tokens")
    return 1 - computed / whole if whole and computed is not None else None
