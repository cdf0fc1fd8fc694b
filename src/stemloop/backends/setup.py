"""What the stages share: options, the environment, tasks, and the model's text side."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stemloop.backends.factory import create_backend
from stemloop.config_loader import load_config
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env, name_of
from stemloop.envs.loading import load_env, read_tasks
from stemloop.errors import InputError, require
from stemloop.formats.traces import hash_tasks
from stemloop.model.chat_format import load_chat_format
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Sampler
from stemloop.records import Json, Task
from stemloop.rollout.config import RolloutConfig
from stemloop.rollout.scorer import Scorer
from stemloop.utils.files import read_json

if TYPE_CHECKING:
    from stemloop.chat.template import ChatFormat
    from stemloop.rollout.model_player import Episodes, TokenLimits

E = TypeVar("E", bound=EnvConfig)
GENERATED = {"train": 2000, "dev": 72, "test": 90}
NO_AGENT = "only grpo, loop, and eval of a local model can play an agent; leave `agent` out"


def configure(kind: type[E], file: str | Path | None, options: Mapping[str, Any]) -> tuple[E, Env]:
    given = {k: v for k in ("env", "agent") if not isinstance(v := options.get(k), str | None)}
    if options.get("agent") and not issubclass(kind, RolloutConfig):
        raise InputError(NO_AGENT)
    config = load_config(kind, file, {**options, **{k: label_of(v) for k, v in given.items()}})
    if (agent := given.get("agent", getattr(config, "agent", None))) is not None:
        _check_agent(config, agent)
    return config, load_env(config, given.get("env"), agent)


def _check_agent(config: EnvConfig, agent: Any) -> None:
    from stemloop.rollout.endpoint_player import is_endpoint

    if not getattr(config, "plays_agents", False) or is_endpoint(
        getattr(config, "model", "") or ""
    ):
        raise InputError(NO_AGENT)
    if isinstance(agent, str) and agent.startswith("python: "):
        raise InputError(f"the agent was a function ({agent}); pass it again, or as file.py:name")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "serve", "an agent")


def label_of(env: Any) -> str:
    """An object can't be stored, so a run is marked with what it can be recognised by."""
    return f"python: {f'Env({env.weights})' if isinstance(env, Env) else name_of(env)}"


def load_tasks(env: Env, source: str | None, split: str, seed: int) -> list[Task]:
    return read_tasks(env, source) if source else env.generate_tasks(split, GENERATED[split], seed)


def dataset_info(name: str | None, tasks: list[Task]) -> Json:
    found = {"name": name or ("generated" if tasks else "none"), "sha256": hash_tasks(tasks)}
    return found | (curation_of(name) if name else {})


def curation_of(name: str) -> Json:
    """For a model's lineage: the version of curated data, and the traces that it came from."""
    file = Path(name).expanduser()
    if re.fullmatch(r"(train|test)(_tasks)?\.jsonl", file.name):
        with suppress(OSError, InputError, KeyError):
            if (report := read_json(file.with_name("report.json")))["kind"] == "curate":
                return {"version": report["sha256"], "traces": report["input"]}
    return {}


def load_chat_and_lengths(
    source: ModelSource, config: RolloutConfig, env: Env, tasks: list[Task]
) -> tuple["ChatFormat", "TokenLimits"]:
    from stemloop.rollout.model_player import TokenLimits

    uses_tools = env.agent is not None or any(task.tools for task in tasks)
    chat, context = load_chat_format(source, config, uses_tools)
    new = config.max_new_tokens or env.default_max_new_tokens
    if new >= context:
        raise InputError(f"max_new_tokens is {new}, but the model's context holds only {context}")
    whole = min(config.max_episode_tokens or env.default_max_episode_tokens or context, context)
    # Under a limit of the user's own, a reply is cut where the episode runs out of room.
    room = whole - (1 if config.max_episode_tokens else new)
    return chat, TokenLimits(min(config.max_prompt_tokens or whole, room), new, whole)


@contextmanager
def open_rollouts(
    sampler: Sampler, chat: "ChatFormat", lengths: "TokenLimits", scorer: Scorer, seed: int
) -> Iterator["Episodes"]:
    from stemloop.rollout.model_player import Episodes

    with scorer, ExitStack() as stack:
        episodes: Episodes
        if scorer.env.agent is None:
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

    chat, lengths = load_chat_and_lengths(source, config, env, tasks)
    kept = filter_by_length(tasks, chat, lengths.prompt, config.data or "generated tasks")
    with closing(create_backend(source, config, None)) as backend:
        backend.load(chat.tokenizer)
        scorer = backend.scorer(env, config)
        with open_rollouts(backend.sampler(), chat, lengths, scorer, config.seed) as episodes:
            yield episodes, kept
