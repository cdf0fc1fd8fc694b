"""One task's replies: as a list, as a tree, two side by side, or early and late in training."""

from collections.abc import Sequence
from pathlib import Path

import streamlit as st

from stemloop.records import Trace
from stemloop.ui.dashboard.reply_tree import tree
from stemloop.ui.dashboard.templating import gist, number
from stemloop.ui.dashboard.widgets import choose, show, switch
from stemloop.ui.readers import rollouts
from stemloop.ui.readers.rollouts import Group, Rollout
from stemloop.ui.readers.task_labels import Label

MAX_REPLIES = 128
WAYS = ["Replies", "Tree", "Side by side", "Early and late"]


def draw(
    group: Group,
    matches: Sequence[int],
    label: Label,
    scale: tuple[float, float],
    run: tuple[Path, str] | None,
) -> None:
    """`matches` are the replies that the filters allow; `run` is a folder and a phase."""
    show("chat.prompt", shown := group.rollouts[0].trace, label)
    way = switch("View", WAYS if run else WAYS[:-1], "way")
    if way == "Replies":
        places = [i for i in _ranked(group) if i in matches][:MAX_REPLIES]
        show("chat.group", [(i + 1, group.rollouts[i]) for i in places], label, shown, scale)
        if len(places) < len(group.rollouts):
            show("common.caption", f"{len(places)} of its {len(group.rollouts)} replies are shown.")
    elif way == "Tree":
        traces = [rollout.trace for rollout in group.rollouts[:MAX_REPLIES]]
        note = "Replies share a branch until their words differ. Each branch has its mean reward."
        if any(t.messages[: t.start] != shown.messages[: shown.start] for t in traces):
            note += " Their prompts differ too, which the tree does not show."
        show("common.caption", note)
        show("chat.tree", tree(traces), scale)
    elif way == "Side by side":
        columns, picked = st.columns(2), []
        for column, side, place in zip(columns, ("Left", "Right"), (0, -1), strict=True):
            with column:
                picked.append(_reply(side, group, place))
        pair(picked, label, shown)
    elif run:
        _early_and_late(group, label, *run)


def _ranked(group: Group) -> list[int]:
    rewards = [rollout.trace.reward for rollout in group.rollouts]
    return sorted(range(len(rewards)), key=lambda i: (rewards[i] is None, -(rewards[i] or 0)))


def _reply(side: str, group: Group, place: int) -> Rollout:
    """`place` is the rank, by reward, of the one that is shown first."""
    lines = {}
    for i in _ranked(group):
        trace = group.rollouts[i].trace
        lines[i] = f"#{i + 1} · {number(trace.reward)} · {gist(trace.messages[trace.start :])}"
    key = f"{side}-{hash((group.key, group.rollouts[0].trace.group_id))}"
    return group.rollouts[choose(f"{side} reply", lines, key, list(lines)[place])]


def pair(
    picked: Sequence[Rollout], label: Label, shown: Trace, titles: Sequence[str] = ("", "")
) -> None:
    """`shown` is the trace whose prompt is on the page."""
    for i, column in enumerate(st.columns(2)):
        with column:
            show("chat.side", titles[i], picked[i], label, shown, picked[1 - i])
    show("common.caption", "Opening messages that agree are faded; grades that differ are marked.")


def _early_and_late(group: Group, label: Label, run: Path, phase: str) -> None:
    with st.spinner("Looking through the run's steps"):
        files = rollouts.steps_with(run, phase, group.task_id or "")
    if len(files) < 2:
        hint = " Held-out tasks come back at each evaluation: switch to eval." * (phase == "train")
        return show("common.note", f"This task has come up in no other step.{hint}")
    steps, picked = {step: f"{step}" for step in files}, []
    for column, side, first in zip(st.columns(2), ("Early", "Late"), (min, max), strict=True):
        left, right = column.columns([1, 3])
        with left:
            step = choose(f"{side} step", steps, f"{side}-{hash(group.key)}", first(steps))
        with right:
            picked.append(_reply(side, rollouts.find(files[step], group.task_id), 0))
    pair(picked, label, group.rollouts[0].trace)
