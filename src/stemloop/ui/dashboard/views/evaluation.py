"""Evaluation: the leaderboard, each model on each slice, and the gates' verdicts."""

import functools
from pathlib import Path

import streamlit as st

from stemloop.errors import version_problem
from stemloop.evals.leaderboard import rank_evaluations
from stemloop.evals.results import GATE, GATE_FORMAT, PROGRESS, SUMMARY, TRACES
from stemloop.records import Json
from stemloop.ui.dashboard.templating import number, tail
from stemloop.ui.dashboard.views.task import pair
from stemloop.ui.dashboard.widgets import choose, show
from stemloop.ui.readers import rollouts
from stemloop.ui.readers.folders import Found, read_object, stamp
from stemloop.ui.readers.task_labels import labels
from stemloop.utils.secrets import redact

FIGURES = {"reward": "mean reward", "pass_rate": "pass rate"}


def draw(found: Found) -> None:
    if not found["eval"] and not found["gate"]:
        return show("common.note", "There are no evaluations here yet: stemloop eval makes one.")
    parts = (SUMMARY, TRACES, PROGRESS)
    ranking = _ranking(tuple((p, *(stamp(p / name) for name in parts)) for p in found["eval"]))
    if boards := {_title(board): board for board in ranking["boards"]}:
        title = next(iter(boards))
        if len(boards) > 1:
            title = choose("Tasks and grader", {name: name for name in boards}, "board")
        rows = {found.name(Path(row["path"])): row for row in boards[title]["rows"]}
        show("common.heading", "Leaderboard", f"{title}. Bars are 95% intervals.")
        show("evals.board", rows, _extent(list(rows.values())))
        _slices(rows)
    for entry in ranking["skipped"]:
        show("common.note", f"Left out: {entry['reason']}.")
    if found["gate"]:
        _gate(found)


@functools.lru_cache(4)
def _ranking(stamps: tuple[tuple[Path, ...], ...]) -> Json:
    return dict(redact(rank_evaluations(entry[0] for entry in stamps)))


def _title(board: Json) -> str:
    data, grader = board["data"], board["grader"]
    hashes = "/".join(str(part["sha256"])[:6] for part in (data, grader) if part["sha256"])
    return f"{tail(data['name'])}, graded by {tail(grader['name'])} ({hashes})"


def _extent(rows: list[Json]) -> tuple[float, float]:
    ends = [x for row in rows for x in [row["reward"], *(row["intervals"]["reward"] or ())] if x]
    return min([0, *ends]), max([1, *ends])


def heat_map(slices: dict[str, Json], field: str, figure: str) -> Json:
    """`slices` has each model's, as in its summary. A cell is None where a model lacks a value."""
    own = {model: found.get(field, {}) for model, found in slices.items()}
    sizes = {value: cell["n"] for cells in own.values() for value, cell in cells.items()}
    rows = {model: [cells.get(value) for value in sizes] for model, cells in own.items()}
    known = [cell[figure] for row in rows.values() for cell in row if cell and cell[figure]]
    scale = (min([0, *known]), max([1, *known]))
    return {"sizes": sizes, "rows": rows, "figure": figure, "scale": scale}


def _slices(rows: dict[str, Json]) -> None:
    slices = {
        name: read_object(Path(row["path"], SUMMARY)).get("slices") or {}
        for name, row in rows.items()
    }
    if not (fields := {field: field for own in slices.values() for field in own}):
        return show("common.caption", "These have no slices: eval --slice FIELD adds one.")
    show("common.heading", "Models by slice", "A cell's interval shows when you point at it.")
    left, middle, _ = st.columns([1, 1, 3])
    with left:
        field = choose("Slice by", fields, "field")
    with middle:
        figure = choose("Figure", FIGURES, "figure")
    show("evals.heat", **heat_map(slices, field, figure))


def _gate(found: Found) -> None:
    gates = {str(path): read_object(path / GATE) for path in found["gate"]}
    names = {key: f"{found.name(Path(key))} · {gate.get('verdict')}" for key, gate in gates.items()}
    show("common.heading", "Gate", "A paired test of a candidate against a baseline.")
    newest = max(gates, key=lambda key: stamp(Path(key, GATE)) or (0,))
    gate = gates[key := choose("Verdict", names, "gate", newest) if len(gates) > 1 else newest]
    if fault := version_problem(gate.get("format"), GATE_FORMAT):
        return show("common.note", f"It {fault}.")
    sides = [Path(gate[side]["path"]) for side in ("baseline", "candidate")]
    show("evals.verdict", gate, *(found.name(side) for side in sides))
    worse = {
        row["task_id"]: f"{row['task_id']} · {number(row['baseline'])} → {number(row['candidate'])}"
        for row in gate["worse"]
    }
    if not worse:
        return None
    task = choose(f"Tasks that got worse ({len(worse):,})", worse, f"worse-{key}", arrows=True)
    tested = [gate[side]["model"]["sha256"] for side in ("baseline", "candidate")]
    there = [(read_object(side / SUMMARY).get("model") or {}).get("sha256") for side in sides]
    if there != tested or not all((side / TRACES).is_file() for side in sides):
        return show("common.note", "An evaluation has been moved or replaced since this verdict.")
    old, new = (rollouts.find(side / TRACES, task).rollouts for side in sides)
    summary = read_object(sides[1] / SUMMARY)
    known = labels(sides[1], summary.get("config") or {}, "eval", summary.get("n") or 0)
    label = known.of(new[0].trace)
    show("chat.prompt", new[0].trace, label)
    # Of several samples, the two that show the loss best.
    picked = [max(old, key=_reward), min(new, key=_reward)]
    pair(picked, label, new[0].trace, ("Baseline", "Candidate"))


def _reward(rollout: rollouts.Rollout) -> float:
    return -float("inf") if rollout.trace.reward is None else rollout.trace.reward
