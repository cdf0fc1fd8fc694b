"""The options of Kubernetes, which are part of the `job` section."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from stemloop.config.base import Int, Section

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
