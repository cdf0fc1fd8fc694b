"""One task's replies: as a list, as a tree, two side by side, or early and late in training."""

from collections.abc import Sequence
from pathlib import Path

import streamlit as st

from stemloop.records import Trace
from stemloop.ui.dashboard.reply_tree import build_tree
from stemloop.ui.dashboard.templating import number, summarize
from stemloop.ui.dashboard.widgets import choose, show, switch
from stemloop.ui.readers import rollouts
from stemloop.ui.readers.rollouts import Group, Rollout
from stemloop.ui.readers.task_labels import Label

MAX_REPLIES = 128
MODES = ["Replies", "Tree", "Side by side", "Early and late"]


def draw(
    group: Group,
    matches: Sequence[int],
    label: Label,
    scale: tuple[float, float],
    run: tuple[Path, str] | None,
) -> None:
    """`matches` indexes the replies that pass the filters. `run` is its folder and phase."""
    show("chat.prompt", shown := group.rollouts[0].trace, label)
    mode = switch("View", MODES if run else MODES[:-1], "way")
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
