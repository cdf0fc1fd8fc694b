"""The `Tracker` interface, and what an adapter is given."""

import hashlib
import json
import re
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from stemloop.errors import InputError, check_version
from stemloop.records import Json
from stemloop.utils import files

STATE_FORMAT = 1
REDONE_TAG = "stemloop.redone_steps"
RunStatus = Literal["FINISHED", "FAILED", "KILLED"]


@dataclass
class TrackerState:
    """The tracker's id for this run, and the last step of each phase that it has received."""

    format: int = STATE_FORMAT
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    run_id: str | None = None  # if the tracker assigns its own id
    metrics: dict[str, int] = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)
    model: int | None = None
    redone: list[str] = field(default_factory=list)  # step ranges logged before a resume

    @classmethod
    def read(cls, file: Path) -> "TrackerState":
        if not file.exists():
            return cls()
        try:
            stored = json.loads(file.read_bytes())
            check_version(stored["format"], STATE_FORMAT, file)
            return cls(**stored)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{file} is damaged; delete it to track this run anew") from error

    def rewind(self, step: int) -> None:
        """The run resumes after `step`. Later samples can be sent again, but metrics can't."""
        if (logged := max(self.metrics.values(), default=step)) > step:
            self.redone = list(dict.fromkeys([*self.redone, f"{step + 1}-{logged}"]))
        self.samples = {phase: min(last, step) for phase, last in self.samples.items()}

    def write(self, file: Path) -> None:
        files.write_json(file, asdict(self))


def state_file(run: Path, tracker: str) -> Path:
    return run / "trackers" / f"{tracker}.json"


@dataclass(frozen=True)
class RunInfo:
    """The run to copy. `params` are flat, and hold no secrets."""

    folder: Path
    name: str
    project: str | None
    params: Json


class Tracker(Protocol):
    """An adapter, built from a `RunInfo` and a `TrackerState`, which it may correct.

    Any call may fail or hang. After a failure, a new adapter is built.
    """

    def log_metrics(self, rows: list[Json]) -> None: ...

    def log_samples(self, phase: str, step: int, samples: list[Json]) -> None: ...

    def log_model(self, folder: Path) -> None: ...

    def close(self, status: RunStatus) -> None: ...


def safe_name(name: str) -> str:
    """A name that every tracker accepts. Different names stay different."""
    plain = re.sub(r"[^\w.\-]|\.(?=\.|$)|^\.", "_", name, flags=re.ASCII)[:160]
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:6]
    return name if name and plain == name else f"{plain}-{digest}"


def scalars(row: Json) -> dict[str, float]:
    """A metrics row's numbers, as train/loss or eval/rewards/format."""
    found = {key: value for key, value in row.items() if key != "step"}
    found |= zip(("reward_low", "reward_high"), row.get("reward_interval") or (), strict=False)
    found |= {f"rewards/{safe_name(name)}": x for name, x in (row.get("rewards") or {}).items()}
    numbers = ((key, x) for key, x in found.items() if isinstance(x, int | float))
    return {f"{row['phase']}/{key}": float(x) for key, x in numbers}
