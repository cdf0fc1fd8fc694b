"""The options of `deploy`."""

from typing import Literal

from pydantic import Field

from stemloop.config import Int, Location, Section
from stemloop.launchers.config import LaunchConfig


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
