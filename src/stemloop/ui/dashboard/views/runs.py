"""Runs and Curves: every run's state, and the curves of those that are chosen."""

import streamlit as st

from stemloop.ui.curves import Panel, build_panels
from stemloop.ui.dashboard.charts import chart, colours, dashed, overlaid
from stemloop.ui.dashboard.widgets import choose_many, show
from stemloop.ui.readers.folders import Found
from stemloop.ui.readers.run_status import Status, differences, flat, status

NO_RUNS = "There are no runs here yet. One appears as soon as sft or grpo has loaded its model."


def statuses(found: Found) -> dict[str, Status]:
    """Those that are training come first, then the newest."""
    runs = sorted(
        map(status, found["run"]), key=lambda r: (r.state != "running", -(r.written or 0))
    )
    return {found.name(run.path): run for run in runs}


def draw(found: Found) -> None:
    if not (runs := statuses(found)):
        return show("common.note", NO_RUNS)
    show("runs.listing", {name: runs[name] for name in sorted(runs)})
    chosen = _chosen(runs)
    show("runs.warnings", chosen)
    _grid(chosen, 2, most=2, height=270)
    if len(chosen) > 1:
        rows = differences([run.config for run in chosen.values()])
        show("common.heading", "Options that differ", "" if rows else "None.")
        if rows:
            show("common.table", ["Option", *chosen], [[key, *row] for key, row in rows.items()])
    elif chosen:
        (run,) = chosen.values()
        with st.expander("Options"):
            show("common.table", ["Option", "Value"], flat(run.config).items())


def draw_curves(found: Found) -> None:
    if not (runs := statuses(found)):
        return show("common.note", NO_RUNS)
    chosen = _chosen(runs)
    with st.container(horizontal=True, gap="large"):
        for name, run in chosen.items():
            show("runs.state", name, run)
    show("runs.warnings", chosen)
    _grid(chosen, 3)


def _chosen(runs: dict[str, Status]) -> dict[str, Status]:
    names = choose_many("Runs to overlay", sorted(runs), "runs", list(runs)[:1], empty="Choose")
    return {name: runs[name] for name in names}


def _grid(runs: dict[str, Status], width: int, most: int | None = None, height: int = 190) -> None:
    charts = list(
        overlaid({name: build_panels(run.metrics) for name, run in runs.items()}).items()
    )[:most]
    if runs and not charts:
        show("common.note", "No step has been recorded yet.")
    for start in range(0, len(charts), width):
        for column, (title, shown) in zip(st.columns(width), charts[start:], strict=False):
            with column.container(border=True, height="stretch"):
                _panel(title, shown, list(runs), height)


def _panel(title: str, shown: dict[str, Panel], runs: list[str], height: int) -> None:
    note = next(iter(shown.values())).note
    show("runs.legend", title, note, colours(shown, runs), dashed(shown, runs))
    st.vega_lite_chart(chart(shown, runs, height), width="stretch")
