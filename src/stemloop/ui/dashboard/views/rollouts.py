"""Rollouts: from a run, a step and some filters to one task."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import streamlit as st

from stemloop.records import Json
from stemloop.rollout.metrics import mean
from stemloop.ui.dashboard.templating import number, short
from stemloop.ui.dashboard.views import task
from stemloop.ui.dashboard.views.runs import statuses
from stemloop.ui.dashboard.widgets import choose, choose_many, kept, remembered, show, switch
from stemloop.ui.readers import rollouts
from stemloop.ui.readers.folders import Found, read_object, stamp
from stemloop.ui.readers.rollouts import STATUSES, Filter, Group, Part
from stemloop.ui.readers.task_labels import Labels, labels

ORDERS: dict[str, Callable[[Group], float]] = {
    "widest spread": lambda group: -group.spread,
    "lowest reward": lambda group: group.reward or 0,
    "highest reward": lambda group: -(group.reward or 0),
    "as in the file": lambda group: 0,
}


def draw(found: Found) -> None:
    runs = {name: run for name, run in statuses(found).items() if run.kind == "grpo"}
    sources = {("run", name): name for name in sorted(runs)}
    sources |= {("eval", str(p)): f"{found.name(p)} (evaluation)" for p in found["eval"]}
    sources[("file", "")] = "A trace file…"
    top = st.columns([5, 2.2, 3.3, 6], vertical_alignment="bottom")
    with top[0]:
        likeliest = next((name for name in [*kept().get("runs", ()), *runs] if name in runs), "")
        kind, name = choose("Source", sources, "source", ("run", likeliest))
    known = Labels()
    if kind == "run":
        run = runs[name]
        with top[1]:
            phases = [p for p in ("train", "eval") if rollouts.steps(run.path, p)]
            phase = switch("Phase", phases or ["train"], "phase", named=True)
        if not (files := rollouts.steps(run.path, phase)):
            return show("common.note", "This run has recorded no rollouts yet.")
        with top[2]:
            steps = {step: f"{step}" for step in files}
            file = files[choose("Step", steps, f"step-{phase}-{name}", max(steps), arrows=True)]
        counts = read_object(run.path / "manifest.json").get("tasks") or {}
        known = labels(run.path, run.config, phase, _count(counts, run.config, phase))
    elif kind == "eval":
        file, summary = Path(name, "traces.jsonl"), read_object(Path(name, "summary.json"))
        known = labels(Path(name), summary.get("config") or {}, "eval", summary.get("n") or 0)
    else:
        with top[3]:
            path = _trace_file(found)
        if path is None:
            return show("common.note", "Type the path of a JSONL file of conversations.")
        file = path
    was = stamp(file)
    st.session_state["ready"] = known.ready or (lambda: stamp(file) != was)
    part = _part(file)
    if not part.groups:
        return show("common.note", "This file holds no conversations: no row has `messages`.")
    if kind != "file":
        with top[3]:
            _figures(part)
    _browse(part, known, (runs[name].path, phase) if kind == "run" else None)


def _count(counts: Json, config: Json, phase: str) -> int:
    """Of the tasks that were generated for a phase."""
    return sum(n for name, n in counts.items() if name.startswith(phase) or config.get("holdout"))


def _trace_file(found: Found) -> Path | None:
    names = {found.name(path): path for path in found.traces}
    name = kept().get("file", next(iter(names), None))
    options = list(dict.fromkeys([*names, *filter(None, [name])]))
    st.selectbox(
        "File: choose one, or type any path",
        options,
        index=None,
        accept_new_options=True,
        **remembered("file", name),
    )
    if not name:
        return None
    folder = found.root if found.root.is_dir() else found.root.parent
    return names.get(name) or folder / os.path.expanduser(name)


def _part(file: Path) -> Part:
    key = f"part-{file}"
    at = kept().get(key, 1)
    part = rollouts.read_page(file, at - 1)
    if part.more or at > 1:
        label = f"This file is long. Part, of {rollouts.PART:,} rows each"
        st.number_input(label, 1, at + 1000 * part.more, width=320, **remembered(key, 1))
    if part.groups and part.skipped:
        rows = ", ".join(map(str, part.skipped[:10])) + ", …" * (len(part.skipped) > 10)
        show("common.note", f"Rows that are cut short or are not conversations, left out: {rows}.")
    return part


def _figures(part: Part) -> None:
    traces = [rollout.trace for rollout in part.rollouts]
    reward, passed = mean(t.reward for t in traces), mean(t.passed for t in traces)
    pairs = [
        ("Tasks", f"{len(part.groups):,}"),
        ("Rollouts", f"{len(traces):,}"),
        ("Mean reward", number(reward)),
        ("Passed", number(None if reward is None else passed, ".0%")),
    ]
    show("common.figures", pairs)


def _browse(part: Part, known: Labels, run: tuple[Path, str] | None) -> None:
    found = {group.key: known.of(group.rollouts[0].trace) for group in part.groups}
    wanted = _filter(sorted({pair for label in found.values() for pair in label.slices.items()}))
    matches = {
        group.key: [i for i, r in enumerate(group.rollouts) if wanted.allows(r, slices)]
        for group in part.groups
        for slices in [found[group.key].slices]
    }
    groups = {group.key: group for group in part.groups if matches[group.key]}
    if not groups:
        return show("common.note", "No rollout matches these filters.")
    left, right = st.columns([13.5, 3])
    with right:
        order = ORDERS[choose("Order tasks by", {name: name for name in ORDERS}, "order")]
    with left:
        lines = {group.key: _line(group) for group in sorted(groups.values(), key=order)}
        count = f"{len(groups):,} of {len(part.groups):,} match" if wanted != Filter() else ""
        key = choose(f"Task ({count})" if count else "Task", lines, "task", arrows=True)
    rewards = [r.trace.reward for r in part.rollouts if r.trace.reward is not None]
    scale = (min([0, *rewards]), max([1, *rewards]))
    task.draw(groups[key], matches[key], found[key], scale, run)
    if known.missing:
        show("common.caption", f"No slices or expected answers: {known.missing}.")


def _line(group: Group) -> str:
    grade = f"reward {number(group.reward, '.2f')} · {group.passed}/{len(group.rollouts)} passed · "
    question = short(group.rollouts[0].question, 110)
    return f"{group.key} · {grade if group.reward is not None else ''}{question}"


def _filter(slices: list[tuple[str, str]]) -> Filter:
    columns = st.columns([5, 3.6, 4.1, 1.9, 1.9])
    text = columns[0].text_input("Text", placeholder="Any", **remembered("text", ""))
    with columns[1]:
        states = choose_many("Status", STATUSES, "statuses")
    with columns[2]:
        pairs = choose_many("Slice", slices, "slices", text=": ".join)
    ends: list[Any] = [
        column.number_input(label, value=None, placeholder="Any", **remembered(label, None))
        for column, label in zip(columns[3:], ("Reward from", "Reward to"), strict=True)
    ]
    return Filter(ends[0], ends[1], tuple(states), tuple(pairs), text.strip())
