"""What a tracker is given, and what it must do."""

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

LEDGER_FORMAT = 1
REDONE = "stemloop.redone_steps"
Ending = Literal["FINISHED", "FAILED", "KILLED"]


@dataclass
class Ledger:
    """Which run of a tracker is ours, and how far it has got: the last step of each phase."""

    format: int = LEDGER_FORMAT
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    run_id: str | None = None  # if the tracker gives its own
    metrics: dict[str, int] = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)
    model: int | None = None
    redone: list[str] = field(default_factory=list)  # steps of which it has a lost attempt

    @classmethod
    def read(cls, file: Path) -> "Ledger":
        if not file.exists():
            return cls()
        try:
            stored = json.loads(file.read_bytes())
            check_version(stored["format"], LEDGER_FORMAT, file)
            return cls(**stored)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{file} is damaged; delete it to track this run anew") from error

    def rewind(self, step: int) -> None:
        """The run goes on after `step`. Later samples can be sent again, but figures can't."""
        if (held := max(self.metrics.values(), default=step)) > step:
            self.redone = list(dict.fromkeys([*self.redone, f"{step + 1}-{held}"]))
        self.samples = {phase: min(last, step) for phase, last in self.samples.items()}

    def write(self, file: Path) -> None:
        files.write_json(file, asdict(self))


def ledger_file(run: Path, tracker: str) -> Path:
    return run / "trackers" / f"{tracker}.json"


@dataclass(frozen=True)
class Subject:
    """The run to copy. `params` are flat, and hold no secrets."""

    folder: Path
    name: str
    project: str | None
    params: Json


class Tracker(Protocol):
    """Made from a Subject and a Ledger, which it corrects if it knows better.

    Any call may fail or hang. After a failure, a new tracker is made.
    """

    def log_metrics(self, rows: list[Json]) -> None: ...

    def log_samples(self, phase: str, step: int, samples: list[Json]) -> None: ...

    def log_model(self, folder: Path) -> None: ...

    def close(self, ending: Ending) -> None: ...


def legal(name: str) -> str:
    """A name that every tracker takes. Names that differ stay apart."""
    plain = re.sub(r"[^\w.\-]|\.(?=\.|$)|^\.", "_", name, flags=re.ASCII)[:160]
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:6]
    return name if name and plain == name else f"{plain}-{digest}"


def scalars(row: Json) -> dict[str, float]:
    """A metrics row's numbers, as train/loss or eval/rewards/format."""
    found = {key: value for key, value in row.items() if key != "step"}
    found |= zip(("reward_low", "reward_high"), row.get("reward_interval") or (), strict=False)
    found |= {f"rewards/{legal(name)}": x for name, x in (row.get("rewards") or {}).items()}
    numbers = ((key, x) for key, x in found.items() if isinstance(x, int | float))
    return {f"{row['phase']}/{key}": float(x) for key, x in numbers}
