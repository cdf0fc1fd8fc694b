"""The `job` section: what `launch` asks a platform for."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from stemloop.config import Int, Location, Locations, Section


class AzureOptions(Section):
    workspace: str | None = None
    """Azure ML: the workspace, as SUBSCRIPTION/GROUP/NAME or its resource id."""
    project: str | None = None
    """Foundry: the project's endpoint, https://ACCOUNT.services.ai.azure.com/api/projects/NAME."""
    credential: Literal["cli", "environment", "managed"] = "cli"
    """Azure: sign in by `az login`, by the AZURE_* variables, or as this machine's identity."""
    compute: str | None = None
    """Azure ML: a cluster's name. Default: one that scales to zero. Foundry: its resource id."""
    machine: str = "a100"
    """Azure: a100, h100, or the name of a machine size."""
    storage: str | None = None
    """Azure ML: a datastore. Default: workspaceblobstore. Foundry: a storage connection."""
    identity: str | None = None
    """Azure: the resource id of a user-assigned managed identity for the job to run as."""
    start_from: str | None = None
    """Azure: an earlier job, such as an SFT job, whose trained model this one starts from."""


NAME = r"^[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?$"


# Other values must be quoted, since YAML forgets how 1.10 and True were written.
Text = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) is int else v)]


class KubernetesOptions(Section):
    context: str | None = None
    """Kubernetes: a context of the kubeconfig. Default: the current one."""
    namespace: str | None = Field(default=None, pattern=NAME)
    """Kubernetes: the namespace. Default: the context's."""
    volume: str = Field(default="stemloop", pattern=NAME)
    """Kubernetes: the PersistentVolumeClaim that holds runs, models and the hub's cache."""
    runtime: str = Field(default="torch-distributed", pattern=NAME)
    """Kubeflow: the ClusterTrainingRuntime."""
    queue: str | None = Field(default=None, pattern=NAME)
    """Kubernetes: a LocalQueue of Kueue to wait in."""
    cpus: Int | None = Field(default=None, ge=1, le=4096)
    """Kubernetes: cores for each pod. Default: the namespace's, else no limit."""
    memory: str | None = Field(default=None, pattern=r"^[1-9][0-9]{0,6}(\.[0-9]+)?[MGT]i?$")
    """Kubernetes: memory for each pod, /dev/shm included, such as 64Gi. Default: as for `cpus`."""
    node_selector: dict[str, Text] = {}
    """Kubernetes: labels that a node must have."""
    tolerations: list[str] = []
    """Kubernetes: taints to tolerate, each as KEY[=VALUE][:EFFECT]."""
    pull_secret: str | None = Field(default=None, pattern=NAME)
    """Kubernetes: the Secret with which to pull the image."""
    server_args: list[Text] = []
    """More arguments for the server that `deploy` starts."""


class LaunchConfig(KubernetesOptions, AzureOptions):
    command: Literal["grpo", "sft", "loop", "serve"] = "grpo"
    """What to run."""
    name: str | None = None
    """The job's name. Launching it again resumes its run. Default: that of the `out` folder."""
    image: str | None = None
    """A container image that has Stemloop, as the Dockerfile builds it."""
    nodes: Int = Field(default=1, ge=1, le=4096)
    """Machines."""
    gpus: Int = Field(default=1, ge=0, le=16)
    """GPUs on each machine. 0 runs one process a machine, on the CPU."""
    variables: dict[str, Text] = {}
    """Environment variables. They appear in the manifest, so none may be a secret."""
    secrets: dict[str, str] = {}
    """Variables that the platform fills in: a name, and where the platform keeps its value."""
    include: Locations = []
    """Further files and folders to ship, such as those that your environment's code opens."""
    cluster_paths: Locations = []
    """Absolute folders that the cluster has. A path below one is passed on, and not shipped."""
    ray_address: str | None = None
    """Ray's Jobs API. Default: $RAY_API_SERVER_ADDRESS, $RAY_ADDRESS, else port 8265 here."""
    ray_runs: Location = "~/stemloop/runs"
    """The folder on the Ray cluster that gets the run. All of its nodes must share it."""
    ray_autoscale: bool = False
    """Submit to a Ray cluster that lacks the GPUs now, since it will add them."""

    @field_validator("image")
    @classmethod
    def _is_image(cls, image: str | None) -> str | None:
        if image and not re.fullmatch(r"\w[-.:/@\w]{0,499}", image, re.ASCII):
            raise ValueError("not an image: give it as REPOSITORY:TAG")
        return image


class DeployConfig(Section):
    model: Location
    """A promoted model: NAME, NAME@ALIAS or NAME@VERSION."""
    registry: Location | None = None
    """The registry's folder. Default: $STEMLOOP_REGISTRY, else runs/registry."""
    engine: Literal["stemloop", "vllm"] = "stemloop"
    """The server, which `job.image` must have."""
    replicas: Int = Field(default=1, ge=1, le=1024)
    """Servers behind the one address."""
    job: LaunchConfig = LaunchConfig()
