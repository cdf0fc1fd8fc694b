"""What the stages share: options, the environment, tasks, and the model's text side."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from stemloop.backends.factory import create_backend
from stemloop.envs.env import Env
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Sampler
from stemloop.records import Task
from stemloop.rollout.config import RolloutConfig
from stemloop.rollout.model_player import load_chat_and_limits
from stemloop.rollout.scorer import Scorer

if TYPE_CHECKING:
    from stemloop.chat.template import ChatFormat
    from stemloop.rollout.model_player import Episodes, TokenLimits


@contextmanager
def open_rollouts(
    sampler: Sampler, chat: "ChatFormat", lengths: "TokenLimits", scorer: Scorer, seed: int
) -> Iterator["Episodes"]:
    from stemloop.rollout.model_player import Episodes

    with scorer, ExitStack() as stack:
        episodes: Episodes
        if scorer.env.external_agent is None:
            episodes = Episodes(sampler, chat, scorer, lengths, seed)
        else:
            from stemloop.serving.agent_player import AgentEpisodes
            from stemloop.serving.agent_proxy import switchboard

            board = stack.enter_context(switchboard(scorer.loop, scorer.config.max_episodes))
            episodes = AgentEpisodes(board, sampler, chat, scorer, lengths, seed)
        with closing(episodes.driver):
            yield episodes


@contextmanager
def open_model_rollouts(
    source: ModelSource, config: RolloutConfig, env: Env, tasks: list[Task]
) -> Iterator[tuple["Episodes", list[Task]]]:
    """A model that is not trained, and the tasks that fit it."""
    from stemloop.rollout.model_player import filter_by_length

    chat, lengths = load_chat_and_limits(source, config, env, tasks)
    kept = filter_by_length(tasks, chat, lengths.prompt, config.data or "generated tasks")
    with closing(create_backend(source, config, None)) as backend:
        backend.load(chat.tokenizer)
        scorer = backend.scorer(env, config)
        with open_rollouts(backend.sampler(), chat, lengths, scorer, config.seed) as episodes:
            yield episodes, kept
