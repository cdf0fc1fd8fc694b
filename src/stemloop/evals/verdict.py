"""Pass, fail or inconclusive, and why."""

from collections.abc import Sequence
from statistics import fmean

from stemloop.errors import InputError, unknown
from stemloop.evals.comparability import handicaps, other_settings, unfairly_cut
from stemloop.evals.config import GateConfig
from stemloop.evals.paired_test import MIN_CLUSTERS, bounds, more_tasks, unseen
from stemloop.evals.pairing import Pair, pair_up
from stemloop.evals.results import GATE_FORMAT, Evaluation, Outcome
from stemloop.formats.fields import normalize_name
from stemloop.records import Json
from stemloop.utils.secrets import redact

SEVERITY = ("pass", "inconclusive", "fail")
TIE = 1e-9
Finding = tuple[str, str]  # a verdict and its reason


def decide(
    candidate: Evaluation, baseline: Evaluation, config: GateConfig, notes: list[str]
) -> Json:
    """`notes` say what else a reader of the verdict should know."""
    cut = unfairly_cut(candidate, baseline)
    pairs, worst, best = pair_up(candidate, baseline, config.metric, cut)
    spread = best - worst or 1.0
    whole = compare(pairs, spread, config.min_gain)
    # Prompts too long for both models say nothing of the difference, but they count for the floor.
    sides = {"candidate": _side(candidate), "baseline": _side(baseline)}
    neither = max(sides["candidate"]["tasks"] + candidate.too_long - len(pairs), 0)
    overall = (whole["candidate"] * len(pairs) + worst * neither) / (len(pairs) + neither)
    findings = [gain := _gain(whole, config)]
    findings += [("inconclusive", why) for why in handicaps(candidate, baseline, config.min_gain)]
    passes, objection = _pass_rate(candidate, baseline, cut, config)
    findings += [objection] if objection and config.metric == "reward" else []
    if cut and gain[0] == "inconclusive":
        advice = "evaluate it with a higher limit, such as --max-new-tokens"
        findings.insert(
            0, ("inconclusive", f"{len(cut)} of the baseline's episodes were cut off; {advice}")
        )
    if sides["candidate"]["errors"] == len(candidate.outcomes):
        findings.append(("fail", "every episode of the candidate errored"))
    if config.floor is not None:
        low = overall < config.floor - TIE
        why = f"its {config.metric}, {overall:.3f}, {'is below' if low else 'reaches'} the floor"
        findings.append(("fail" if low else "pass", f"{why} of {config.floor:g}"))
    slices = []
    for (field, value), own in _protected(pairs, config.protect).items():
        figures = compare(own, spread)
        verdict, why = _regression(figures, config.max_drop)
        slices.append({"field": field, "value": value, "verdict": verdict, **figures})
        findings += [] if verdict == "pass" else [(verdict, f"{field}={value} {why}")]
    findings.sort(key=lambda finding: -SEVERITY.index(finding[0]))
    more = None
    if findings[0][0] == gain[0] == "inconclusive" and not cut:
        differences, families = [p.candidate - p.baseline for p in pairs], [p.family for p in pairs]
        more = more_tasks(differences, families, config.min_gain, spread)
    worse = [pair for pair in pairs if pair.candidate < pair.baseline_low - TIE]
    return {
        "format": GATE_FORMAT,
        "kind": "gate",
        "verdict": findings[0][0],
        **{key: whole[key] for key in ("difference", "interval", "n", "clusters")},
        "metric": config.metric,
        "more_tasks": more,
        "reasons": [why for _, why in findings],
        "notes": notes + _notes(candidate, baseline, len(cut), worst, best),
        "pass_rate": {key: passes[key] for key in ("difference", "interval")},
        "slices": slices,
        "worse": [
            {"task_id": pair.task_id, "baseline": pair.baseline_low, "candidate": pair.candidate}
            for pair in sorted(worse, key=lambda pair: pair.candidate - pair.baseline_low)
        ],
        "better": sum(pair.candidate > pair.baseline + TIE for pair in pairs),
        **{name: side | {"mean": whole[name]} for name, side in sides.items()},
        "data": candidate.part("data") or baseline.part("data") or None,
        "grader": candidate.part("grader") or baseline.part("grader") or None,
        "config": redact(config.model_dump()),
    }


