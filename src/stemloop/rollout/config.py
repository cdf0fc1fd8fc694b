"""Options of the commands that play episodes with a model."""

from typing import Any, ClassVar

from pydantic import Field

from stemloop.config import Float, Int
from stemloop.envs.config import EnvConfig
from stemloop.model.config import JobConfig, ModelConfig


class RolloutConfig(ModelConfig, EnvConfig):
    plays_agents: ClassVar[bool] = True

    agent: str | None = None
    """Your own agent, `fn(task, base_url)`, as file.py:name. For `grpo` or a local `eval`."""
    max_new_tokens: Int | None = Field(default=None, ge=1)
    """Most tokens in one reply. Default: 256; 512 for math, 32 for triage, 1536 for retail."""
    max_prompt_tokens: Int | None = Field(default=None, ge=1)
    """Tasks with longer prompts are dropped. Default: the most that fits `max_episode_tokens`."""
    max_episode_tokens: Int | None = Field(default=None, ge=2)
    """Most tokens in an episode, with its prompt and tool results. Default: the model's context."""


class EndpointConfig(RolloutConfig, JobConfig):
    """For a `model` that may be the URL of an OpenAI-compatible endpoint."""

    temperature: Float = Field(default=0.0, ge=0)
    """Sampling temperature. 0 is greedy."""
    model_name: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The model to request, if `model` is an endpoint's URL. Default: the only one it lists."""
    api_key_env: str | None = None
    """Environment variable with the endpoint's key. Default: OPENAI_API_KEY, for OpenAI only."""
    concurrency: Int = Field(default=8, ge=1, le=1024)
    """Most concurrent requests to the endpoint."""
    request_timeout: Float = Field(default=300, gt=0, le=86400)
    """Seconds that one request to the endpoint may take."""
    retries: Int = Field(default=4, ge=0, le=100)
    """Retries of a request after a timeout, a lost connection, or HTTP 408, 429 or 5xx."""
    request: dict[str, Any] = {}
    """Fields to add to each request, such as {reasoning_effort: low}. null removes a field."""
