"""The options of commands that play episodes with a model."""

from typing import Any, ClassVar

from pydantic import Field

from stemloop.config import Float, Int
from stemloop.envs.config import EnvConfig
from stemloop.model.config import JobConfig, ModelOptions


class RolloutConfig(ModelOptions, EnvConfig):
    plays_agents: ClassVar[bool] = True

    agent: str | None = None
    """file.py:name of your own agent, `fn(task, base_url)`, for `grpo` or a local `eval`."""
    max_new_tokens: Int | None = Field(default=None, ge=1)
    """Longest reply, per turn. Default: 256; 512 for math, 32 for triage, 1536 for retail."""
    max_prompt_tokens: Int | None = Field(default=None, ge=1)
    """Longer prompts are dropped and counted. Default: what `max_episode_tokens` leaves."""
    max_episode_tokens: Int | None = Field(default=None, ge=2)
    """Longest conversation, prompt and tool results included. Default: the model's context."""


class EndpointConfig(RolloutConfig, JobConfig):
    """For a `model` that may be the URL of an OpenAI-compatible endpoint."""

    temperature: Float = Field(default=0.0, ge=0)
    """Sampling temperature. 0 is greedy."""
    model_name: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The model to ask for, where `model` is an endpoint's URL. Default: the only one it lists."""
    api_key_env: str | None = None
    """The variable that holds the endpoint's key. Default: none; OPENAI_API_KEY for OpenAI's."""
    concurrency: Int = Field(default=8, ge=1, le=1024)
    """Most requests to the endpoint at once."""
    request_timeout: Float = Field(default=300, gt=0, le=86400)
    """Seconds that one request may take."""
    retries: Int = Field(default=4, ge=0, le=100)
    """Further tries after a time-out, a lost connection, or HTTP 408, 429 or 5xx."""
    request: dict[str, Any] = {}
    """Fields to add to each request, such as {reasoning_effort: low}. null removes one."""
