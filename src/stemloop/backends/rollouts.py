"""Putting `Rollouts` together for a local model, whether or not a user's agent calls it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from stemloop.backends.factory import create_backend
from stemloop.envs.env import Env
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Sampler
from stemloop.records import Task
from stemloop.rollout.config import RolloutConfig
from stemloop.rollout.model_player import ModelPlayer, filter_by_length, load_chat_and_limits
from stemloop.rollout.rollouts import Player, Rollouts
from stemloop.rollout.scheduler import Scheduler
from stemloop.rollout.scorer import Scorer


@contextmanager
def open_rollouts(
    model: ModelPlayer, sampler: Sampler, disaggregated: bool = False
) -> Iterator[Rollouts]:
    runner, config = model.runner, model.runner.config
    with Scorer(runner.env, config, runner) as scorer, ExitStack() as stack:
        player: Player = model
        if runner.env.external_agent is not None:
            from stemloop.serving.agent_player import AgentPlayer
            from stemloop.serving.agent_proxy import open_agent_proxy

            proxy = stack.enter_context(open_agent_proxy(runner.loop, config.max_episodes))
            player = AgentPlayer(model, proxy)
        with closing(Scheduler(config.max_episodes, sampler, runner.grace_seconds)) as scheduler:
            yield Rollouts(player, scheduler, scorer, disaggregated)


@contextmanager
def open_model_rollouts(
    source: ModelSource, config: RolloutConfig, env: Env, tasks: list[Task]
) -> Iterator[tuple[Rollouts, list[Task]]]:
    """Load a model for sampling only. Yields its rollouts, and the tasks whose prompts fit."""
    chat, limits = load_chat_and_limits(source, config, env, tasks)
    kept = filter_by_length(tasks, chat, limits.prompt, config.data)
    with closing(create_backend(source, config, None)) as backend:
        backend.load(chat.tokenizer)
        player = ModelPlayer(backend.env_runner(env, config), chat, limits, config.seed)
        with open_rollouts(player, backend.sampler()) as rollouts:
            yield rollouts, kept
