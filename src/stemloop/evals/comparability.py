"""Whether two evaluations can be compared, and whether their settings favour the candidate."""

from collections.abc import Iterator
from pathlib import PurePath

from stemloop.errors import InputError
from stemloop.evals.results import Evaluation, Outcome
from stemloop.provenance import Difference, Part

SETTINGS = Part.SAMPLING | Part.LIMITS | Part.SETUP


def differences(candidate: Evaluation, baseline: Evaluation, parts: Part) -> list[Difference]:
    """The options that differ. `was` is the baseline's value, and `now` the candidate's."""
    if not (candidate.config and baseline.config):
        return []
    return candidate.provenance.changes_since(baseline.provenance, parts)


def check_comparable(candidate: Evaluation, baseline: Evaluation) -> None:
    """Raise InputError unless both have the same tasks, tools and choice of grader."""
    _check_same_tasks(candidate, baseline)
    both = f"{candidate.path} and {baseline.path}"
    if differences(candidate, baseline, Part.ENVIRONMENT_CODE):
        raise InputError(
            f"{both} were played with different tools, max_turns, episode class or agent; "
            "repeat the command of the older evaluation"
        )
    hashes = {side.grader.get("sha256") for side in (candidate, baseline)}
    for key, was, now in differences(candidate, baseline, Part.GRADER):
        moved = key in ("env", "agent") and PurePath(str(was)).name == PurePath(str(now)).name
        if not moved and (len(hashes) > 1 or None in hashes):
            raise InputError(
                f"{both} have different graders ({key}: {now} and {was}); "
                "evaluate both with the same one"
            )


def _check_same_tasks(candidate: Evaluation, baseline: Evaluation) -> None:
    refusal = f"{candidate.path} and {baseline.path} are of different tasks"
    advice = "evaluate both with the same --data and --limit"
    hashed = bool(candidate.data.get("sha256") and baseline.data.get("sha256"))
    if hashed and candidate.data["sha256"] != baseline.data["sha256"]:
        names = dict.fromkeys(str(side.data.get("name")) for side in (candidate, baseline))
        raise InputError(f"{refusal} (from {' and '.join(names)}); {advice}")
    new, old = candidate.by_task(), baseline.by_task()
    for side, missing in ((candidate, old.keys() - new), (baseline, new.keys() - old)):
        if len(missing) > side.too_long:
            reason = f"{side.path} lacks {len(missing)}, such as {min(missing)!r}"
            raise InputError(f"{refusal} ({reason}); {advice}")
    for task_id in () if hashed else sorted(new.keys() & old.keys()):
        prompts = [{o.prompt_hash for o in tasks[task_id]} - {None} for tasks in (new, old)]
        if all(prompts) and prompts[0].isdisjoint(prompts[1]):
            raise InputError(f"{refusal} (task {task_id!r} has two prompts); {advice}")


def find_confounders(candidate: Evaluation, baseline: Evaluation, min_gain: float) -> Iterator[str]:
    """Reasons why a gain might come from the settings and not from the model."""
    new, old = candidate.provenance.sampling, baseline.provenance.sampling
    temperatures = old["temperature"], new["temperature"]
    if None not in temperatures and temperatures[0] > temperatures[1]:
        yield (
            f"the baseline was sampled hotter, at temperature {old['temperature']:g} against "
            f"{new['temperature']:g}; evaluate both at the same one"
        )
    timeouts = [side.provenance.values.get("tool_timeout", 0) for side in (baseline, candidate)]
    if timeouts[0] < timeouts[1] and any(outcome.failed for outcome in baseline.outcomes):
        yield "the baseline's tools had less time; evaluate both with one tool_timeout"
    if not (candidate.config and baseline.config):
        return
    unequal = [key for key in ("temperature", "max_new_tokens") if new[key] != old[key]]
    unequal += [change.key for change in differences(candidate, baseline, Part.LIMITS)]
    if unequal and not differences(candidate, baseline, Part.MODEL):
        yield f"both sides are the same model, and {unequal[0]} differs"
    elif candidate.model["sha256"] and min_gain >= 0:
        # Only a hash of the weights shows this: an endpoint may put a new model behind a name.
        changes = differences(candidate, baseline, Part.MODEL | SETTINGS)
        if all(change.key == "seed" for change in changes):
            yield "both sides are the same model, with the same settings"


def unfairly_truncated(candidate: Evaluation, baseline: Evaluation) -> list[Outcome]:
    """The baseline's episodes that might have passed, had they been allowed to finish.

    A local model that runs into a limit which the candidate had too has simply failed. One that
    was still reasoning has not, nor has a hosted one, which our limit does not bind in production.
    """
    limits = [[side.provenance.sampling["max_new_tokens"] for side in (baseline, candidate)]]
    limits += [[was, now] for _, was, now in differences(candidate, baseline, Part.LIMITS)]
    tighter = any(old != new and (None in (old, new) or old < new) for old, new in limits)
    hosted = not baseline.model["sha256"]
    truncated_too = {outcome.task_id for outcome in candidate.outcomes if outcome.truncated_by}

    def is_unfair(outcome: Outcome) -> bool:
        excused = outcome.truncated_by != "turns" if hosted else outcome.truncated_by == "reasoning"
        return tighter or (excused and outcome.task_id not in truncated_too)

    failures = (o for o in baseline.outcomes if not o.passed and o.reward is not None)
    return [outcome for outcome in failures if outcome.truncated_by and is_unfair(outcome)]
