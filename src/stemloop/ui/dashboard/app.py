"""The Streamlit page: navigation between views, and a redraw whenever a watched file changes."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jinja2
import streamlit as st

from stemloop.errors import InputError
from stemloop.ui.dashboard.views import evaluation, loop, rollouts, runs
from stemloop.ui.dashboard.widgets import show
from stemloop.ui.readers.folders import MARKS, MAX_FOLDERS, FolderIndex, printable, scan, stamp
from stemloop.ui.readers.run_status import is_locked
from stemloop.utils.secrets import scrub

log = logging.getLogger("stemloop")

POLL_SECONDS = 2
WATCHED = ("metrics.jsonl", "config.yaml", "model", "models", *MARKS)
VIEWS: dict[str, Callable[[FolderIndex], None]] = {
    "Runs": runs.draw,
    "Curves": runs.draw_curves,
    "Rollouts": rollouts.draw,
    "Evaluation": evaluation.draw,
    "Loop": loop.draw,
}


def draw_page(root: Path) -> None:
    st.set_page_config("Stemloop", layout="wide")
    st.html(Path(__file__).with_name("style.css"))
    found = scan(root)
    st.session_state.update(drawn=_snapshot(found), fresh=True, ready=None)
    pages = [
        st.Page(partial(_draw_view, draw, found), title=title, url_path=title.lower())
        for title, draw in VIEWS.items()
    ]
    _watch(root)
    st.navigation(pages, position="top").run()


def _draw_view(draw: Callable[[FolderIndex], None], found: FolderIndex) -> None:
    try:
        draw(found)
    except (InputError, OSError) as error:
        show("common.note", printable(scrub(str(error))))
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.TemplateError) as error:
        log.exception("the dashboard can't draw a view")
        cause = f"A file here is damaged, or from a newer Stemloop ({type(error).__name__})."
        show("common.note", f"{cause} The terminal has the details.")
    if not found.is_complete:
        show("common.caption", f"Only the first {MAX_FOLDERS:,} folders were searched.")


def _snapshot(found: FolderIndex) -> object:
    """A value that changes whenever the page needs to be redrawn."""
    folders = [folder for paths in found.folders.values() for folder in paths]
    stamps = [(folder, [stamp(folder / name) for name in WATCHED]) for folder in folders]
    return stamps, [is_locked(run / ".lock") for run in found["run"] + found["loop"]], found.traces


@st.fragment(run_every=POLL_SECONDS)
def _watch(root: Path) -> None:
    state = st.session_state
    if state.pop("fresh", False):  # the whole page has just been drawn
        return
    if (state["ready"] and state["ready"]()) or _snapshot(scan(root)) != state["drawn"]:
        st.rerun()
