"""The `job` section of a config, which `launch` and `plan` read, and the options of `deploy`."""

import logging
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from stemloop.config import Int, Location, Locations, Section
from stemloop.config_loader import leaves, merge, nested, validate
from stemloop.errors import InputError
from stemloop.formats.yaml_config import read_yaml
from stemloop.records import Json
from stemloop.utils.secrets import redact

log = logging.getLogger("stemloop")

IMAGE_PLACEHOLDER = "YOUR-IMAGE"  # what a dry run without an image shows
SECRET_HINT = "pass it through job.secrets"
KUBERNETES_NAME = r"^[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?$"
# Accepts an integer too. Other values must be quoted: YAML forgets how 1.10 and True were written.
Text = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) is int else v)]


class AzureOptions(Section):
    workspace: str | None = None
    """Azure ML: the workspace, as SUBSCRIPTION/GROUP/NAME or its resource id."""
    project: str | None = None
    """Foundry: the project's endpoint, https://ACCOUNT.services.ai.azure.com/api/projects/NAME."""
    credential: Literal["cli", "environment", "managed"] = "cli"
    """Azure: sign in with `az login`, the AZURE_* variables, or a managed identity."""
    compute: str | None = None
    """The cluster: a resource id on Foundry, or a name on Azure ML, which can create its own."""
    machine: str = "a100"
    """Azure: the machine type, as a100, h100 or the name of a VM size."""
    storage: str | None = None
    """A datastore on Azure ML (default: workspaceblobstore), a storage connection on Foundry."""
    identity: str | None = None
    """Azure: the resource id of a user-assigned managed identity for the job to run as."""
    start_from: str | None = None
    """Azure: an earlier job, such as an SFT job, whose trained model this one starts from."""


class KubernetesOptions(Section):
    context: str | None = None
    """Kubernetes: a context of the kubeconfig. Default: the current one."""
    namespace: str | None = Field(default=None, pattern=KUBERNETES_NAME)
    """Kubernetes: the namespace. Default: the context's."""
    volume: str = Field(default="stemloop", pattern=KUBERNETES_NAME)
    """Kubernetes: the PersistentVolumeClaim that holds runs, models and the hub's cache."""
    runtime: str = Field(default="torch-distributed", pattern=KUBERNETES_NAME)
    """Kubeflow: the name of the ClusterTrainingRuntime to use."""
    queue: str | None = Field(default=None, pattern=KUBERNETES_NAME)
    """Kubernetes: the Kueue LocalQueue that the job waits in."""
    cpus: Int | None = Field(default=None, ge=1, le=4096)
    """Kubernetes: CPU cores for each pod. Default: the namespace's default, else no limit."""
    memory: str | None = Field(default=None, pattern=r"^[1-9][0-9]{0,6}(\.[0-9]+)?[MGT]i?$")
    """Kubernetes: memory for each pod, such as 64Gi, with /dev/shm. Default: the namespace's."""
    node_selector: dict[str, Text] = {}
    """Kubernetes: labels that a node must have."""
    tolerations: list[str] = []
    """Kubernetes: taints to tolerate, each as KEY[=VALUE][:EFFECT]."""
    pull_secret: str | None = Field(default=None, pattern=KUBERNETES_NAME)
    """Kubernetes: the Secret with which to pull the image."""
    server_args: list[Text] = []
    """Extra command-line arguments for the server that `deploy` starts."""


