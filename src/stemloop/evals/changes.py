"""What one grader makes of some traces, against what another made of them."""

from collections.abc import Sequence

from stemloop.records import Json, Trace
from stemloop.rollout.metrics import mean, summarise

SHOWN = 10


def change(new: float | None, old: float | None) -> float | None:
    return None if new is None or old is None else new - old


def compare(new: Sequence[Trace], old: Sequence[Trace]) -> Json:
    """The old grader's summary, and the changes from it, over the traces that both graded."""
    both = {
        i: (a, b)
        for i, (a, b) in enumerate(zip(new, old, strict=True))
        if a.reward is not None and b.reward is not None
    }
    shifts = {i: change(a.reward, b.reward) or 0.0 for i, (a, b) in both.items()}
    moved = [i for i, (a, b) in both.items() if abs(shifts[i]) > 1e-9 or a.passed != b.passed]
    names = dict.fromkeys(name for trace in [*new, *old] for name in trace.scores)
    return {
        **summarise(old),
        "compared": len(both),
        "changed": len(moved),
        "newly_passed": sum(a.passed and not b.passed for a, b in both.values()),
        "newly_failed": sum(b.passed and not a.passed for a, b in both.values()),
        "change": mean(shifts.values()),
        "changes": {name: mean(_part(name, *pair) for pair in both.values()) for name in names},
        "moved_most": [
            {
                "row": i,
                "task_id": new[i].task_id,
                "reward": new[i].reward,
                "against": old[i].reward,
                "changes": {name: by for name in names if (by := _part(name, new[i], old[i]))},
            }
            for i in sorted(moved, key=lambda i: -abs(shifts[i]))[:SHOWN]
        ],
    }


def _part(name: str, new: Trace, old: Trace) -> float | None:
    return change(new.scores.get(name), old.scores.get(name))
