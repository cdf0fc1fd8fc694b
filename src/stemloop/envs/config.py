"""The options that choose an environment and limit its episodes."""

from typing import Any

from pydantic import Field

from stemloop.config import Float, Int, Location, Section


class EnvConfig(Section):
    env: str | None = None
    """mcq, toolcall, math, triage, retail or file.py:name. Optional with `agent` or `rewards`."""
    env_args: dict[str, Any] = {}
    """Options of the environment; `--env-arg key=value` on the command line."""
    rewards: dict[str, Float] = {}
    """Weights by name for the environment's rewards. A key file.py:name adds a reward."""
    reward_timeout: Float = Field(default=60, gt=0, le=86400)
    """Seconds that a reward may take on one reply."""
    reward_workers: Int = Field(default=0, ge=0, le=256)
    """Threads for plain reward functions. 0 calls them in turn, in the calling thread."""
    max_turns: Int | None = Field(default=None, ge=1, le=10000)
    """Most messages from the model in an episode. Default: the environment's own (10)."""
    tool_timeout: Float = Field(default=60, gt=0, le=86400)
    """Seconds that one call of a tool, or of `reset`, `step` or `score`, may take."""
    episode_timeout: Float | None = Field(default=None, gt=0)
    """Seconds in an episode's tools and methods, all told, after which it gets no more turns."""
    max_episodes: Int = Field(default=512, ge=1, le=16384)
    """Most episodes under way at once. Each has a thread for its tools."""
    data: Location | None = None
    """Tasks: a file, or hf:NAME[,config=C][,split=S]. Optional if the environment generates."""
