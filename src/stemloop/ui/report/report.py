"""`report`: write a run's curves and sample conversations to files that can be shared."""

import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from stemloop.errors import InputError, require
from stemloop.runs.outputs import access_of, restrict
from stemloop.ui.curves import Panel, build_panels
from stemloop.ui.readers.run_status import RunStatus, read_status
from stemloop.ui.report.csv_tables import curve_rows, grade_rows, write_csv
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors

log = logging.getLogger("stemloop")

MAX_NOTES = 10
# Text near the start of each file, which shows that an earlier report wrote it.
SIGNATURES = {
    "index.html": b": Stemloop report</title>",
    "curves.csv": b"\xef\xbb\xbfstep,phase",
    "grades.csv": b"\xef\xbb\xbfstep,phase,task_id,",
}


def report(run: str | os.PathLike[str]) -> Path:
    """Write a report on a run of `sft` or `grpo` into RUN/report, and return that folder.

    It has index.html, reward.png (the loss, for SFT) and CSV tables. The run may still be training.
    """
    return write_report(run)[0]


def write_report(run: str | os.PathLike[str]) -> tuple[Path, RunStatus]:
    with show_progress(), translate_errors():
        found = _read_run(Path(run).expanduser())
        files.check_writable(out := found.path / "report", folder=True)
        require("matplotlib", "dashboard", "report")
        _check_overwrites(out)
        sources = [found.path / name for name in ("config.yaml", "metrics.jsonl", "rollouts")]
        access = access_of([found.path, *sources, *found.path.glob("rollouts/*.jsonl")])
        out.mkdir(exist_ok=True)
        # Files are moved in one by one, so that the user's own files in the folder stay.
        with TemporaryDirectory(".partial", ".", out) as scratch:
            _write_files(Path(scratch), found)
            restrict(Path(scratch).iterdir(), access)
            for file in sorted(Path(scratch).iterdir()):  # the page before the picture
                file.replace(out / file.name)
    return out, found


def _check_overwrites(out: Path) -> None:
    """Refuse to overwrite the user's files. reward.png is ours if index.html is there too."""
    foreign = [out / "reward.png"] if not (out / "index.html").exists() else []
    for name, signature in SIGNATURES.items():
        if (out / name).is_file():
            with (out / name).open("rb") as file:
                foreign += [] if signature in file.read(4096) else [out / name]
    for path in filter(Path.exists, foreign):
        raise InputError(f"{path} is not from an earlier report, and would be replaced; move it")


def _read_run(path: Path) -> RunStatus:
    if not path.exists():
        raise InputError(f"{path}: no such folder")
    if not (path / "manifest.json").is_file():
        if inside := sorted(path.glob("*/metrics.jsonl")):
            raise InputError(f"{path} is a folder of runs; name one, such as {inside[0].parent}")
        empty = path.is_dir() and not any(not name.startswith(".") for name in os.listdir(path))
        raise InputError(f"{path} is {'empty' if empty else 'not a run of sft or grpo'}")
    found = read_status(path)
    if found.state == "unreadable":
        raise InputError(f"can't read {path}: {found.notes[0]}")
    return found


def _write_files(folder: Path, run: RunStatus) -> None:
    from stemloop.ui.report.charts import draw
    from stemloop.ui.report.page import render

    notes, curves, name = list(run.notes), build_panels(run.metrics), run.path.resolve().name
    write_csv(folder / "curves.csv", curve_rows(run.metrics))
    write_csv(folder / "grades.csv", grade_rows(run.path, run.metrics, notes))
    if (more := len(notes) - MAX_NOTES) > 0:
        notes[MAX_NOTES:] = [f"{more} more lines are damaged."]
    for note in notes:
        log.warning("%s", note)
    main = curves[0] if curves else Panel("Loss" if run.kind == "sft" else "Reward", "", [])
    picture = draw(main, (8, 4.5), 150, f"{name}: {main.title.lower()}")
    (folder / "reward.png").write_bytes(picture)
    files.write_text(folder / "index.html", [render(run, name, curves, notes)])
