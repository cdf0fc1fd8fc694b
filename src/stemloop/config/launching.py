"""The `job` section: what `launch` asks a platform for."""

import re
from typing import Literal

from pydantic import Field, field_validator

from stemloop.config.azure import AzureOptions
from stemloop.config.base import Int, Place, Places
from stemloop.config.kubernetes import KubernetesOptions, Text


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
    include: Places = []
    """Further files and folders to ship, such as those that your environment's code opens."""
    cluster_paths: Places = []
    """Absolute folders that the cluster has. A path below one is passed on, and not shipped."""
    ray_address: str | None = None
    """Ray's Jobs API. Default: $RAY_API_SERVER_ADDRESS, $RAY_ADDRESS, else port 8265 here."""
    ray_runs: Place = "~/stemloop/runs"
    """The folder on the Ray cluster that gets the run. All of its nodes must share it."""
    ray_autoscale: bool = False
    """Submit to a Ray cluster that lacks the GPUs now, since it will add them."""

    @field_validator("image")
    @classmethod
    def _is_image(cls, image: str | None) -> str | None:
        if image and not re.fullmatch(r"\w[-.:/@\w]{0,499}", image, re.ASCII):
            raise ValueError("not an image: give it as REPOSITORY:TAG")
        return image
