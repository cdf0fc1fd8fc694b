"""The report's CSV files: a row for each step's metrics, and a row for each rollout."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from stemloop.records import Json
from stemloop.runs.rollouts import format_transcript, read_rollouts, rollout_file
from stemloop.ui.curves import reward_names
from stemloop.utils.secrets import scrub

CELL_CHARS = 2000
GRADES = ("task_id", "group_id", "cluster", "reward", "passed", "status")

# Some spreadsheets split cells at a semicolon or a tab, and skip blanks before a formula.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\n]))(?=[ \"\u00a0]*+[=+\-@\uff1d\uff0b\uff0d\uff20])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def write_csv(file: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Write rows with secrets hidden and formulas escaped. The BOM tells Excel it is UTF-8."""
    hide = lru_cache(4096)(scrub)  # ids and statuses repeat

    def cell(value: Any) -> Any:
        if isinstance(value, int | float | None):
            return value
        text = _CONTROL.sub(" ", hide(str(value)))
        return _FORMULA.sub("'", text if len(text) <= CELL_CHARS else f"{text[:CELL_CHARS]}…")

    with file.open("w", encoding="utf-8-sig", errors="replace", newline="") as stream:
        csv.writer(stream).writerows(map(cell, row) for row in rows)


def curve_rows(metrics: Sequence[Json]) -> Iterator[Iterable[Any]]:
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


def grade_rows(run: Path, metrics: Sequence[Json], notes: list[str]) -> Iterator[Iterable[Any]]:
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
