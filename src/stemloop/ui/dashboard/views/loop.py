"""The Loop view: a loop's stages, what curation dropped, and each registry version's lineage."""

from itertools import islice
from pathlib import Path

import streamlit as st

from stemloop.data.curate.write_output import FORMAT
from stemloop.errors import version_problem
from stemloop.formats import json_stream as stream
from stemloop.records import Json
from stemloop.runs.registry import Registry
from stemloop.ui.dashboard.widgets import choose, show
from stemloop.ui.readers.folders import FolderIndex, cached, read_object, stamp, without_secrets
from stemloop.ui.readers.rollouts import parse_trace
from stemloop.ui.readers.run_status import read_stages
from stemloop.utils.secrets import redact

PAGE_ROWS, MAX_PAGES = 8, 50


def draw(found: FolderIndex) -> None:
    for path in found["loop"]:
        outcome = read_object(path / "loop.json").get("outcome")
        show("loop.stages", found.name(path), read_stages(path), outcome)
    show("common.heading", "Curation", "How many traces are left after each step.")
    if found["curate"]:
        _draw_curation(found)
    else:
        show("common.note", "Nothing has been curated here yet: stemloop curate does that.")
    show("common.heading", "Registry", "Each version, and what it was made from.")
    models = {
        f"{name} ({found.name(path)})" if found["registry"][1:] else name: (path, name)
        for path in found["registry"]
        for name in Registry(path).names()
    }
    if not models:
        return show("common.note", "There is no registry here yet: stemloop promote starts one.")
    with st.columns([1, 2])[0]:
        path, name = models[choose("Model", {name: name for name in models}, "model")]
    entry = redact(Registry(path).entry(name).to_json())
    show("loop.versions", entry, lambda text: found.name(Path(text)))


def _draw_curation(found: FolderIndex) -> None:
    folders = {str(path): found.name(path) for path in found["curate"]}
    key = max(folders, key=lambda key: stamp(Path(key, "report.json")) or (0,))
    if len(folders) > 1:
        with st.columns([1, 2])[0]:
            key = choose("Folder", folders, "curation", key)
    report = read_object(Path(key, "report.json"))
    if fault := version_problem(report.get("format"), FORMAT):
        return show("common.note", f"It {fault}.")
    left, right = st.columns([2, 3], gap="medium")
    with left:
        show("loop.funnel", report)
    with right:
        if not (counts := report["reasons"]):
            return show("common.note", "Nothing was dropped.")
        first, second = st.columns([3, 2])
        with first:
            reason = choose("Dropped for", {r: f"{r} ({n:,})" for r, n in counts.items()}, "reason")
        starts = range(0, counts[reason], PAGE_ROWS)[:MAX_PAGES]
        pages = {at: f"{at + 1} to {min(at + PAGE_ROWS, counts[reason])}" for at in starts}
        with second:
            at = choose("Examples", pages, f"dropped-{reason}", arrows=True)
        rows = _read_dropped(Path(key, "dropped.jsonl"), reason, at)
        show("loop.dropped", [(row, parse_trace(row)) for row in rows])


@cached(16)
def _read_dropped(file: Path, reason: str, start: int) -> list[Json]:
    """One page of the rows that curation dropped for `reason`."""
    rows = (record.value for record in stream.read_json_records(str(file)))
    matching = (row for row in rows if isinstance(row, dict) and row.get("reason") == reason)
    return list(without_secrets(list(islice(matching, start, start + PAGE_ROWS))))
