"""The `track` section: experiment tracking."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stemloop.config import Float, Int, Location, Section


def _as_list(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class TrackConfig(Section):
    to: Annotated[list[Literal["mlflow", "tensorboard", "wandb"]], BeforeValidator(_as_list)] = []
    """Trackers to copy the run to: any of mlflow, tensorboard and wandb."""
    project: str | None = Field(default=None, min_length=1, max_length=128)
    """MLflow's experiment, W&B's project. Default: the tracker's own variable, else stemloop."""
    name: str | None = Field(default=None, min_length=1, max_length=128)
    """The run's name in the tracker. Default: the name of its folder."""
    mlflow_uri: Location | None = None
    """The MLflow server. Default: $MLFLOW_TRACKING_URI."""
    samples: Int = Field(default=8, ge=0, le=1000)
    """The number of conversations to log from each evaluation, and from every tenth step."""
    model: bool = True
    """Upload the final model to MLflow and W&B."""
    wait: Float = Field(default=30, ge=0, le=86400)
    """The longest wait for the trackers after training ends, in seconds."""
