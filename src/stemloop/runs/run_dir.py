"""A run folder: reading one, and being the one process that writes to it."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import yaml

from stemloop.errors import InputError, check_version
from stemloop.formats.traces import trace_to_row
from stemloop.formats.yaml_config import read_yaml
from stemloop.provenance import INPUTS, Part, Provenance, part_of
from stemloop.records import Json, Trace
from stemloop.utils import files
from stemloop.utils.secrets import redact

log = logging.getLogger("stemloop")

RUN_FORMAT = 1
# How data becomes tasks. Under 1, a prompt could be held out and trained on, and SFT took traces
# that had not passed.
DATA_RULES = 2
KINDS = ("sft", "grpo")
LIBRARIES = ("stemloop", "torch", "transformers", "peft")
# These say what a run is. All else may change when it resumes.
RUN_IDENTITY = INPUTS | Part.SETUP | Part.GRADER
# After a change to these, held-out rewards can't be compared with earlier ones.
MEASURE = Part.REWARD_CODE | Part.ENVIRONMENT_CODE | Part.LIMITS


@dataclass(frozen=True)
class Run:
    """A run folder, read-only. It may still be training."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model(self) -> Path:
        """The final model: a PEFT adapter, or a transformers folder."""
        return self.path / "model"

    @property
    def metrics(self) -> list[Json]:
        """The rows of metrics.jsonl."""
        file = self.path / "metrics.jsonl"
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        numbered = enumerate(lines, 1)
        return [files.parse_json(line, f"{file}, line {n}") for n, line in numbered if line]

    @property
    def config(self) -> Json:
        """The options in config.yaml."""
        file = self.path / "config.yaml"
        return read_yaml(file)[0] if file.exists() else {}

    @property
    def best(self) -> Path | None:
        """The checkpoint with the best held-out reward, loss or KL; of equals, the earliest."""
        rows = _comparable_evaluations(self)
        return checkpoints(self.path)[max(rows, key=_merit)["step"]] if rows else None

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows. Drawing belongs to a higher layer, so it is found by name."""
        try:
            picture: bytes | None = resolve_name("stemloop.ui.report.charts:preview")(self.metrics)
        except ImportError:  # no matplotlib: the notebook shows the plain repr
            return None
        return picture


def _comparable_evaluations(run: Run) -> list[Json]:
    """Those of the checkpoints that are kept, since rewards were last measured in another way."""
    saved, changes = checkpoints(run.path), _manifest_of(run.path).get("changes", [])
    since = max((c["step"] for c in changes if part_of(c["key"]) in MEASURE), default=-1)
    rows = (row for row in run.metrics if row["phase"] == "eval" and row["step"] > since)
    return [row for row in rows if row["step"] in saved]


def _manifest_of(run: Path) -> Json:
    return files.read_json(file) if (file := run / "manifest.json").exists() else {}


def data_rules_of(run: Path) -> int:
    """Those that the run began under, if it has a checkpoint to resume from."""
    return int(_manifest_of(run).get("data_rules", 1)) if checkpoints(run) else DATA_RULES


def provenance_of(run: Path) -> Provenance:
    manifest = _manifest_of(run)
    config = read_yaml(run / "config.yaml")[0]
    return Provenance.of(config, manifest["inputs"], manifest.get("code"))


def _merit(row: Json) -> float:
    key = "loss" if "reward" not in row else "reward" if row["rewards"] else "teacher_kl"
    value, sign = row.get(key), 1 if key == "reward" else -1
    if value is None:
        return -math.inf
    # The mean leaves masked episodes out. Here they count as failures, so that they can't help.
    masked = (row.get("errors") or 0) if key == "reward" else 0
    return sign * float(value * (1 - masked) + masked * row.get("failure_reward", 0))


def checkpoints(run: Path) -> dict[int, Path]:
    found = (run / "checkpoints").glob("step-*")
    return dict(sorted((int(p.name[5:]), p) for p in found if p.name[5:].isdecimal()))


class RunWriter:
    """Use inside `locked`. A checkpoint is the commit point: what came after it is redone."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind, self.run = path, kind, Run(path)
        self.manifest = _manifest_of(path)
        self._stamp: Json = {"format": RUN_FORMAT}  # goes into every saved model
        if (other := self.manifest.get("kind")) != kind:
            if other in KINDS:
                raise InputError(f"{path} is a run of {other}, not {kind}; choose another --out")
            if any(not name.startswith(".") for name in os.listdir(path)):
                raise InputError(f"{path} is not empty and is not a run; choose another --out")
        else:
            check_version(self.manifest.get("format"), RUN_FORMAT, path)
        self.step = max(checkpoints(path), default=0)
        self.started = bool(self.step or self.run.model.exists())
        if self.started and not self.step:
            raise InputError(
                f"{path} has a model but no checkpoint to resume; choose another --out"
            )

    def has_trained(self) -> bool:
        return self.started or any(row["phase"] == "train" for row in self.run.metrics)

    def check_same(self, config: Json, inputs: Json) -> None:
        """Refuse to resume on other inputs, or with options that would make it another run."""
        now = Provenance.of(config, inputs)
        if changes := now.changes_since(provenance_of(self.path), RUN_IDENTITY):
            raise InputError(
                f"can't resume {self.path}: {'; '.join(map(str, changes))}. Choose another --out"
            )

    def begin(
        self, config: Json, inputs: Json, counts: Json, base: str, code: Json | None = None
    ) -> None:
        """Record how the run goes on, and drop what was written after its last checkpoint."""
        for folder in (self.path, self.path / "checkpoints", self.path / "rollouts"):
            files.remove_scratch_files(folder)
        config = redact(config)
        self._stamp["base_sha256"] = base
        changes = self.manifest.get("changes", []) if self.started else []
        if self.started:
            now = Provenance.of(config, inputs, code)
            for change in now.changes_since(provenance_of(self.path), ~Part.REPORTING):
                log.warning("resuming after step %d: %s", self.step, change)
                changes.append({"step": self.step, **change._asdict()})
        self.manifest = {
            "format": RUN_FORMAT,
            "kind": self.kind,
            "versions": {name: version(name) for name in LIBRARIES},
            "parent": inputs["model"]["name"],
            "inputs": inputs,
            "code": code,
            "data_rules": data_rules_of(self.path),
            "tasks": counts,
            "changes": changes,
        }
        files.write_json(self.path / "manifest.json", self.manifest)
        files.write_text(self.path / "config.yaml", [yaml.safe_dump(config, sort_keys=False)])
        last = self.step if self.started else -1
        kept = [row for row in self.run.metrics if row["step"] <= last]
        files.write_jsonl(self.path / "metrics.jsonl", kept)
        for file in (self.path / "rollouts").glob("*-[0-9]*.jsonl"):
            if (number := file.stem.rpartition("-")[2]).isdecimal() and int(number) > last:
                file.unlink()

    def record(self, row: Json, traces: Sequence[Trace]) -> None:
        if traces:
            name = f"{row['phase']}-{row['step']:06}.jsonl"
            files.write_jsonl(self.path / "rollouts" / name, map(trace_to_row, traces))
        files.append_jsonl(self.path / "metrics.jsonl", row)

    def latest(self) -> tuple[Path, Json]:
        """The newest checkpoint, and the state that was saved with it."""
        folder = checkpoints(self.path)[self.step]
        return folder, files.read_json(folder / "state.json")

    def evaluated(self, step: int) -> bool:
        return any(row["phase"] == "eval" and row["step"] == step for row in self.run.metrics)

    def is_best(self, row: Json) -> bool:
        """Whether an evaluation beats those of all the checkpoints that are kept."""
        return all(_merit(row) > _merit(other) for other in _comparable_evaluations(self.run))

    def finished(self) -> bool:
        """Whether model/ holds the weights of the last checkpoint."""
        file = self.run.model / "state.json"
        return file.exists() and files.read_json(file)["step"] == self.step

    @contextmanager
    def final_model(self) -> Iterator[Path]:
        with files.atomic_folder(self.run.model) as folder:
            yield folder
            files.write_json(folder / "state.json", {**self._stamp, "step": self.step})

    @contextmanager
    def checkpoint(self, step: int, state: Json, keep: int) -> Iterator[Path]:
        with files.atomic_folder(self.path / "checkpoints" / f"step-{step:06}") as folder:
            yield folder
            files.write_json(folder / "state.json", {**self._stamp, "step": step, **state})
        self.step, best = step, self.run.best
        for old in list(checkpoints(self.path).values())[:-keep]:
            if old != best:
                files.remove_folder(old)
