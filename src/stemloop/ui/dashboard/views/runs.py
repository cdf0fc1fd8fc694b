"""The Runs and Curves views: the state of every run, and charts of the chosen ones."""

import streamlit as st

from stemloop.ui.curves import build_panels
from stemloop.ui.dashboard.charts import chart_spec, colours, dashed_curves, overlay_runs
from stemloop.ui.dashboard.widgets import choose_many, show
from stemloop.ui.readers.folders import FolderIndex
from stemloop.ui.readers.run_status import RunStatus, diff_options, flatten_options, read_status

NO_RUNS = "There are no runs here yet. One appears as soon as sft or grpo has loaded its model."


def read_runs(found: FolderIndex) -> dict[str, RunStatus]:
    """Every run by name. Those that are training come first, then the newest."""
    runs = [read_status(path) for path in found["run"]]
    runs.sort(key=lambda run: (run.state != "running", -(run.written or 0)))
    return {found.name(run.path): run for run in runs}


def draw(found: FolderIndex) -> None:
    if not (runs := read_runs(found)):
        return show("common.note", NO_RUNS)
    show("runs.listing", {name: runs[name] for name in sorted(runs)})
    chosen = _choose_runs(runs)
    show("runs.warnings", chosen)
    _draw_charts(chosen, width=2, height=270, limit=2)
    if len(chosen) > 1:
        rows = diff_options([run.config for run in chosen.values()])
        show("common.heading", "Options that differ", "" if rows else "None.")
        if rows:
            show("common.table", ["Option", *chosen], [[key, *row] for key, row in rows.items()])
    elif chosen:
        (run,) = chosen.values()
        with st.expander("Options"):
            show("common.table", ["Option", "Value"], flatten_options(run.config).items())


def draw_curves(found: FolderIndex) -> None:
    if not (runs := read_runs(found)):
        return show("common.note", NO_RUNS)
    chosen = _choose_runs(runs)
    with st.container(horizontal=True, gap="large"):
        for name, run in chosen.items():
            show("runs.state", name, run)
    show("runs.warnings", chosen)
    _draw_charts(chosen, width=3, height=190)


def _choose_runs(runs: dict[str, RunStatus]) -> dict[str, RunStatus]:
    names = choose_many("Runs to overlay", sorted(runs), "runs", list(runs)[:1], empty="Choose")
    return {name: runs[name] for name in names}


def _draw_charts(
    runs: dict[str, RunStatus], width: int, height: int, limit: int | None = None
) -> None:
    panels = {name: build_panels(run.metrics) for name, run in runs.items()}
    charts = list(overlay_runs(panels).items())[:limit]
    if runs and not charts:
        show("common.note", "No step has been recorded yet.")
    for start in range(0, len(charts), width):
        for column, (title, shown) in zip(st.columns(width), charts[start:], strict=False):
            with column.container(border=True, height="stretch"):
                note, names = next(iter(shown.values())).note, list(runs)
                show("runs.legend", title, note, colours(shown, names), dashed_curves(shown, names))
                st.vega_lite_chart(chart_spec(shown, names, height), width="stretch")