class LaunchConfig(KubernetesOptions, AzureOptions):
    command: Literal["grpo", "sft", "loop", "serve"] = "grpo"
    """The Stemloop command that the job runs."""
    name: str | None = None
    """The job's name. Launching the same name again resumes. Default: the `out` folder's name."""
    image: str | None = None
    """A container image with Stemloop installed, such as the repository's Dockerfile builds."""
    nodes: Int = Field(default=1, ge=1, le=4096)
    """The number of machines."""
    gpus: Int = Field(default=1, ge=0, le=16)
    """GPUs on each machine. With 0, each machine runs one process on the CPU."""
    variables: dict[str, Text] = {}
    """Environment variables. They appear in the manifest, so none may be a secret."""
    secrets: dict[str, str] = {}
    """Secret environment variables. Each maps to the place where the platform stores its value."""
    include: Locations = []
    """Extra files and folders to upload, such as those that your environment's code opens."""
    cluster_paths: Locations = []
    """Absolute paths of folders that the cluster already has. Files in them are not uploaded."""
    ray_address: str | None = None
    """The URL of Ray's Jobs API. Default: $RAY_API_SERVER_ADDRESS, $RAY_ADDRESS, 127.0.0.1:8265."""
    ray_runs: Location = "~/stemloop/runs"
    """Ray: the folder on the cluster that runs are written to. All nodes must share it."""
    ray_autoscale: bool = False
    """Ray: submit even if the cluster has too few GPUs now, because its autoscaler adds more."""

    @field_validator("image")
    @classmethod
    def _check_image(cls, image: str | None) -> str | None:
        if image and not re.fullmatch(r"\w[-.:/@\w]{0,499}", image, re.ASCII):
            raise ValueError("not an image: give it as REPOSITORY:TAG")
        return image

    def describe_machines(self) -> str:
        return f"{self.nodes} x {self.gpus} GPUs" if self.gpus else f"{self.nodes} x CPU"

    def warn_if_no_image(self) -> None:
        if not self.image:
            log.warning("%s stands for the image, which you name with --image", IMAGE_PLACEHOLDER)

    def require_image(self, platform: str) -> None:
        if not self.image:
            fix = "build the Dockerfile, push the image, and pass --image"
            raise InputError(f"{platform} needs an image: {fix}")

    def check_options(self, values: Json) -> None:
        """Refuse a secret in this section or in the other options, and a bad variable name."""
        # The keys of job.secrets look like the names of secrets, so check only its values.
        references = {"job": self.model_dump(exclude={"variables"})}
        exposed = [key for key, value in leaves(references) if redact(value) != value]
        plain = values | {"job": {"variables": self.variables}}
        pairs = zip(leaves(plain), leaves(redact(plain)), strict=True)
        exposed += [key for (key, value), (_, shown) in pairs if str(value) != str(shown)]
        if exposed:
            problem = f"{exposed[0]} holds a secret, which others could read in the job"
            raise InputError(f"{problem}: {SECRET_HINT}")
        for name in [*self.variables, *self.secrets]:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise InputError(f"{name!r} can't name a variable: use letters, digits and _")

    def check_not_reserved(self, pattern: str, platform: str) -> None:
        """Refuse the variables that the platform sets itself, which `pattern` matches."""
        for name in [*self.variables, *self.secrets]:
            if re.fullmatch(pattern, name):
                raise InputError(f"{platform} sets {name} itself: remove it from the job section")


class _JobSection(Section):
    job: LaunchConfig = LaunchConfig()


def split_job_section(file: str | Path | None, options: Json) -> tuple[LaunchConfig, Json]:
    """Load the `job` section of a config file and its overrides. Returns the other options too."""
    stored, origins = read_yaml(file) if file else ({}, {})
    stored, options = (merge({}, *map(nested, each, each.values())) for each in (stored, options))
    section, overrides = merge(stored, options).get("job") or {}, options.pop("job", None)
    for key in overrides if isinstance(overrides, dict) else ():
        origins.pop(f"job.{key}", None)  # so that an error does not point at the file's line
    return validate(_JobSection, {"job": section}, origins).job, options


class DeployConfig(Section):
    model: Location
    """A promoted model: NAME, NAME@ALIAS or NAME@VERSION."""
    registry: Location | None = None
    """The registry's folder. Default: $STEMLOOP_REGISTRY, else runs/registry."""
    engine: Literal["stemloop", "vllm"] = "stemloop"
    """The inference server to run. It must be installed in `job.image`."""
    replicas: Int = Field(default=1, ge=1, le=1024)
    """The number of servers. They share one address."""
    job: LaunchConfig = LaunchConfig()
