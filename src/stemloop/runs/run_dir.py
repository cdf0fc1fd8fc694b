"""Run folders. `Run` reads one, and `RunWriter` writes one."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import yaml

from stemloop.errors import InputError, check_version
from stemloop.formats.traces import trace_to_row
from stemloop.formats.yaml_config import read_yaml
from stemloop.provenance import INPUTS, Part, Provenance, part_of
from stemloop.records import Json, Trace
from stemloop.runs.rollouts import rollout_file
from stemloop.utils import files
from stemloop.utils.secrets import redact

log = logging.getLogger("stemloop")

RUN_FORMAT = 1
# The version of the rules that turn data into tasks. A resumed run keeps its version. Under 1, a
# prompt could be both held out and trained on, and SFT used traces that had not passed.
DATA_RULES = 2
# The version of what `backend.dtype=auto` means, which a resumed run keeps too. Under 1, it was
# float32 on every CPU.
DTYPE_RULES = 2
KINDS = ("sft", "grpo")
LIBRARIES = ("stemloop", "torch", "transformers", "peft")
# A run can't resume if any of these has changed. Everything else may change.
RUN_IDENTITY = INPUTS | Part.SETUP | Part.GRADER
# After a change to these, held-out rewards can't be compared with earlier ones.
AFFECTS_REWARDS = Part.REWARD_CODE | Part.ENVIRONMENT_CODE | Part.LIMITS


@dataclass(frozen=True)
class Manifest:
    """A run's manifest.json. The defaults stand for a missing file or key."""

    format: int | None = None
    kind: str | None = None  # one of KINDS
    versions: dict[str, str] = field(default_factory=dict)  # of LIBRARIES
    parent: str | None = None  # the model that the run started from
    inputs: Json = field(default_factory=dict)  # the names and hashes of its models and data
    code: Json | None = None  # hashes of the reward's and the environment's code
    data_rules: int = 1
    dtype_rules: int = 1
    tasks: Json = field(default_factory=dict)  # the number of tasks in each split
    changes: list[Json] = field(default_factory=list)  # what changed on resuming, and at what step

    @classmethod
    def read(cls, run: Path) -> "Manifest":
        stored = files.read_json(file) if (file := run / "manifest.json").exists() else {}
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})


