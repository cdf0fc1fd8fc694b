"""What the stages share: options, the environment, tasks, and the model's text side."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stemloop.api.scaling import backend_for
from stemloop.config.common import EnvConfig, ModelOptions, RolloutConfig
from stemloop.config.evaluation import AuditConfig, EvalConfig
from stemloop.config.pipeline import LoopConfig
from stemloop.config.training import GrpoConfig
from stemloop.envs.base import Env, name_of
from stemloop.envs.loading import load_env, read_tasks
from stemloop.envs.scorer import Scorer
from stemloop.errors import InputError, require
from stemloop.model.sources import Source, locate
from stemloop.model.stop_tokens import listed_stops
from stemloop.protocols import Sampler
from stemloop.records import Json, Task, Trace
from stemloop.store.files import read_json
from stemloop.store.settings import resolve
from stemloop.store.traces import tasks_hash

if TYPE_CHECKING:
    from stemloop.chat.template import ChatFormat
    from stemloop.rollout.episodes import Episodes, Lengths

E = TypeVar("E", bound=EnvConfig)
GENERATED = {"train": 2000, "dev": 72, "test": 90}
NO_AGENT = "only grpo, loop, and eval of a local model can play an agent; leave `agent` out"


def configure(kind: type[E], file: str | Path | None, options: Mapping[str, Any]) -> tuple[E, Env]:
    given = {k: v for k in ("env", "agent") if not isinstance(v := options.get(k), str | None)}
    if options.get("agent") and not issubclass(kind, RolloutConfig):
        raise InputError(NO_AGENT)
    config = resolve(kind, file, {**options, **{k: label_of(v) for k, v in given.items()}})
    if (agent := given.get("agent", getattr(config, "agent", None))) is not None:
        _check_agent(config, agent)
    return config, load_env(config, given.get("env"), agent)


def _check_agent(config: EnvConfig, agent: Any) -> None:
    from stemloop.rollout.endpoint import is_endpoint

    if not isinstance(config, GrpoConfig | EvalConfig | LoopConfig) or is_endpoint(
        config.model or ""
    ):
        raise InputError(NO_AGENT)
    if isinstance(agent, str) and agent.startswith("python: "):
        raise InputError(f"the agent was a function ({agent}); pass it again, or as file.py:name")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "serve", "an agent")


def label_of(env: Any) -> str:
    """An object can't be stored, so a run is marked with what it can be recognised by."""
    return f"python: {f'Env({env.weights})' if isinstance(env, Env) else name_of(env)}"


def tasks_from(env: Env, source: str | None, split: str, seed: int) -> list[Task]:
    return read_tasks(env, source) if source else env._generate(split, GENERATED[split], seed)


def described(name: str | None, tasks: list[Task]) -> Json:
    found = {"name": name or ("generated" if tasks else "none"), "sha256": tasks_hash(tasks)}
    return found | (curation_of(name) if name else {})


def curation_of(name: str) -> Json:
    """For a model's lineage: the version of curated data, and the traces that it came from."""
    file = Path(name).expanduser()
    if re.fullmatch(r"(train|test)(_tasks)?\.jsonl", file.name):
        with suppress(OSError, InputError, KeyError):
            if (report := read_json(file.with_name("report.json")))["kind"] == "curate":
                return {"version": report["sha256"], "traces": report["input"]}
    return {}


def chat_format(source: Source, config: ModelOptions, uses_tools: bool) -> tuple["ChatFormat", int]:
    """The model's template, and how many tokens its context holds. Needs no weights."""
    from transformers import AutoTokenizer

    from stemloop.chat.template import ChatFormat
    from stemloop.model.loading import model_config, reading

    settings = model_config(source).get_text_config()
    with reading(source.name):
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source.name} has no tokenizer; save one into the model's folder")
    stop = listed_stops(source.root.folder)
    chat = ChatFormat(tokenizer, stop, config.template_args, uses_tools, settings.vocab_size)
    return chat, getattr(settings, "max_position_embeddings", None) or 2**31


def text_side(
    source: Source, config: RolloutConfig, env: Env, tasks: list[Task]
) -> tuple["ChatFormat", "Lengths"]:
    from stemloop.rollout.episodes import Lengths

    uses_tools = env._agent is not None or any(task.tools for task in tasks)
    chat, context = chat_format(source, config, uses_tools)
    new = config.max_new_tokens or env._max_new_tokens
    if new >= context:
        raise InputError(f"max_new_tokens is {new}, but the model's context holds only {context}")
    whole = min(config.max_episode_tokens or env._max_episode_tokens or context, context)
    # Under a limit of the user's own, a reply is cut where the episode runs out of room.
    room = whole - (1 if config.max_episode_tokens else new)
    return chat, Lengths(min(config.max_prompt_tokens or whole, room), new, whole)


@contextmanager
def playing(
    sampler: Sampler, chat: "ChatFormat", lengths: "Lengths", scorer: Scorer, seed: int
) -> Iterator["Episodes"]:
    from stemloop.rollout.episodes import Episodes

    with scorer, ExitStack() as stack:
        episodes: Episodes
        if scorer.env._agent is None:
            episodes = Episodes(sampler, chat, scorer, lengths, seed)
        else:
            from stemloop.server.agent_episodes import AgentEpisodes
            from stemloop.server.agent_routes import switchboard

            board = stack.enter_context(switchboard(scorer.loop, scorer.config.max_episodes))
            episodes = AgentEpisodes(board, sampler, chat, scorer, lengths, seed)
        with closing(episodes.driver):
            yield episodes


@contextmanager
def sampling(
    source: Source, config: RolloutConfig, env: Env, tasks: list[Task]
) -> Iterator[tuple["Episodes", list[Task]]]:
    """A model that is not trained, and the tasks that fit it."""
    from stemloop.rollout.episodes import fitting

    chat, lengths = text_side(source, config, env, tasks)
    kept = fitting(tasks, chat, lengths.prompt, config.data or "generated tasks")
    with closing(backend_for(source, config, None)) as backend:
        backend.load(chat.tokenizer)
        scorer = backend.scorer(env, config)
        with playing(backend.sampler(), chat, lengths, scorer, config.seed) as episodes:
            yield episodes, kept


def sample_groups(
    config: AuditConfig, env: Env, tasks: list[Task], progress: Callable[[str], None]
) -> list[list[Trace]]:
    """A scored group of episodes for each task, by `config.model`."""
    source, n = locate(config.model or "", registry=config.registry), config.group_size
    progress(f"loading {config.model}")
    with sampling(source, config, env, tasks) as (episodes, kept):
        progress(f"sampling {n} episodes of each of {len(kept)} tasks")
        pairs = episodes.finish(episodes.start(kept, n, config.temperature, "audit"))
        traces = episodes.scorer.score(pairs)
    return [traces[i : i + n] for i in range(0, len(traces), n)]
