"""Health checks: signs in a run's metrics that training is going wrong.

A rule sees only the rows up to the current step. So a finding has the step at which it first held,
and is the same during training and afterwards.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from stemloop.records import Json

MIN_STEPS, MIN_GROUPS = 3, 16  # the least that the window of recent steps covers


@dataclass(frozen=True)
class Finding:
    code: str
    step: int
    title: str
    evidence: str
    advice: str


def check_health(metrics: Sequence[Json], config: Json) -> list[Finding]:
    """At most one finding of each kind, in the order in which they arose."""
    monitor = HealthMonitor(config)
    return [finding for row in metrics for finding in monitor.add(row)]


class HealthMonitor:
    """Applies `RULES` to a run's metrics row by row, at a constant cost per row."""

    def __init__(self, config: Json) -> None:
        self.pending_rules = dict(RULES)
        if config.get("teacher"):  # distillation learns even from groups with equal rewards
            del self.pending_rules["too_easy"], self.pending_rules["too_hard"]
            if not (config.get("env") or config.get("agent")):  # without rewards, nothing passes
                del self.pending_rules["entropy_collapse"]
        self.train: list[Json] = []
        self.best: Json = {}  # the evaluation with the highest reward
        self.before_best: list[Json] = []  # the steps that led up to it
        groups = _get(config, "prompts_per_step", 0) or 8
        self.window = max(MIN_STEPS, math.ceil(MIN_GROUPS / groups))

    def add(self, row: Json) -> list[Finding]:
        """The findings that arise with this row."""
        if "reward" not in row or row.get("phase") not in ("train", "eval"):
            return []
        if row["phase"] == "train":
            self.train.append(row)
        found = []
        for code, (title, rule, advice) in list(self.pending_rules.items()):
            if evidence := rule(self, row):
                found.append(Finding(code, row["step"], title, evidence, advice))
                del self.pending_rules[code]
        if row["phase"] == "eval" and _get(row, "reward") >= _get(self.best, "reward", -math.inf):
            self.best, self.before_best = row, self.train[-self.window :]
        return found

    def first(self, key: str) -> float:
        return _mean(self.train[: self.window], key)

    def last(self, key: str) -> float:
        """The mean over the latest window. If unknown it is NaN, which fails every comparison."""
        rows = self.train[-self.window :]
        return _mean(rows, key) if len(rows) == self.window else math.nan

    @property
    def span(self) -> str:
        """The latest window, by step numbers, since a finding may be read much later."""
        return f"in steps {self.train[-self.window]['step']} to {self.train[-1]['step']}"


def _get(row: Json, key: str, default: float = math.nan) -> float:
    return float(value) if isinstance(value := row.get(key), int | float) else default


def _values(rows: Sequence[Json], *key: str) -> Iterator[float]:
    for row in rows:
        value: Any = row
        for part in key:
            value = value.get(part) if isinstance(value, dict) else None
        if isinstance(value, int | float):
            yield value


def _mean(rows: Sequence[Json], *key: str) -> float:
    values = list(_values(rows, *key))
    return fmean(values) if values else math.nan


def _stderr(rows: Sequence[Json], *key: str) -> float:
    """The standard error of a mean over steps."""
    values = list(_values(rows, *key))
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def _collapse(run: HealthMonitor, row: Json) -> str | None:
    if row["phase"] == "eval":
        enough = len(run.train) >= run.window and _get(row, "n") >= MIN_GROUPS
        if enough and _get(row, "same_answer") >= 0.9:
            return f"{row['same_answer']:.0%} of the held-out tasks got the same answer"
    elif (share := run.last("same_answer")) >= 0.9:
        return f"{share:.0%} of the episodes {run.span} gave one answer, whatever the task"
    return None


def _entropy_collapse(run: HealthMonitor, row: Json) -> str | None:
    """Low entropy is a fault only if the model still fails: a good model is confident too."""
    was, now = run.first("entropy"), run.last("entropy")
    if now < min(0.1 * was, 0.1) and run.last("flat_groups") >= 0.6 and run.last("pass_rate") < 0.8:
        return (
            f"entropy fell from {was:.3f} to {now:.3f} a token; {run.last('flat_groups'):.0%} of "
            f"the groups now have equal rewards, and {run.last('pass_rate'):.0%} of episodes pass"
        )
    return None


def _eval_falling(run: HealthMonitor, row: Json) -> str | None:
    if row["phase"] != "eval" or not run.best:
        return None
    was = _mean(run.before_best, "reward") if run.before_best else run.first("reward")
    now, fall = run.last("reward"), run.best["reward"] - _get(row, "reward")
    # The same tasks are evaluated each time, so half of one interval's width is a fair margin.
    widths = [r["reward_interval"] for r in (run.best, row) if r.get("reward_interval")]
    margin = max([(high - low) / 2 for low, high in widths] or [1 / math.sqrt(row.get("n") or 1)])
    if now - was > 0.05 * abs(was) and fall > max(margin, 0.02 * abs(run.best["reward"])):
        return (
            f"since step {run.best['step']}, train reward rose from {was:.3f} to {now:.3f} while "
            f"held-out reward fell from {run.best['reward']:.3f} to {row['reward']:.3f}"
        )
    return None


