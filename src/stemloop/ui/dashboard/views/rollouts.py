"""The Rollouts view: pick a run, a step and a task, and compare that task's replies."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import streamlit as st

from stemloop.records import Trace
from stemloop.rollout.metrics import mean
from stemloop.ui.dashboard.reply_tree import build_tree
from stemloop.ui.dashboard.templating import number, short, summarize, value_range
from stemloop.ui.dashboard.views.runs import read_runs
from stemloop.ui.dashboard.widgets import choose, choose_many, remember, saved_choices, show, switch
from stemloop.ui.readers import rollouts
from stemloop.ui.readers.folders import FolderIndex, read_object, stamp
from stemloop.ui.readers.rollouts import STATUSES, Filter, Group, Page, Rollout
from stemloop.ui.readers.task_labels import Label, Labels, load_eval_labels, load_labels

MAX_REPLIES = 128
MODES = ["Replies", "Tree", "Side by side", "Early and late"]
ORDERS: dict[str, Callable[[Group], float]] = {
    "widest spread": lambda group: -group.spread,
    "lowest reward": lambda group: group.reward or 0,
    "highest reward": lambda group: -(group.reward or 0),
    "as in the file": lambda group: 0,
}


def draw(found: FolderIndex) -> None:
    runs = {name: run for name, run in read_runs(found).items() if run.kind == "grpo"}
    sources = {("run", name): name for name in sorted(runs)}
    sources |= {("eval", str(p)): f"{found.name(p)} (evaluation)" for p in found["eval"]}
    sources[("file", "")] = "A trace file…"
    top = st.columns([5, 2.2, 3.3, 6], vertical_alignment="bottom")
    with top[0]:
        overlaid = [name for name in saved_choices().get("runs", ()) if name in runs]
        default = next(iter(overlaid or runs), "")
        kind, name = choose("Source", sources, "source", ("run", default))
    labels = Labels()
    if kind == "run":
        run = runs[name]
        with top[1]:
            phases = [p for p in ("train", "eval") if rollouts.list_steps(run.path, p)]
            phase = switch("Phase", phases or ["train"], "phase", named=True)
        if not (files := rollouts.list_steps(run.path, phase)):
            return show("common.note", "This run has recorded no rollouts yet.")
        with top[2]:
            steps = {step: f"{step}" for step in files}
            file = files[choose("Step", steps, f"step-{phase}-{name}", max(steps), arrows=True)]
        counts = read_object(run.path / "manifest.json").get("tasks") or {}
        used = [split for split in counts if split.startswith(phase) or run.config.get("holdout")]
        labels = load_labels(run.path, run.config, phase, sum(counts[split] for split in used))
    elif kind == "eval":
        file, labels = Path(name, "traces.jsonl"), load_eval_labels(Path(name))
    elif path := _choose_file(found, top[3]):
        file = path
    else:
        return show("common.note", "Type the path of a JSONL file of conversations.")
    previous = stamp(file)
    st.session_state["ready"] = labels.ready or (lambda: stamp(file) != previous)
    page = _choose_page(file)
    if not page.groups:
        return show("common.note", "This file holds no conversations: no row has `messages`.")
    if kind != "file":
        with top[3]:
            _draw_totals(page)
    _choose_task(page, labels, (runs[name].path, phase) if kind == "run" else None)


def _choose_file(found: FolderIndex, column: Any) -> Path | None:
    names = {found.name(path): path for path in found.traces}
    name = saved_choices().get("file", next(iter(names), None))
    options = list(dict.fromkeys([*names, *filter(None, [name])]))
    label = "File: choose one, or type any path"
    column.selectbox(label, options, index=None, accept_new_options=True, **remember("file", name))
    if not name:
        return None
    folder = found.root if found.root.is_dir() else found.root.parent
    return names.get(name) or folder / os.path.expanduser(name)


def _choose_page(file: Path) -> Page:
    key = f"page-{file}"
    at = saved_choices().get(key, 1)
    page = rollouts.read_page(file, at - 1)
    if page.has_more or at > 1:
        label = f"Page ({rollouts.PAGE_ROWS:,} rows each)"
        st.number_input(label, 1, at + 1000 * page.has_more, width=320, **remember(key, 1))
    if page.groups and page.skipped:
        rows = ", ".join(map(str, page.skipped[:10])) + ", …" * (len(page.skipped) > 10)
        show("common.note", f"Incomplete rows, and those with no messages, are left out: {rows}.")
    return page


def _draw_totals(page: Page) -> None:
    traces = [rollout.trace for rollout in page.rollouts]
    reward, passed = mean(t.reward for t in traces), mean(t.passed for t in traces)
    pairs = [
        ("Tasks", f"{len(page.groups):,}"),
        ("Rollouts", f"{len(traces):,}"),
        ("Mean reward", number(reward)),
        ("Passed", number(None if reward is None else passed, ".0%")),
    ]
    show("common.figures", pairs)


def _choose_task(page: Page, labels: Labels, run: tuple[Path, str] | None) -> None:
    found = {group.key: labels.of(group.rollouts[0].trace) for group in page.groups}
    pairs = {pair for label in found.values() for pair in label.slices.items()}
    wanted = _choose_filter(sorted(pairs))
    matches = {
        g.key: [i for i, r in enumerate(g.rollouts) if wanted.allows(r, found[g.key].slices)]
        for g in page.groups
    }
    groups = {group.key: group for group in page.groups if matches[group.key]}
    if not groups:
        return show("common.note", "No rollout matches these filters.")
    left, right = st.columns([13.5, 3])
    with right:
        order = ORDERS[choose("Order tasks by", {name: name for name in ORDERS}, "order")]
    with left:
        lines = {group.key: _describe_group(group) for group in sorted(groups.values(), key=order)}
        count = f" ({len(groups):,} of {len(page.groups):,} match)" if wanted != Filter() else ""
        key = choose(f"Task{count}", lines, "task", arrows=True)
    scale = value_range(rollout.trace.reward for rollout in page.rollouts)
    _draw_group(groups[key], matches[key], found[key], scale, run)
    if labels.missing:
        show("common.caption", f"No slices or expected answers: {labels.missing}.")


def _describe_group(group: Group) -> str:
    grade = f"reward {number(group.reward, '.2f')} · {group.passed}/{len(group.rollouts)} passed · "
    question = short(group.rollouts[0].question, 110)
    return f"{group.key} · {grade if group.reward is not None else ''}{question}"


def _choose_filter(slices: list[tuple[str, str]]) -> Filter:
    columns = st.columns([5, 3.6, 4.1, 1.9, 1.9])
    text = columns[0].text_input("Text", placeholder="Any", **remember("text", ""))
    with columns[1]:
        states = choose_many("Status", STATUSES, "statuses")
    with columns[2]:
        pairs = choose_many("Slice", slices, "slices", text=": ".join)
    ends: list[Any] = [
        column.number_input(label, value=None, placeholder="Any", **remember(label, None))
        for column, label in zip(columns[3:], ("Reward from", "Reward to"), strict=True)
    ]
    return Filter(ends[0], ends[1], tuple(states), tuple(pairs), text.strip())


def _draw_group(
    group: Group,
    matches: Sequence[int],
    label: Label,
    scale: tuple[float, float],
    run: tuple[Path, str] | None,
) -> None:
    """`matches` indexes the replies that pass the filters. `run` is its folder and phase."""
    show("chat.prompt", shown := group.rollouts[0].trace, label)
    mode = switch("View", MODES if run else MODES[:-1], "mode")
    if mode == "Replies":
        places = [i for i in _rank_by_reward(group) if i in matches][:MAX_REPLIES]
        show("chat.group", [(i + 1, group.rollouts[i]) for i in places], label, shown, scale)
        if len(places) < len(group.rollouts):
            show("common.caption", f"{len(places)} of its {len(group.rollouts)} replies are shown.")
    elif mode == "Tree":
        traces = [rollout.trace for rollout in group.rollouts[:MAX_REPLIES]]
        note = "Replies share a branch until their words differ. Numbers are mean rewards."
        if any(t.messages[: t.start] != shown.messages[: shown.start] for t in traces):
            note += " Their prompts differ too, which the tree does not show."
        show("common.caption", note)
        show("chat.tree", build_tree(traces), scale)
    elif mode == "Side by side":
        columns, picked = st.columns(2), []
        for column, side, place in zip(columns, ("Left", "Right"), (0, -1), strict=True):
            with column:
                picked.append(_choose_reply(side, group, place))
        draw_pair(picked, label, shown)
    elif run:
        _draw_early_and_late(group, label, *run)


def _rank_by_reward(group: Group) -> list[int]:
    rewards = [rollout.trace.reward for rollout in group.rollouts]
    return sorted(range(len(rewards)), key=lambda i: (rewards[i] is None, -(rewards[i] or 0)))


def _choose_reply(side: str, group: Group, place: int) -> Rollout:
    """Let the user pick a reply. The default is the one at rank `place` by reward."""
    lines = {}
    for i in _rank_by_reward(group):
        trace = group.rollouts[i].trace
        lines[i] = f"#{i + 1} · {number(trace.reward)} · {summarize(trace.messages[trace.start :])}"
    key = f"{side}-{hash((group.key, group.rollouts[0].trace.group_id))}"
    return group.rollouts[choose(f"{side} reply", lines, key, list(lines)[place])]


def draw_pair(
    picked: Sequence[Rollout], label: Label, shown: Trace, titles: Sequence[str] = ("", "")
) -> None:
    """Show two replies side by side. `shown` is the trace whose prompt is already on the page."""
    for i, column in enumerate(st.columns(2)):
        with column:
            show("chat.side", titles[i], picked[i], label, shown, picked[1 - i])
    show("common.caption", "Shared opening messages are faded. Differing scores are highlighted.")


def _draw_early_and_late(group: Group, label: Label, run: Path, phase: str) -> None:
    with st.spinner("Searching the run's steps"):
        files = rollouts.steps_with_task(run, phase, group.task_id or "")
    if len(files) < 2:
        hint = " Held-out tasks come back at each evaluation: switch to eval." * (phase == "train")
        return show("common.note", f"This task appears in no other step.{hint}")
    steps, picked = {step: f"{step}" for step in files}, []
    for column, side, first in zip(st.columns(2), ("Early", "Late"), (min, max), strict=True):
        left, right = column.columns([1, 3])
        with left:
            step = choose(f"{side} step", steps, f"{side}-{hash(group.key)}", first(steps))
        with right:
            picked.append(_choose_reply(side, rollouts.find_group(files[step], group.task_id), 0))
    draw_pair(picked, label, group.rollouts[0].trace)
