"""`gate` and `leaderboard`: comparing evaluations, without running a model."""

import logging
from pathlib import Path
from typing import Unpack

from stemloop.config_loader import load_config
from stemloop.env_options import object_label
from stemloop.errors import InputError
from stemloop.evals.comparability import check_comparable, check_stored_grades
from stemloop.evals.config import GateConfig
from stemloop.evals.regrade import Unavailable, regrade
from stemloop.evals.results import GATE, PROGRESS, SUMMARY, TRACES, Evaluation
from stemloop.evals.verdict import decide
from stemloop.options import GateOptions
from stemloop.records import Json
from stemloop.runs import outputs
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors

log = logging.getLogger("stemloop")


def gate(
    *,
    config: str | Path | None = None,
    **options: Unpack[GateOptions],
) -> Json:
    """Say whether one evaluation is better than another, write that to `out`, and return it.

    `verdict` is "pass", "fail" or "inconclusive". Results that can't be compared raise InputError.
    """
    with show_progress(), translate_errors():
        env = options.get("env")
        named = {} if isinstance(env, str | None) else {"env": object_label(env)}
        given = {k: v for k, v in options.items() if v or k not in ("candidate", "baseline")}
        settings = load_config(GateConfig, config, given | named)
        grader = {"env": env or settings.env, "env_args": settings.env_args}
        new, old = Evaluation(settings.candidate), Evaluation(settings.baseline)
        out = Path(settings.out).expanduser() if settings.out else new.path / GATE
        if out.name in (SUMMARY, TRACES, PROGRESS):
            raise InputError(f"--out can't be named {out.name}, which belongs to an evaluation")
        inputs = [new.path / TRACES, old.path / TRACES, config]
        with outputs.claim(out, inputs, outputs.of_kind("gate")) as access:
            check_comparable(new, old)
            notes = _grade_again(
                new, old, {k: v for k, v in grader.items() if v}, settings.stored_grades
            )
            verdict = decide(new, old, settings.model_copy(update={"out": str(out)}), notes)
            files.write_json(out, verdict, access)
    return verdict


def _grade_again(
    candidate: Evaluation, baseline: Evaluation, grader: Json, trusting: bool
) -> list[str]:
    """Returns notes for the verdict."""
    sides = {"candidate": candidate, "baseline": baseline}
    stored = {name: side.outcomes for name, side in sides.items()}
    try:
        if trusting:
            raise Unavailable("stored_grades is set")
        regrade(candidate, baseline, grader)
    except Unavailable as why:
        if not trusting and _may_be_stale(candidate, baseline):
            raise InputError(
                f"the replies can't be graded again here ({why}), and their stored grades may be "
                "out of date. Give the grader with --env and --env-arg or, if it has not changed "
                "since either evaluation, pass --stored-grades"
            ) from why
        check_stored_grades(candidate, baseline, str(why))
        return [f"the stored grades were used: {why}"]
    notes = []
    for name, side in sides.items():
        both = zip(stored[name], side.outcomes, strict=True)
        if changed := sum(old != new and not (old.failed and new.failed) for old, new in both):
            notes.append(
                f"the grader now gives {changed} of the {name}'s replies another grade than "
                f"{side.path} holds; the new grades were used"
            )
    return notes


def _may_be_stale(candidate: Evaluation, baseline: Evaluation) -> bool:
    """The user's own grader may read anything. Two evaluations from before `gate` graded again,
    which record no `code`, give the verdict that they always gave."""
    sides, config = (candidate, baseline), candidate.part("config")
    own_code = ":" in candidate.part("grader").get("name", "") or config.get("env_args")
    recent = any(side.part("code") for side in sides)
    return bool(own_code and recent and all(side.is_ours for side in sides))
