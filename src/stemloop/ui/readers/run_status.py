"""A run as it stands: its rows, its options, and whether it is still training."""

import os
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
from stemloop.runs.health import Finding, check
from stemloop.runs.rollouts import PHASES
from stemloop.runs.run_dir import KINDS, RUN_FORMAT
from stemloop.ui.curves import main_figure
from stemloop.ui.readers.folders import cached, read_object, stamp
from stemloop.utils.files import to_json
from stemloop.utils.secrets import redact

STAGES = ("ingest", "curate", "audit", "sft", "grpo", "eval", "baseline", "gate")
LOCKS = Path("/proc/locks")
NUMBERS = ("n", "reward", "sampled_tokens", "flat_tokens", "computed_tokens", "step_seconds")


@dataclass(frozen=True)
class Status:
    """`state` is running, finished, stopped or unreadable. `notes` say what is amiss."""

    path: Path
    kind: str
    state: str
    step: int
    steps: int | None
    metrics: list[Json]
    config: Json
    findings: list[Finding]
    notes: list[str]
    written: float | None

    @cached_property
    def figure(self) -> str:
        return main_figure(self.metrics)

    def ends(self, phase: str) -> list[float]:
        """The first and the last of a phase's main figure."""
        values = [row.get(self.figure) for row in self.metrics if row["phase"] == phase]
        known = [value for value in values if isinstance(value, int | float)]
        return known[:1] + known[1:][-1:]

    @property
    def seconds_left(self) -> float | None:
        times = [row["step_seconds"] for row in self.metrics[-10:] if row.get("step_seconds")]
        if self.state != "running" or not times or not self.steps:
            return None
        return float(max(self.steps - self.step, 0) * sum(times) / len(times))


def status(path: Path) -> Status:
    held = is_held(path / ".lock")  # first: a run that ends meanwhile must not look stopped
    manifest = read_object(path / "manifest.json")
    kind, fault = manifest.get("kind"), version_problem(manifest.get("format"), RUN_FORMAT)
    if kind not in KINDS or fault:
        note = f"It {fault}." if kind in KINDS else "manifest.json is damaged."
        return Status(path, "?", "unreadable", 0, None, [], {}, [], [note], None)
    config = _config(path / "config.yaml")
    rows, damaged, torn = _metrics(path / "metrics.jsonl")
    step = max((row["step"] for row in rows if row["phase"] == "train"), default=0)
    steps = config.get("steps") if isinstance(config.get("steps"), int) else None
    saved = read_object(path / "model" / "state.json").get("step")
    done = isinstance(saved, int) and saved >= max(step, steps or 0)
    state = "running" if held else "finished" if done else "stopped"
    notes = []
    if state == "stopped":
        notes.append(
            f"It stopped after step {step}: no process on this machine is training it. "
            "Repeat its command to resume."
        )
    if not config and not held:
        notes.append("config.yaml is missing or damaged.")
    if torn and not held:
        notes.append("The last line of metrics.jsonl is half written, and is left out.")
    if damaged:
        notes.append(f"Damaged lines of metrics.jsonl are left out: {', '.join(damaged[:10])}.")
    written = (stamp(path / "metrics.jsonl") or [0])[0] / 1e9 or None
    findings = _findings(path / "metrics.jsonl")
    steps = steps or (step if done else None)
    return Status(path, kind, state, step, steps, rows, config, findings, notes, written)


def stages(loop: Path) -> dict[str, str]:
    """Of those that a loop has begun: done, running or stopped."""
    open_state = "running" if is_held(loop / ".lock") else "stopped"
    begun = read_object(loop / "loop.json").get("stages") or {}
    return {s: "done" if begun[s]["result"] else open_state for s in STAGES if s in begun}


def is_held(lock: Path) -> bool:
    """Asks the system who holds it. Trying the lock could make a run that is starting fail."""
    try:
        found = lock.stat()
    except OSError:
        return False
    if not LOCKS.exists():
        pythons = [p for p in psutil.process_iter(["name"]) if _is_ours(p.info["name"] or "")]
        return any(_has_open(process.pid, lock) for process in pythons)
    device = f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}"
    for line in LOCKS.read_text().splitlines():
        pid, place = line.split()[-4:-2]
        # Some file systems give stat another device than the lock's.
        if place.endswith(f":{found.st_ino}") and (
            place.startswith(device) or _has_open(int(pid), lock)
        ):
            return True
    return False


def _is_ours(name: str) -> bool:
    return name.lower().startswith(("python", "stemloop", "pytest"))


def _has_open(pid: int, file: Path) -> bool:
    with suppress(psutil.Error, ValueError):
        return os.path.realpath(file) in (held.path for held in psutil.Process(pid).open_files())
    return False


@cached(1024)
def _config(file: Path) -> Json:
    try:
        return dict(redact(read_yaml(file)[0]))
    except InputError:
        return {}


@cached(1024)
def _metrics(file: Path) -> tuple[list[Json], list[str], bool]:
    """The rows, the numbers of the damaged lines, and whether the last one is unfinished."""
    try:
        *lines, rest = file.read_bytes().split(b"\n")
    except OSError:
        return [], [], False
    rows, damaged = [], []
    for number, line in enumerate(lines, 1):
        row: Any = None
        with suppress(ValueError):
            row = loads(line)
        if _is_sound(row):
            rows.append(row)
        elif line.strip():
            damaged.append(str(number))
    return rows, damaged, bool(rest.strip())


def _is_sound(row: Any) -> bool:
    """Whether the fields that are computed with have their types, or are missing."""
    if not isinstance(row, dict) or row.get("phase") not in PHASES:
        return False
    bounds = row.get("reward_interval") or [0, 0]
    return (
        isinstance(row.get("step"), int)
        and all(isinstance(row.get(key), int | float | None) for key in NUMBERS)
        and all(isinstance(row.get(key), dict | None) for key in ("rewards", "best_constant"))
        and isinstance(bounds, list)
        and [isinstance(bound, int | float) for bound in bounds] == [True, True]
    )


@cached(1024)
def _findings(file: Path) -> list[Finding]:
    return check(_metrics(file)[0], _config(file.with_name("config.yaml")))


def flat(options: Json, prefix: str = "") -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in options.items():
        if isinstance(value, dict) and value:
            found |= flat(value, f"{prefix}{key}.")
        elif value != {}:
            found[f"{prefix}{key}"] = value if isinstance(value, str) else to_json(value)
    return found


def differences(configs: Sequence[Json]) -> dict[str, list[Any]]:
    """Each option that is not the same in all, with each one's value or None."""
    flats = [flat(config) for config in configs]
    keys = dict.fromkeys(key for options in flats for key in options if key != "out")
    values = {key: [options.get(key) for options in flats] for key in keys}
    return {key: row for key, row in values.items() if len(set(row)) > 1}
