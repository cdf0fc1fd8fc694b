"""Reading a run's metrics and options, and finding out whether it is still training."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from stemloop.chat.json_text import loads
from stemloop.errors import InputError, version_problem
from stemloop.formats.yaml_config import read_yaml
from stemloop.records import Json
from stemloop.runs.health import Finding, check_health
from stemloop.runs.rollouts import PHASES
from stemloop.runs.run_dir import KINDS, RUN_FORMAT
from stemloop.ui.curves import main_metric
from stemloop.ui.readers.folders import cached, read_object, stamp
from stemloop.utils.files import to_json
from stemloop.utils.secrets import redact

STAGES = ("ingest", "curate", "audit", "sft", "grpo", "eval", "baseline", "gate")
LOCKS = Path("/proc/locks")
OUR_PROCESS = re.compile("python|stemloop|pytest", re.IGNORECASE)
NUMERIC_FIELDS = ("n", "reward", "sampled_tokens", "flat_tokens", "computed_tokens", "step_seconds")


@dataclass(frozen=True)
class RunStatus:
    """A snapshot of a run, which may be unfinished or damaged."""

    path: Path
    kind: str
    state: str  # running, finished, stopped or unreadable
    step: int
    steps: int | None
    metrics: list[Json]
    config: Json
    findings: list[Finding]  # from the health checks
    notes: list[str]  # problems with its files
    written: float | None  # when metrics.jsonl last changed

    @cached_property
    def main_metric(self) -> str:
        return main_metric(self.metrics)

    def end_rows(self, phase: str, metric: str) -> list[Json]:
        """The first and the last row of a phase that have the metric, or the only such row."""
        rows = [row for row in self.metrics if row["phase"] == phase]
        rows = [row for row in rows if isinstance(row.get(metric), int | float)]
        return rows[:1] + rows[1:][-1:]

    @property
    def seconds_left(self) -> float | None:
        times = [row["step_seconds"] for row in self.metrics[-10:] if row.get("step_seconds")]
        if self.state != "running" or not times or not self.steps:
            return None
        return float(max(self.steps - self.step, 0) * sum(times) / len(times))


def read_status(path: Path) -> RunStatus:
    locked = is_locked(path / ".lock")  # read first, or a run that just ended would look stopped
    manifest = read_object(path / "manifest.json")
    kind, fault = manifest.get("kind"), version_problem(manifest.get("format"), RUN_FORMAT)
    if kind not in KINDS or fault:
        note = f"It {fault}." if kind in KINDS else "manifest.json is damaged."
        return RunStatus(path, "?", "unreadable", 0, None, [], {}, [], [note], None)
    config = _read_config(path / "config.yaml")
    rows, damaged, half_written = _read_metrics(path / "metrics.jsonl")
    step = max((row["step"] for row in rows if row["phase"] == "train"), default=0)
    steps = config.get("steps") if isinstance(config.get("steps"), int) else None
    saved = read_object(path / "model" / "state.json").get("step")
    done = isinstance(saved, int) and saved >= max(step, steps or 0)
    state = "running" if locked else "finished" if done else "stopped"
    notes = []
    if state == "stopped":
        notes.append(
            f"It stopped after step {step}: no process on this machine is training it. "
            "Repeat its command to resume."
        )
    if not config and not locked:
        notes.append("config.yaml is missing or damaged.")
    if half_written and not locked:
        notes.append("The last line of metrics.jsonl is half written, and is left out.")
    if damaged:
        notes.append(f"Damaged lines of metrics.jsonl are left out: {', '.join(damaged[:10])}.")
    written = changed.mtime_ns / 1e9 if (changed := stamp(path / "metrics.jsonl")) else None
    findings = _check_health(path / "metrics.jsonl")
    steps = steps or (step if done else None)
    return RunStatus(path, kind, state, step, steps, rows, config, findings, notes, written)


def read_stages(loop: Path) -> dict[str, str]:
    """The state of each stage that a loop has begun: done, running or stopped."""
    open_state = "running" if is_locked(loop / ".lock") else "stopped"
    begun = read_object(loop / "loop.json").get("stages") or {}
    return {s: "done" if begun[s]["result"] else open_state for s in STAGES if s in begun}


def is_locked(lock: Path) -> bool:
    """Ask the OS who holds a lock. Trying to take it could make a starting run fail."""
    try:
        found = lock.stat()
    except OSError:
        return False
    if not LOCKS.exists():
        names = {each.pid: each.info["name"] or "" for each in psutil.process_iter(["name"])}
        return any(_has_open(pid, lock) for pid, name in names.items() if OUR_PROCESS.match(name))
    device = f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}"
    for line in LOCKS.read_text().splitlines():
        pid, place = line.split()[-4:-2]
        # On some file systems, stat and /proc/locks report different devices.
        is_same_inode = place.endswith(f":{found.st_ino}")
        if is_same_inode and (place.startswith(device) or _has_open(int(pid), lock)):
            return True
    return False


def _has_open(pid: int, file: Path) -> bool:
    with suppress(psutil.Error, ValueError):
        return os.path.realpath(file) in (each.path for each in psutil.Process(pid).open_files())
    return False


@cached(1024)
def _read_config(file: Path) -> Json:
    try:
        return dict(redact(read_yaml(file)[0]))
    except InputError:
        return {}


@cached(1024)
def _read_metrics(file: Path) -> tuple[list[Json], list[str], bool]:
    """The valid rows, the numbers of the damaged lines, and whether the last is half written."""
    try:
        *lines, rest = file.read_bytes().split(b"\n")
    except OSError:
        return [], [], False
    rows, damaged = [], []
    for number, line in enumerate(lines, 1):
        row: Any = None
        with suppress(ValueError):
            row = loads(line)
        if _is_valid_row(row):
            rows.append(row)
        elif line.strip():
            damaged.append(str(number))
    return rows, damaged, bool(rest.strip())


def _is_valid_row(row: Any) -> bool:
    """Whether each field that we compute with is missing or has the right type."""
    if not isinstance(row, dict) or row.get("phase") not in PHASES:
        return False
    bounds = row.get("reward_interval") or [0, 0]
    return (
        isinstance(row.get("step"), int)
        and all(isinstance(row.get(key), int | float | None) for key in NUMERIC_FIELDS)
        and all(isinstance(row.get(key), dict | None) for key in ("rewards", "best_constant"))
        and isinstance(bounds, list)
        and [isinstance(bound, int | float) for bound in bounds] == [True, True]
    )


@cached(1024)
def _check_health(file: Path) -> list[Finding]:
    return check_health(_read_metrics(file)[0], _read_config(file.with_name("config.yaml")))


def flatten_options(options: Json, prefix: str = "") -> dict[str, str]:
    """Nested options as dotted keys and printable values."""
    found: dict[str, str] = {}
    for key, value in options.items():
        if isinstance(value, dict) and value:
            found |= flatten_options(value, f"{prefix}{key}.")
        elif value != {}:
            found[f"{prefix}{key}"] = value if isinstance(value, str) else to_json(value)
    return found


def diff_options(configs: Sequence[Json]) -> dict[str, list[Any]]:
    """The options on which the configs differ, with each config's value or None."""
    flattened = [flatten_options(config) for config in configs]
    keys = dict.fromkeys(key for options in flattened for key in options if key != "out")
    values = {key: [options.get(key) for options in flattened] for key in keys}
    return {key: row for key, row in values.items() if len(set(row)) > 1}
