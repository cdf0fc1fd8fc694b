"""Ranking evaluations. Only those of the same tasks and grader share a board."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from stemloop.errors import InputError
from stemloop.evals.breakdown import group_by, summarise_outcomes
from stemloop.evals.gate import log
from stemloop.evals.results import PROGRESS, SUMMARY, TRACES, Evaluation, hash_json
from stemloop.provenance import Part
from stemloop.records import Json
from stemloop.rollout.metrics import mean
from stemloop.runs.outputs import EARLIER
from stemloop.utils.console import show_progress

MAX_DEPTH = 6
SHOWN = ("n", "reward", "pass_rate", "errors", "intervals", "tokens", "latency", "pass_at_k")


def rank_evaluations(folders: Iterable[str | Path]) -> Json:
    """{"boards": [{"data", "grader", "rows"}], "skipped": [{"path", "reason"}]}, best row first."""
    found: dict[Path, Path] = {}
    for folder in (Path(folder).expanduser() for folder in folders):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        found |= {path.resolve(): path for path in evaluations_in(folder)}
    entries, skipped = [], []
    for path in found.values():
        try:
            result = Evaluation(path)
            entries.append((_board_of(result), result, _row(result)))
        except InputError as error:
            skipped.append({"path": str(path), "reason": str(error)})
    boards = [
        {
            "data": {"name": None, "sha256": None} | own[0][1].part("data"),
            "grader": {"name": own[0][1].part("config").get("env"), "sha256": None}
            | own[0][1].part("grader"),
            "rows": _ranked([row for _, _, row in own]),
        }
        for own in group_by(entries, lambda entry: entry[0]).values()
    ]
    boards.sort(key=lambda board: -len(board["rows"]))
    return {"format": 1, "kind": "leaderboard", "boards": boards, "skipped": skipped}


def evaluations_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= MAX_DEPTH
        folders[:] = [] if deep else sorted(name for name in folders if name[0] != ".")
        if TRACES in names or {SUMMARY, PROGRESS} <= set(names):
            folders[:] = [name for name in folders if name != EARLIER]
            yield Path(parent)


def _board_of(result: Evaluation) -> str:
    tasks = result.part("data").get("sha256") or sorted({o.task_id for o in result.outcomes})
    grader = result.part("grader").get("sha256") or result.provenance.of_parts(Part.GRADER)
    return hash_json([tasks, grader])


def _row(result: Evaluation) -> Json:
    figures = result.summary
    if "intervals" not in figures:
        errors = mean(outcome.reward is None for outcome in result.outcomes)
        figures = figures | summarise_outcomes(result.outcomes) | {"errors": errors}
        if figures.get("sampled_tokens"):
            figures["tokens"] = {
                "prompt": None,
                "completion": figures["sampled_tokens"] / figures["n"],
            }
    try:
        asked = figures["n"] + result.too_long * figures.get("samples", 1)
        graded = figures["n"] * (1 - figures["errors"]) / asked
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{result.path / SUMMARY} is damaged: it lacks n or errors") from error
    return {
        "path": str(result.path),
        "model": result.model,
        **{key: figures.get(key) for key in SHOWN},
        "too_long": result.too_long,
        "graded": graded,
    }


def _ranked(rows: list[Json]) -> list[Json]:
    """By mean reward, where what a model left ungraded counts as 0, or the board's worst mean."""
    worst = min(0, *(row["reward"] or 0 for row in rows))
    for row in rows:
        row["score"] = round((row["reward"] or 0) * row["graded"] + worst * (1 - row["graded"]), 12)
    rows = sorted(rows, key=lambda row: (-row["score"], -row["graded"], row["path"]))
    return [{"rank": 1 + sum(r["score"] > row["score"] for r in rows), **row} for row in rows]


def leaderboard(*folders: str | Path) -> Json:
    """Rank the evaluations in or below some folders: one board for each set of tasks and grader."""
    with show_progress():
        ranking = rank_evaluations(folders)
        reasons = [entry["reason"] for entry in ranking["skipped"]]
        if not ranking["boards"]:
            where = ", ".join(map(str, folders)) or "no folder"
            raise InputError(reasons[0] if reasons else f"no evaluation found in {where}")
        for reason in reasons:
            log.warning("left out: %s", reason)
    return ranking
