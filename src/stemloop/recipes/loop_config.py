"""The options of `loop`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stemloop.config import Location, Locations
from stemloop.rollout.config import RolloutConfig

Options = Annotated[dict[str, Any], BeforeValidator(lambda v: {} if v is True else v)]


class LoopConfig(RolloutConfig):
    name: str
    """NAME or NAME@ALIAS in the registry: the model to beat, and to replace."""
    traces: Locations = Field(min_length=1)
    """What `ingest` reads: files, folders or servers."""
    out: Location
    """Gets a folder for each stage."""
    model: Location | None = None
    """The model to train. Default: the one that `name` points at."""
    data: Location | None = None
    """Tasks for `audit` and `grpo`. Default: those that `curate` makes of the traces."""
    eval_data: Location | None = None
    """Tasks for the gate, which `curate` keeps out of training. Default: its test tasks."""
    lora: Options = {}
    """For `sft` and `grpo` alike, as are `optim` and `track`."""
    optim: Options = {}
    """See `lora`."""
    track: Options = {}
    """See `lora`."""
    algo: Options = {}
    """For `grpo`."""
    ingest: Options = {}
    """That command's options. They override the shared ones."""
    curate: Options = {}
    """Likewise."""
    audit: Options | Literal[False] = {}
    """Likewise; false leaves the stage out."""
    sft: Options | Literal[False] = {}
    """Likewise; false leaves the stage out."""
    grpo: Options | Literal[False] = {}
    """Likewise; false leaves the stage out."""
    eval: Options = {}
    """Likewise, for both the candidate and the baseline."""
    gate: Options = {}
    """Likewise."""