@dataclass(frozen=True)
class Run:
    """A read-only view of a run folder. The run may still be training."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model(self) -> Path:
        """The folder of the final model: a PEFT adapter, or a full transformers model."""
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
        """The checkpoint with the best held-out reward, loss or KL. Ties go to the earliest."""
        rows = _comparable_evaluations(self)
        return list_checkpoints(self.path)[max(rows, key=_eval_score)["step"]] if rows else None

    def _repr_png_(self) -> bytes | None:
        """The chart that a notebook shows. `ui` is a higher layer, so it is imported by name."""
        try:
            picture: bytes | None = resolve_name("stemloop.ui.report.charts:preview")(self.metrics)
        except ImportError:  # no matplotlib: the notebook shows the plain repr
            return None
        return picture


def _comparable_evaluations(run: Run) -> list[Json]:
    """The evaluations of the remaining checkpoints, since the last change to the rewards."""
    saved, changes = list_checkpoints(run.path), Manifest.read(run.path).changes
    since = max((c["step"] for c in changes if part_of(c["key"]) in AFFECTS_REWARDS), default=-1)
    rows = (row for row in run.metrics if row["phase"] == "eval" and row["step"] > since)
    return [row for row in rows if row["step"] in saved]


def run_of_model(model: Path) -> Path | None:
    """The run folder that holds this final model or checkpoint, if there is one."""
    run = model.parent.parent if model.parent.name == "checkpoints" else model.parent
    return run if (model / "state.json").exists() and (run / "manifest.json").exists() else None


def data_rules_of(run: Path) -> int:
    """The `DATA_RULES` that the run started under, or the current ones if it starts afresh."""
    return int(Manifest.read(run).data_rules) if list_checkpoints(run) else DATA_RULES


def provenance_of(run: Path) -> Provenance:
    manifest = Manifest.read(run)
    return Provenance.of(read_yaml(run / "config.yaml")[0], manifest.inputs, manifest.code)


def _eval_score(row: Json) -> float:
    """Higher is better: the reward, or minus the SFT loss, or minus the KL to the teacher."""
    key = "loss" if "reward" not in row else "reward" if row["rewards"] else "teacher_kl"
    value, sign = row.get(key), 1 if key == "reward" else -1
    if value is None:
        return -math.inf
    # The mean reward omits ungraded episodes. Count them as failures, so that they can't help.
    masked = (row.get("errors") or 0) if key == "reward" else 0
    return sign * float(value * (1 - masked) + masked * row.get("failure_reward", 0))


def list_checkpoints(run: Path) -> dict[int, Path]:
    found = (run / "checkpoints").glob("step-*")
    return dict(sorted((int(p.name[5:]), p) for p in found if p.name[5:].isdecimal()))


class RunWriter:
    """Writes a run folder. Use it inside `outputs.locked`.

    A resumed run continues from its last checkpoint, and redoes whatever was written after that.
    """

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind, self.run = path, kind, Run(path)
        self.manifest = Manifest.read(path)
        self._state_header: Json = {"format": RUN_FORMAT}  # for every state.json
        if (other := self.manifest.kind) != kind:
            if other in KINDS:
                raise InputError(f"{path} is a run of {other}, not {kind}; choose another --out")
            if any(not name.startswith(".") for name in os.listdir(path)):
                raise InputError(f"{path} is not empty and is not a run; choose another --out")
        else:
            check_version(self.manifest.format, RUN_FORMAT, path)
        self.step = max(list_checkpoints(path), default=0)
        self.started = bool(self.step or self.run.model.exists())
        if self.started and not self.step:
            raise InputError(
                f"{path} has a model but no checkpoint to resume; choose another --out"
            )

    @property
    def dtype_rules(self) -> int:
        return self.manifest.dtype_rules if self.started else DTYPE_RULES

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
        """Write the manifest and the config, and delete what followed the last checkpoint."""
        for folder in (self.path, self.path / "checkpoints", self.path / "rollouts"):
            files.remove_scratch_files(folder)
        config = redact(config)
        self._state_header["base_sha256"] = base
        changes = self.manifest.changes if self.started else []
        if self.started:
            now = Provenance.of(config, inputs, code)
            for change in now.changes_since(provenance_of(self.path), ~Part.REPORTING):
                log.warning("resuming after step %d: %s", self.step, change)
                changes.append({"step": self.step, **change._asdict()})
        self.manifest = Manifest(
            format=RUN_FORMAT,
            kind=self.kind,
            versions={name: version(name) for name in LIBRARIES},
            parent=inputs["model"]["name"],
            inputs=inputs,
            code=code,
            data_rules=data_rules_of(self.path),
            dtype_rules=self.dtype_rules,
            tasks=counts,
            changes=changes,
        )
        files.write_json(self.path / "manifest.json", asdict(self.manifest))
        files.write_text(self.path / "config.yaml", [yaml.safe_dump(config, sort_keys=False)])
        last = self.step if self.started else -1
        kept = [row for row in self.run.metrics if row["step"] <= last]
        files.write_jsonl(self.path / "metrics.jsonl", kept)
        for file in (self.path / "rollouts").glob("*-[0-9]*.jsonl"):
            if (number := file.stem.rpartition("-")[2]).isdecimal() and int(number) > last:
                file.unlink()

    def record(self, row: Json, traces: Sequence[Trace]) -> None:
        if traces:
            file = rollout_file(self.path, row["phase"], row["step"])
            files.write_jsonl(file, map(trace_to_row, traces))
        files.append_jsonl(self.path / "metrics.jsonl", row)

    def latest(self) -> tuple[Path, Json]:
        """The newest checkpoint, and the state that was saved with it."""
        folder = list_checkpoints(self.path)[self.step]
        return folder, files.read_json(folder / "state.json")

    def evaluated(self, step: int) -> bool:
        return any(row["phase"] == "eval" and row["step"] == step for row in self.run.metrics)

    def is_best(self, row: Json) -> bool:
        """Whether an evaluation beats those of all the checkpoints that are kept."""
        others = _comparable_evaluations(self.run)
        return all(_eval_score(row) > _eval_score(other) for other in others)

    def finished(self) -> bool:
        """Whether model/ holds the weights of the last checkpoint."""
        file = self.run.model / "state.json"
        return file.exists() and files.read_json(file)["step"] == self.step

    @contextmanager
    def final_model(self) -> Iterator[Path]:
        with files.atomic_folder(self.run.model) as folder:
            yield folder
            files.write_json(folder / "state.json", {**self._state_header, "step": self.step})

    @contextmanager
    def checkpoint(self, step: int, state: Json, keep: int) -> Iterator[Path]:
        """Yield a folder to save into. Afterwards only the last `keep` and the best remain."""
        with files.atomic_folder(self.path / "checkpoints" / f"step-{step:06}") as folder:
            yield folder
            files.write_json(folder / "state.json", {**self._state_header, "step": step, **state})
        self.step, best = step, self.run.best
        for old in list(list_checkpoints(self.path).values())[:-keep]:
            if old != best:
                files.remove_folder(old)
