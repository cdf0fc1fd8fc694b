"""What a platform is asked to run, and what its adapter offers."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from stemloop.launchers.config import LaunchConfig
from stemloop.records import Json
from stemloop.serving.config import SamplingSettings

SERVE_PORT = 8000
STOP_SECONDS = 120  # for a job that is told to stop, to finish its update and save


def starts_servers(config: Json) -> bool:
    backend = config.get("backend", {})
    return backend.get("engine", "stemloop") != "stemloop" and not backend.get("engine_urls")


def runs_once(command: str, config: Json) -> bool:
    """Whether the command is one process that starts what it needs, and not one of many ranks."""
    kind = config.get("backend", {}).get("kind", "local")
    return command == "serve" or kind != "local" or starts_servers(config)


@dataclass(frozen=True)
class JobSpec:
    """`files` is the bundle, by relative POSIX path: job.yaml, the env's code, and local data.

    `model` is a local model folder, if the config names one, and `size` counts `files` alone.
    """

    name: str
    job: LaunchConfig
    config: Json  # what job.yaml holds; local paths in it are relative to the bundle
    files: Mapping[str, Path]
    size: int
    digest: str  # sha256 of the bundle's names and contents
    model: Path | None = None

    @property
    def processes(self) -> int:
        """How many to start on each node, where the platform starts the ranks."""
        return 1 if runs_once(self.job.command, self.config) else max(self.job.gpus, 1)

    def command(self, bundle: str, out: str, model: str | None = None) -> list[str]:
        """What each node, or each process that the platform starts, runs.

        `bundle` is a folder or a .tar.gz of `files`, and may be read-only. `out` is storage that
        all nodes share. `model` takes the place of the config's.
        """
        entry = ["python", "-m", "stemloop.launchers.entry", self.job.command]
        return [*entry, "--bundle", bundle, "--out", out, *(["--model", model] if model else [])]


@dataclass(frozen=True)
class JobStatus:
    state: Literal["pending", "running", "succeeded", "failed", "stopped"]
    detail: str = ""

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")


class Target(Protocol):
    """A `handle` is what `submit` returned: plain JSON with no secret, which is kept on disk."""

    starts_ray: bool  # whether the command runs once, on the head of a Ray cluster

    def manifest(self, spec: JobSpec) -> list[Json]:
        """What `submit` would create. Needs no credential or network; refuses what it can."""

    def submit(self, spec: JobSpec) -> Json:
        """Check the platform, then create everything or, on a failure, nothing."""

    def status(self, handle: Json) -> JobStatus: ...

    def logs(self, handle: Json, follow: bool) -> Iterator[str]:
        """The first rank's lines from their start; with `follow`, until the job has ended."""

    def stop(self, handle: Json) -> None: ...

    def fetch(self, handle: Json, folder: Path) -> None:
        """Copy the job's `out` into an empty folder."""


@dataclass(frozen=True)
class Deployment:
    """A promoted model to serve. `folder` holds it merged, as `export` writes it."""

    name: str
    reference: str  # NAME@NUMBER in the registry
    sha256: str
    folder: Path | None  # None in a dry run
    engine: Literal["stemloop", "vllm"]
    replicas: int
    job: LaunchConfig
    tested: SamplingSettings = SamplingSettings()  # noqa: RUF009 (it is frozen)

    @property
    def dtype(self) -> str:
        """The type to merge into: the one that it is served in.

        A server that loads float32 weights as bfloat16 would round small updates away.
        """
        precision = self.tested.precision
        if precision == "float32" or any("float32" in word for word in self.job.server_args):
            return "float32"
        return "bfloat16" if precision == "bfloat16" or self.job.gpus else "float32"

    @property
    def server_args(self) -> list[str]:
        """The tested settings as the engine's flags, then the user's own, which win."""
        tested = self.tested
        defaults = tested.model_dump(include={"temperature", "max_new_tokens"}, exclude_none=True)
        # The merged weights of a 4-bit version already hold the rounded values.
        dtype = tested.precision if tested.precision in ("float32", "bfloat16") else None
        flags: Json
        if self.engine == "vllm":
            flags = {
                "--override-generation-config": defaults and json.dumps(defaults),
                "--default-chat-template-kwargs": tested.template_args
                and json.dumps(tested.template_args),
                "--dtype": dtype,
            }
            words = [word for pair in flags.items() if pair[1] for word in pair]
        else:
            flags = defaults | {
                "template_args": tested.template_args or None,
                "backend.dtype": dtype,
            }
            words = [
                f"--set={key}={json.dumps(value, ensure_ascii=False)}"
                for key, value in flags.items()
                if value is not None
            ]
        return [*words, *self.job.server_args]


class Deployer(Protocol):
    def manifest(self, deployment: Deployment) -> list[Json]: ...

    def deploy(self, deployment: Deployment) -> Json:
        """Returns at least `url`, and `key_hint`: how to get the key, never the key."""
