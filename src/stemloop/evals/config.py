"""The options of `eval`, `gate`, `score` and `audit`."""

from typing import Any, Literal

from pydantic import Field

from stemloop.config import Float, Int, Location, Names, Section
from stemloop.envs.config import EnvConfig
from stemloop.rollout.config import EndpointConfig, RolloutConfig


class EvalConfig(EndpointConfig):
    limit: Int | None = Field(default=None, ge=1)
    """Evaluate only the first N tasks."""
    samples: Int = Field(default=1, ge=1, le=1024)
    """Episodes for each task, for pass@k and pass^k."""
    slices: Names = []
    """Fields of the tasks to break results down by, besides the usual; `--slice FIELD`."""
    fresh: bool = False
    """Play every episode again. The replies that the folder has move to its earlier/."""


class GateConfig(Section):
    candidate: Location
    """The evaluation of the model to ship."""
    baseline: Location
    """The evaluation of the model that it would replace."""
    metric: Literal["reward", "pass_rate"] = "reward"
    """What to compare."""
    min_gain: Float = 0.0
    """The gain to be shown. Below 0, the loss to be ruled out."""
    floor: Float | None = None
    """The least that the candidate's own mean may be."""
    protect: Names = []
    """Slices that must not regress, each FIELD or FIELD=VALUE."""
    max_drop: Float = Field(default=0.0, ge=0)
    """How far the pass rate, or a protected slice, may fall."""
    env: str | None = None
    """The grader, where the one that the candidate's evaluation names can't be loaded."""
    env_args: dict[str, Any] = {}
    """Its options that were not stored, such as secrets."""
    stored_grades: bool = False
    """Trust the grades in the two folders, and don't run the grader."""
    out: Location | None = None
    """The file for the verdict. Default: gate.json in the candidate's folder."""


class ScoreConfig(EnvConfig):
    out: Location
    """The file to write."""
    against: str | None = None
    """Another environment, to show what changes from its grades. Default: `env` itself."""
    against_args: dict[str, Any] = {}
    """Its options; `--against-arg key=value`."""


class AuditConfig(RolloutConfig):
    plays_agents = False

    eval_data: Location | None = None
    """Held-out tasks, to check for overlap with `data`."""
    limit: Int | None = Field(default=None, ge=1)
    """Audit only the first N tasks."""
    out: Location | None = None
    """A file for the result, as JSON."""
    model: Location | None = None
    """A model to sample groups from, to see whether it is ready for RL."""
    group_size: Int = Field(default=8, ge=2, le=4096)
    """Its episodes for each task."""
    temperature: Float = Field(default=1.0, ge=0.01)
    """Its sampling temperature."""