def compare(pairs: Sequence[Pair], spread: float, bar: float = 0.0) -> Json:
    """The baseline's errors widen the interval: they can bring about neither a pass nor a fail."""
    families = [pair.family for pair in pairs]
    least = [pair.candidate - pair.baseline for pair in pairs]
    most = [pair.candidate - pair.baseline_low for pair in pairs]
    low, high = bounds(least, families) or (-spread, spread)
    if most != least:
        high = (bounds(most, families) or (-spread, spread))[1]
    clusters = len(set(families))
    if bar < 0 and low <= 0:  # two models that agreed so far may differ on the next task
        low = max(low - unseen(clusters) * spread, -spread)
    return {
        "n": len(pairs),
        "clusters": clusters,
        "candidate": fmean(pair.candidate for pair in pairs),
        "baseline": fmean(pair.baseline for pair in pairs),
        "difference": round(fmean(least), 10) + 0.0,
        "interval": [low, high],
    }


def _pass_rate(
    candidate: Evaluation, baseline: Evaluation, cut: Sequence[Outcome], config: GateConfig
) -> tuple[Json, Finding | None]:
    """A higher reward is no gain if fewer tasks are solved, as when only the format got better."""
    pairs = pair_up(candidate, baseline, "pass_rate", cut)[0]
    figures, allowed = compare(pairs, 1.0), max(config.max_drop, -config.min_gain)
    known = [pair for pair in pairs if pair.baseline == pair.baseline_low]
    verdict, why = _regression(compare(known, 1.0), allowed) if known else ("pass", "")
    return figures, None if verdict == "pass" else (verdict, f"the pass rate {why}")


def _notes(
    candidate: Evaluation, baseline: Evaluation, cut: int, worst: float, best: float
) -> list[str]:
    notes = [
        f"{change.key} is {change.now} for the candidate, and {change.was} for the baseline"
        for change in other_settings(candidate, baseline)
    ]
    if baseline.part("config") and baseline.provenance.sampling["temperature"] is None:
        notes.append("the baseline was sampled at its host's own temperature")
    for name, result, score in (("candidate", candidate, worst), ("baseline", baseline, best)):
        side = _side(result)
        if side["errors"] or side["too_long"]:
            notes.append(
                f"the {name} has {side['errors']} errored episodes and {side['too_long']} prompts "
                f"too long, which count as {score:g}; repeating its eval retries the errors"
            )
        if failed := sum(outcome.failed for outcome in result.outcomes):
            notes.append(f"a reward or tool failed on {failed} of the {name}'s episodes")
        if count := sum(bool(outcome.cut) for outcome in result.outcomes):
            unknown = f", of which {cut} count as {best:g}" if cut and result is baseline else ""
            notes.append(f"{count} of the {name}'s episodes were cut off at a limit{unknown}")
    return notes


def _gain(whole: Json, config: GateConfig) -> Finding:
    (low, high), bar = whole["interval"], config.min_gain
    found = f"the gain in {config.metric} is between {low:+.3f} and {high:+.3f}"
    if low > bar:
        return "pass", f"{found}, above {bar:g}"
    if high < bar:
        return "fail", f"{found}, below {bar:g}"
    if whole["clusters"] < MIN_CLUSTERS:
        have = f"these are {whole['clusters']}"
        return (
            "inconclusive",
            f"a verdict takes {MIN_CLUSTERS} independent tasks or clusters; {have}",
        )
    return "inconclusive", f"{found}, which includes {bar:g}"


def _regression(figures: Json, allowed: float) -> Finding:
    fell = f"fell by {-figures['difference']:.3f} on {figures['n']} tasks"
    if figures["interval"][1] < -allowed:
        return "fail", fell
    if figures["difference"] < -allowed - TIE:
        return "inconclusive", f"{fell}, which may be chance; add tasks, or allow --max-drop"
    return "pass", ""


def _protected(pairs: Sequence[Pair], rules: Sequence[str]) -> dict[tuple[str, str], list[Pair]]:
    chosen: dict[tuple[str, str], list[Pair]] = {}
    for rule in rules:
        name, equals, wanted = (part.strip() for part in rule.partition("="))
        fields = {normalize_name(field): field for pair in pairs for field in pair.slices}
        if (field := fields.get(normalize_name(name))) is None:
            raise InputError(
                f"--protect: {unknown('slice', name, fields)} (eval's --slice adds one)"
            )
        members: dict[str, list[Pair]] = {}
        for pair in pairs:
            if field in pair.slices:
                members.setdefault(pair.slices[field], []).append(pair)
        if equals and wanted not in members:
            raise InputError(f"--protect: {unknown(field, wanted, members)}")
        chosen |= {(field, v): members[v] for v in ([wanted] if equals else sorted(members))}
    return chosen


def _side(result: Evaluation) -> Json:
    return {
        "path": str(result.path.resolve()),
        "model": result.model,
        "sampling": result.provenance.sampling if result.part("config") else None,
        "pass_rate": fmean(outcome.passed for outcome in result.outcomes),
        "tasks": len(result.by_task),
        "errors": sum(outcome.reward is None for outcome in result.outcomes),
        "too_long": result.too_long,
    }
