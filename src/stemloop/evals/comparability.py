"""Whether two evaluations can be compared, and whether the baseline had a fair chance."""

from pathlib import PurePath

from stemloop.errors import InputError
from stemloop.evals.results import Evaluation, Outcome
from stemloop.provenance import Difference, Part

SETTINGS = Part.SAMPLING | Part.LIMITS | Part.SETUP


def check_comparable(candidate: Evaluation, baseline: Evaluation) -> None:
    """Refuse other tasks, other tools and another choice of grader."""
    _check_tasks(candidate, baseline)
    both = f"{candidate.path} and {baseline.path}"
    if _changes(candidate, baseline, Part.ENVIRONMENT_CODE):
        raise InputError(
            f"{both} were played with different tools, max_turns, episode class or agent; "
            "repeat the command of the older evaluation"
        )
    hashes = {side.part("grader").get("sha256") for side in (candidate, baseline)}
    for key, was, now in _changes(candidate, baseline, Part.GRADER):
        moved = key in ("env", "agent") and PurePath(str(was)).name == PurePath(str(now)).name
        if not moved and (len(hashes) > 1 or None in hashes):
            raise InputError(
                f"{both} have different graders ({key}: {now} and {was}); "
                "evaluate both with the same one"
            )


def check_stored_grades(candidate: Evaluation, baseline: Evaluation, why: str) -> None:
    """For grades that can't be worked out again: the grader's code must have been the same."""
    new, old = (side.part("grader") for side in (candidate, baseline))
    if new.get("sha256") and old.get("sha256") and new["sha256"] != old["sha256"]:
        raise InputError(
            f"{candidate.path} and {baseline.path} have different graders (the code or options of "
            f"{new.get('name')} changed), and can't be graded again here ({why}); repeat both "
            "evaluations, which grades their stored replies"
        )


def _check_tasks(candidate: Evaluation, baseline: Evaluation) -> None:
    refusal = f"{candidate.path} and {baseline.path} are of different tasks"
    advice = "evaluate both with the same --data and --limit"
    new, old = candidate.part("data"), baseline.part("data")
    hashed = bool(new.get("sha256") and old.get("sha256"))
    if hashed and new["sha256"] != old["sha256"]:
        names = " and ".join(dict.fromkeys(str(data.get("name")) for data in (new, old)))
        raise InputError(f"{refusal} (from {names}); {advice}")
    ours, theirs = candidate.by_task, baseline.by_task
    for result, own, other in ((candidate, ours, theirs), (baseline, theirs, ours)):
        if len(lacking := sorted(other.keys() - own.keys())) > result.too_long:
            why = f"{result.path} lacks {len(lacking)}, such as {lacking[0]!r}"
            raise InputError(f"{refusal} ({why}); {advice}")
    for task_id in () if hashed else sorted(ours.keys() & theirs.keys()):
        prompts = [{o.prompt for o in own[task_id]} - {None} for own in (ours, theirs)]
        if all(prompts) and prompts[0].isdisjoint(prompts[1]):
            raise InputError(f"{refusal} (task {task_id!r} has two prompts); {advice}")


def other_settings(candidate: Evaluation, baseline: Evaluation) -> list[Difference]:
    """`was` is the baseline's value, and `now` the candidate's."""
    return _changes(candidate, baseline, SETTINGS)


def _changes(candidate: Evaluation, baseline: Evaluation, parts: Part) -> list[Difference]:
    if not (candidate.part("config") and baseline.part("config")):
        return []
    return candidate.provenance.changes_since(baseline.provenance, parts)


def handicaps(candidate: Evaluation, baseline: Evaluation, min_gain: float) -> list[str]:
    """Why a gain might come from the settings and not from the model."""
    new, old = candidate.provenance.sampling, baseline.provenance.sampling
    found = []
    if (
        None not in (new["temperature"], old["temperature"])
        and old["temperature"] > new["temperature"]
    ):
        found.append(
            f"the baseline was sampled hotter, at temperature {old['temperature']:g} against "
            f"{new['temperature']:g}; evaluate both at the same one"
        )
    patience = [side.provenance.values.get("tool_timeout", 0) for side in (baseline, candidate)]
    if patience[0] < patience[1] and any(outcome.failed for outcome in baseline.outcomes):
        found.append("the baseline's tools had less time; evaluate both with one tool_timeout")
    drawn = [f"{key} differs" for key in ("temperature", "max_new_tokens") if new[key] != old[key]]
    drawn += [f"{change.key} differs" for change in _changes(candidate, baseline, Part.LIMITS)]
    known = candidate.part("config") and baseline.part("config")
    if known and drawn and not _changes(candidate, baseline, Part.MODEL):
        found.append(f"both sides are the same model, and {drawn[0]}")
    elif known and candidate.model["sha256"] and min_gain >= 0:
        # An endpoint may hide a new model behind the old name; a hash of the weights can't.
        changes = _changes(candidate, baseline, Part.MODEL | SETTINGS)
        if all(change.key == "seed" for change in changes):
            found.append("both sides are the same model, with the same settings")
    return found


def unfairly_cut(candidate: Evaluation, baseline: Evaluation) -> list[Outcome]:
    """The baseline's episodes that might have been right, had they been allowed to finish.

    A local model that rambles up to a limit which the candidate had too has simply failed. One
    that was still reasoning, or is hosted and so not bound by our limit in production, has not.
    """
    limits = [side.provenance.sampling["max_new_tokens"] for side in (baseline, candidate)]
    others = [(c.was, c.now) for c in _changes(candidate, baseline, Part.LIMITS)]
    tighter = any(
        old != new and (None in (old, new) or old < new) for old, new in [limits, *others]
    )
    hosted = not baseline.model["sha256"]
    cut_too = {outcome.task_id for outcome in candidate.outcomes if outcome.cut}
    return [
        o
        for o in baseline.outcomes
        if o.cut and not o.passed and o.reward is not None
        if tighter
        or (o.task_id not in cut_too and o.cut != "turns" and (hosted or o.cut == "reasoning"))
    ]
