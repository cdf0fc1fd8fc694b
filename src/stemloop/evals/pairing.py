"""Two evaluations, task by task."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from stemloop.errors import InputError
from stemloop.evals.results import Evaluation, Outcome


@dataclass(frozen=True)
class Pair:
    """One task's mean scores. An errored episode of the candidate has the worst score.

    One of the baseline could have had any: `baseline` gives it the best, `baseline_low` the worst.
    """

    task_id: str
    family: tuple[str, str]
    slices: dict[str, str]
    candidate: float
    baseline: float
    baseline_low: float


def pair_up(
    candidate: Evaluation, baseline: Evaluation, metric: str, unfinished: Sequence[Outcome]
) -> tuple[list[Pair], float, float]:
    """The pairs, and the worst and the best score. A prompt dropped as too long has errored.

    `unfinished` are episodes of the baseline that might have had the best score too.
    """
    ours, theirs, doubtful = candidate.by_task, baseline.by_task, set(map(id, unfinished))

    def score(outcome: Outcome) -> float | None:
        return outcome.reward if metric == "reward" or outcome.reward is None else outcome.passed

    if all(outcome.reward is None for outcome in baseline.outcomes):
        raise InputError(f"every episode in {baseline.path} errored; evaluate it again")
    known = [s for s in map(score, candidate.outcomes + baseline.outcomes) if s is not None]
    worst, best = float(min(0, *known)), float(max(min(known) >= 0, *known))

    def value(outcome: Outcome, stand_in: float) -> float:
        # Each evaluation knows only its own lowest reward; a failure has the lowest of both.
        if (found := worst if outcome.failed else score(outcome)) is None:
            return stand_in
        return max(found, stand_in) if id(outcome) in doubtful else found

    def filled(own: list[Outcome], stand_in: float) -> float:
        return fmean([value(outcome, stand_in) for outcome in own] or [stand_in])

    pairs = []
    for task_id in sorted(ours.keys() | theirs.keys()):
        new, old = ours.get(task_id, []), theirs.get(task_id, [])
        clusters = sorted({o.cluster for o in new + old if o.cluster is not None})
        if len(clusters) > 1:
            raise InputError(f"task {task_id!r} is in two clusters: {', '.join(clusters[:2])}")
        family = ("cluster", clusters[0]) if clusters else ("task", task_id)
        slices = {field: value for o in new + old for field, value in o.slices.items()}
        means = filled(new, worst), filled(old, best), filled(old, worst)
        pairs.append(Pair(task_id, family, slices, *means))
    return pairs, worst, best
