"""What a platform is asked to run or serve, and the interfaces that its adapter implements."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, Protocol, TypeVar

from pydantic import BaseModel

from stemloop.errors import InputError, unknown
from stemloop.launchers.config import LaunchConfig
from stemloop.model.config import BackendConfig
from stemloop.records import Json
from stemloop.serving.config import SamplingSettings

SERVE_PORT = 8000
KEY_VARIABLE = "STEMLOOP_API_KEY"
STOP_SECONDS = 120  # how long a stopped job gets to finish its update and save a checkpoint

JobState = Literal["pending", "running", "succeeded", "failed", "stopped"]
Files = Mapping[str, Path | bytes]  # files to upload, by relative POSIX path


def check_name(name: str, limit: int, kind: str) -> None:
    """Check that a name is a DNS label, which every platform accepts."""
    if not re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name) or len(name) > limit:
        raise InputError(
            f"{name!r} can't name a {kind}: choose a --name of at most {limit} lower-case "
            "letters, digits and inner hyphens that starts with a letter"
        )


def load_platform(name: str, classes: Mapping[str, str]) -> Any:
    """Import and create the adapter that `classes` lists under `name`."""
    if name not in classes:
        raise InputError(unknown("target", name, classes))
    return resolve_name(f"stemloop.launchers.{classes[name]}")()


def starts_engine(backend: BackendConfig) -> bool:
    """Whether the run starts vLLM or SGLang itself."""
    return backend.engine != "stemloop" and not backend.engine_urls


def is_single_process(command: str, backend: BackendConfig) -> bool:
    """Whether the command is one process that starts its own workers, and not one rank of many."""
    return command == "serve" or backend.kind != "local" or starts_engine(backend)


@dataclass(frozen=True)
class JobSpec:
    """A job that is ready to submit to any platform."""

    name: str
    job: LaunchConfig
    config: Json  # the contents of job.yaml; its local paths are relative to the bundle
    files: Mapping[str, Path]  # the bundle: job.yaml, the user's code and local data
    digest: str  # sha256 of the bundle's names and contents
    model: Path | None = None  # a local model folder, which is uploaded apart from the bundle

    @property
    def backend(self) -> BackendConfig:
        return BackendConfig(**self.config.get("backend", {}))

    @property
    def processes_per_node(self) -> int:
        """For platforms that start the ranks themselves."""
        return 1 if is_single_process(self.job.command, self.backend) else max(self.job.gpus, 1)

    def command(self, bundle: str, out: str, model: str | None = None) -> list[str]:
        """The command line for each node, or for each rank if the platform starts the ranks.

        `bundle` is a folder or a .tar.gz of `files`, and may be read-only. `out` is a folder that
        all nodes share. `model` overrides the config's model.
        """
        entry = ["python", "-m", "stemloop.launchers.entry", self.job.command]
        return [*entry, "--bundle", bundle, "--out", out, *(["--model", model] if model else [])]


@dataclass(frozen=True)
class JobStatus:
    """A job's state, with the platform's explanation of it in `detail`."""

    state: JobState
    detail: str = ""

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")


class Handle(BaseModel):
    """What a target needs to find a job again. It is stored on disk, so it holds no secret."""


H = TypeVar("H", bound=Handle)


class Target(Protocol[H]):
    """A platform that runs jobs."""

    handle_type: type[H]
    starts_ray: bool  # whether the command runs once, on the head of a Ray cluster

    def manifest(self, spec: JobSpec) -> list[Json]:
        """What `submit` would create. Makes the checks that need no credentials or network."""

    def submit(self, spec: JobSpec) -> H:
        """Check the platform and create the job. A failure leaves nothing behind."""

    def status(self, handle: H) -> JobStatus: ...

    def logs(self, handle: H, follow: bool) -> Iterator[str]:
        """The first rank's log from its start. With `follow`, go on until the job has ended."""

    def stop(self, handle: H) -> None: ...

    def fetch(self, handle: H, folder: Path) -> None:
        """Copy the job's output into an empty local folder."""


@dataclass(frozen=True)
class Deployment:
    """A promoted model to serve, and how to serve it."""

    name: str
    reference: str  # NAME@NUMBER in the registry
    sha256: str
    folder: Path | None  # the merged model, as `export` writes it; None until it is merged
    engine: Literal["stemloop", "vllm"]
    replicas: int
    job: LaunchConfig
    tested: SamplingSettings = SamplingSettings()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        if self.job.nodes > 1:
            raise InputError("a replica runs on one node: leave out job.nodes, and use --replicas")
        if self.engine == "stemloop" and self.job.gpus > 1:
            raise InputError(
                "the built-in server uses one GPU: pass --gpus 1 and --replicas, or --engine vllm"
            )
        key_flags = ("--api-key", "--api_key", "api_key=")
        if any(word.startswith(key_flags) for word in self.job.server_args):
            raise InputError(
                "the manifest would show the key in job.server_args: remove it. Azure makes the "
                f"endpoint's key, and Kubernetes takes yours from job.secrets.{KEY_VARIABLE}"
            )

    @property
    def served_name(self) -> str:
        """The model's name in requests."""
        return self.reference.partition("@")[0]

    @property
    def files(self) -> Files:
        found = self.folder.iterdir() if self.folder else ()
        return {file.name: file for file in found if file.is_file()}

    @property
    def dtype(self) -> str:
        """The dtype to merge the adapter into, which is the one that the model is served in.

        A server that loaded float32 weights as bfloat16 would round small updates away.
        """
        precision = self.tested.precision
        if precision == "float32" or any("float32" in word for word in self.job.server_args):
            return "float32"
        return "bfloat16" if precision == "bfloat16" or self.job.gpus else "float32"

    @property
    def server_args(self) -> list[str]:
        """The settings that the model was tested with, as flags. The user's come last and win."""
        tested = self.tested
        defaults = tested.model_dump(include={"temperature", "max_new_tokens"}, exclude_none=True)
        # The merged weights of a 4-bit version already hold the rounded values.
        dtype = tested.precision if tested.precision in ("float32", "bfloat16") else None
        if self.engine == "vllm":
            words = ["--override-generation-config", json.dumps(defaults)] if defaults else []
            if tested.template_args:
                words += ["--default-chat-template-kwargs", json.dumps(tested.template_args)]
            words += ["--dtype", dtype] if dtype else []
        else:
            options = {"template_args": tested.template_args, "backend.dtype": dtype}
            options = defaults | {key: value for key, value in options.items() if value}
            words = [f"--set={k}={json.dumps(v, ensure_ascii=False)}" for k, v in options.items()]
        return [*words, *self.job.server_args]


class Deployer(Protocol):
    """A platform that serves models."""

    def manifest(self, deployment: Deployment) -> list[Json]:
        """What `deploy` would create. Needs no credentials or network."""

    def check(self, deployment: Deployment) -> object:
        """Make every check that can be made before the slow merge of the model."""

    def deploy(self, deployment: Deployment) -> Json:
        """Returns at least `url` and `key_hint`, a command that prints the API key."""
