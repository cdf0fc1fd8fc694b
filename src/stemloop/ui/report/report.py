"""`report`: write a run's curves and sample conversations to files that can be shared."""

import csv
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stemloop.errors import InputError, require
from stemloop.records import Json
from stemloop.runs.outputs import access_of, restrict
from stemloop.runs.rollouts import format_transcript, read_rollouts, rollout_file
from stemloop.ui.curves import Panel, build_panels, reward_names
from stemloop.ui.readers.run_status import RunStatus, read_status
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors
from stemloop.utils.secrets import scrub

log = logging.getLogger("stemloop")

MAX_NOTES, CELL_CHARS = 10, 2000
# Text near the start of each file, which shows that an earlier report wrote it.
SIGNATURES = {
    "index.html": b": Stemloop report</title>",
    "curves.csv": b"\xef\xbb\xbfstep,phase",
    "grades.csv": b"\xef\xbb\xbfstep,phase,task_id,",
}
GRADES = ("task_id", "group_id", "cluster", "reward", "passed", "status")
# Some spreadsheets split cells at a semicolon or a tab, and skip blanks before a formula.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\n]))(?=[ \"\u00a0]*+[=+\-@\uff1d\uff0b\uff0d\uff20])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def report(run: str | os.PathLike[str]) -> Path:
    """Write a report on a run of `sft` or `grpo` into RUN/report, and return that folder.

    It has index.html, reward.png (the loss, for SFT) and CSV tables. The run may still be training.
    """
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
    return out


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
    _write_csv(folder / "curves.csv", _curve_rows(run.metrics))
    _write_csv(folder / "grades.csv", _grade_rows(run.path, run.metrics, notes))
    if (more := len(notes) - MAX_NOTES) > 0:
        notes[MAX_NOTES:] = [f"{more} more lines are damaged."]
    for note in notes:
        log.warning("%s", note)
    main = curves[0] if curves else Panel("Loss" if run.kind == "sft" else "Reward", "", [])
    picture = draw(main, (8, 4.5), 150, f"{name}: {main.title.lower()}")
    (folder / "reward.png").write_bytes(picture)
    files.write_text(folder / "index.html", [render(run, name, curves, notes)])


def _write_csv(file: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write rows with secrets hidden and formulas escaped. The BOM tells Excel it is UTF-8."""
    hide = lru_cache(4096)(scrub)  # ids and statuses repeat

    def cell(value: Any) -> Any:
        if isinstance(value, int | float | None):
            return value
        text = _CONTROL.sub(" ", hide(str(value)))
        return _FORMULA.sub("'", text if len(text) <= CELL_CHARS else f"{text[:CELL_CHARS]}…")

    with file.open("w", encoding="utf-8-sig", errors="replace", newline="") as stream:
        csv.writer(stream).writerows(map(cell, row) for row in rows)


def _curve_rows(metrics: Sequence[Json]) -> Iterator[Iterable[Any]]:
    rows = [_flatten_row(row) for row in metrics]
    columns = list(dict.fromkeys(["step", "phase", *(key for row in rows for key in row)]))
    yield columns
    yield from (map(row.get, columns) for row in rows)


def _flatten_row(row: Json) -> Json:
    plain = {key: value for key, value in row.items() if not isinstance(value, dict | list)}
    plain.pop("reward_interval", None)
    plain |= zip(("reward_low", "reward_high"), row.get("reward_interval") or (), strict=False)
    plain["best_constant"] = (row.get("best_constant") or {}).get("pass_rate")
    plain |= {f"rewards.{name}": value for name, value in (row.get("rewards") or {}).items()}
    return {key: value for key, value in plain.items() if value is not None}


def _grade_rows(run: Path, metrics: Sequence[Json], notes: list[str]) -> Iterator[Iterable[Any]]:
    """Only for the steps in `metrics`, so that both tables agree while the run is training."""
    parts = reward_names(metrics)
    scores = [f"rewards.{name}" for name in parts]
    yield ["step", "phase", *GRADES, "advantage", *scores, "tokens", "error", "reply"]
    for row in metrics:
        for trace in read_rollouts(rollout_file(run, row["phase"], row["step"]), notes.append):
            meta = trace["meta"]
            yield [
                row["step"],
                row["phase"],
                *map(trace.get, GRADES),
                meta.get("advantage"),
                *map(trace["scores"].get, parts),
                sum(len(turn["tokens"]) for turn in trace["turns"]),
                meta.get("error"),
                format_transcript(trace["messages"][trace["start"] :]).removeprefix("assistant: "),
            ]