def _lone_reward(run: HealthMonitor, row: Json) -> str | None:
    """One reward component has clearly risen, but neither the pass rate nor the others have."""
    window = max(run.window, 5)
    if row["phase"] != "train" or len(run.train) < 2 * window or len(row.get("rewards") or ()) < 2:
        return None
    early, late = run.train[:window], run.train[-window:]
    moves = {n: (_mean(early, "rewards", n), _mean(late, "rewards", n)) for n in row["rewards"]}
    rises = {name: now - was for name, (was, now) in moves.items() if not math.isnan(now - was)}
    if len(rises) < 2:
        return None
    top = max(rises, key=rises.__getitem__)
    noise = math.hypot(_stderr(early, "rewards", top), _stderr(late, "rewards", top))
    stuck = [name for name in rises if name != top and not 0.9 <= moves[name][1] <= 1]
    others = [rise for name, rise in rises.items() if name != top]
    alone = max(*others, _mean(late, "pass_rate") - _mean(early, "pass_rate")) < 0.2 * rises[top]
    if rises[top] >= 0.25 and rises[top] > 3 * noise and stuck and alone:
        rest = ", ".join(f"{n} went from {moves[n][0]:.2f} to {moves[n][1]:.2f}" for n in stuck[:3])
        return f"{top} rose from {moves[top][0]:.2f} to {moves[top][1]:.2f}, while {rest}"
    return None


def _too_easy(run: HealthMonitor, row: Json) -> str | None:
    if run.last("flat_groups") >= 0.8 and run.last("pass_rate") >= 0.9:
        return _describe_groups(run)
    return None


def _too_hard(run: HealthMonitor, row: Json) -> str | None:
    """Groups in which all episodes fail still give a gradient if their rewards differ."""
    failing = run.last("pass_rate") <= 0.1 and run.last("errors") < 0.5
    if failing and run.last("flat_groups") >= 0.8:
        return _describe_groups(run)
    return None


def _describe_groups(run: HealthMonitor) -> str:
    passed = f"{run.last('pass_rate'):.0%} of the episodes {run.span} passed"
    flat = f"{run.last('flat_groups'):.0%} of the groups had equal rewards"
    return f"{passed}, and {flat}, which teach nothing"


def _truncation(run: HealthMonitor, row: Json) -> str | None:
    if (share := run.last("truncated")) >= 0.35:
        return f"{share:.0%} of the episodes {run.span} met a limit on tokens, turns or time"
    return None


def _drift(run: HealthMonitor, row: Json) -> str | None:
    """Stale weights and bfloat16 both explain some gap between sampler and learner."""
    limit = 0.25 if run.last("staleness") > 0 else 0.05
    if (gap := run.last("logprob_gap")) > limit:
        return f"their log-probs differed by {gap:.3f} a token {run.span}; up to {limit} is usual"
    return None


def _grader_errors(run: HealthMonitor, row: Json) -> str | None:
    if row["phase"] == "eval" and _get(row, "errors") >= 0.1:
        return f"{row['errors']:.0%} of the held-out episodes got no reward"
    if (share := run.last("errors")) >= 0.05:
        return f"{share:.0%} of the episodes {run.span} got no reward, and were not trained on"
    return None


def _failed_episodes(run: HealthMonitor, row: Json) -> str | None:
    if row["phase"] == "eval" and _get(row, "failed") >= 0.1:
        return f"{row['failed']:.0%} of the held-out episodes got the lowest reward for it"
    if (share := run.last("failed")) >= 0.05:
        return f"{share:.0%} of the episodes {run.span} got the lowest reward for it"
    return None


RULES: dict[str, tuple[str, Callable[[HealthMonitor, Json], str | None], str]] = {
    "collapse": (
        "The model gives one answer to everything",
        _collapse,
        "Run stemloop audit to see what a constant answer earns, and balance the tasks' answers. "
        "Then start again with a lower --lr or a larger --group-size.",
    ),
    "entropy_collapse": (
        "The model has stopped exploring",
        _entropy_collapse,
        "Go back to an earlier checkpoint with a lower --lr, a higher temperature, or "
        "--set algo.entropy=0.01.",
    ),
    "eval_falling": (
        "Train reward rises while held-out reward falls",
        _eval_falling,
        "Use the best checkpoint, not the last. Read the top-scoring rollouts for a trick that the "
        "reward misses; add more varied tasks, or --set algo.kl=0.02.",
    ),
    "lone_reward": (
        "One part of the reward rises alone",
        _lone_reward,
        "Read late rollouts: the model may earn this part without doing the task. Lower its "
        "weight in a new run (--set rewards.NAME=W), or give it only for a right answer.",
    ),
    "too_easy": (
        "The tasks are too easy",
        _too_easy,
        "Stop here, or add harder tasks. --set algo.refill=3 replaces groups that teach nothing.",
    ),
    "too_hard": (
        "The tasks are too hard",
        _too_hard,
        "Check with stemloop audit that a right answer is rewarded. Warm up with sft, add "
        "easier tasks or partial credit, or raise --group-size.",
    ),
    "truncation": (
        "Many replies are cut off",
        _truncation,
        "Raise --max-new-tokens or max_turns. If replies ramble, --set algo.overlong_share=0.2.",
    ),
    "drift": (
        "Sampler and learner have drifted apart",
        _drift,
        "Lower --max-staleness or --lr. In a synchronous run, try --set backend.dtype=float32.",
    ),
    "grader_errors": (
        "The grader is failing",
        _grader_errors,
        "Read meta.error in the rollouts. Bring the service back, or give bad replies a low score "
        "in place of None.",
    ),
    "failed_episodes": (
        "A reward or tool raises or hangs",
        _failed_episodes,
        "Read meta.error in the rollouts. If the model is not the cause, fix the code, raise "
        "stemloop.RetryableError there, or raise reward_timeout or tool_timeout.",
    ),
}


def format_finding(finding: Finding) -> str:
    return f"{finding.title} (step {finding.step}): {finding.evidence}.\n  {finding.advice}"
