"""An environment: how rows become tasks, and how replies are rewarded."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from stemloop.chat.messages import clean_tools, strip_metadata, with_system
from stemloop.envs.tools import Tool, make_tool
from stemloop.errors import InputError, unknown
from stemloop.formats.fields import normalize_name
from stemloop.formats.readers import Row
from stemloop.formats.rows import has_conversation, read_task_prompt
from stemloop.records import Json, Task, Trace

Reward = Callable[..., Any]
Script = Callable[[Task], Any]
PROMPT_FIELDS = ("messages", "prompt", "question", "problem")


class Env:
    """Tools, and named, weighted rewards.

    A tool is a typed, documented function, plain or async. `episode` is a class with any of
    `reset(task)`, `step(trace)` and `score(trace)`, of which each episode gets its own instance.

    A reward is `(task, trace) -> float | dict | None`, plain or async, or has TRL's or verl's
    form. A trace's reward is their weighted sum. It has passed when that reaches `threshold`, which
    by default is full marks: 1 from each reward of positive weight.

    `reference` solves a task, and `probes` try to cheat on one; `audit` runs both. Each takes the
    task and returns a reply, or yields replies and calls and is sent the text that answers them.
    """

    # The underscored members are the hooks of the built-in environments.
    default_max_new_tokens = 256
    default_max_episode_tokens: int | None = None
    generated_splits: tuple[str, ...] = ()
    pass_reward_name: str | None = None  # the reward that alone says whether a trace has passed
    faulty_reference: Script | None = (
        None  # like `reference`, with a mistake that an agent might make
    )
    external_agent: Callable[[Task, str], Any] | None = (
        None  # the user's own, which plays the episodes
    )

    def __init__(
        self,
        *,
        tools: Sequence[Callable[..., Any] | Tool] = (),
        rewards: Sequence[Reward] | Mapping[str, Reward] = (),
        weights: Mapping[str, float] | None = None,
        threshold: float | None = None,
        episode: Callable[[], Any] | None = None,
        system_prompt: str | None = None,
        max_turns: int = 10,
        reference: Script | None = None,
        probes: Mapping[str, Script] | None = None,
    ) -> None:
        if not isinstance(max_turns, int) or max_turns < 1:
            raise InputError(f"max_turns must be a whole number above 0, not {max_turns!r}")
        if episode is not None and not is_episode(episode):
            raise InputError("episode must be a class with reset, step or score, not an instance")
        self.episode, self.system_prompt, self.max_turns = episode, system_prompt, max_turns
        self.reference, self.probes = reference, dict(probes or {})
        self.tools = _by_name(tools, episode)
        self.rewards: dict[str, Reward] = {}
        self.weights: dict[str, float] = {}
        self.threshold = threshold
        if hasattr(_unwrapped(episode), "score"):
            self._extend([("score", _own_score)], {})
        if isinstance(rewards, Mapping):
            self._extend(rewards.items(), weights or {})
        elif isinstance(rewards, Sequence):
            self._extend([(reward_name(reward), reward) for reward in rewards], weights or {})
        else:
            raise InputError("rewards must be a list of functions, or a dict of them by name")

    def _extend(self, rewards: Iterable[tuple[str, Reward]], weights: Mapping[str, float]) -> None:
        for name, reward in rewards:
            if not callable(reward):
                raise InputError(f"a reward must be a function, not {reward!r}")
            if name in self.rewards:
                raise InputError(f"two rewards are named {name!r}; give each its own name")
            self.rewards[name], self.weights[name] = reward, 1.0
        for name, weight in weights.items():
            if name not in self.rewards:
                raise InputError(unknown("reward", name, self.rewards))
            if not isinstance(weight, int | float) or not math.isfinite(weight):
                raise InputError(f"the weight of {name!r} must be a number, not {weight!r}")
            self.weights[name] = float(weight)

    def with_rewards(
        self, added: Iterable[tuple[str, Reward]], weights: Mapping[str, float]
    ) -> Self:
        env = copy.copy(self)
        env.rewards, env.weights = dict(self.rewards), dict(self.weights)
        for name in env.rewards.keys() & dict(added := list(added)):
            del env.rewards[name]  # the user's own takes its place
            env.pass_reward_name = None if name == env.pass_reward_name else env.pass_reward_name
        env._extend(added, weights)
        return env

    def tasks_from_rows(self, rows: Sequence[Row]) -> list[Task]:
        tasks = []
        for row in rows:
            with row.locate_errors():
                tasks += self.tasks_from_row(row)
        return tasks

    def tasks_from_row(self, row: Row) -> list[Task]:
        """The tasks in one row. Raises ValueError if the row is no good."""
        if (self.episode or self.external_agent) and row.get(
            *PROMPT_FIELDS
        ) is None:  # it gives the prompt
            system = [{"role": "system", "content": self.system_prompt}]
            return [self.with_tools(make_task(row, system if self.system_prompt else []))]
        messages = read_prompt(row, self.system_prompt, whole_turn=bool(self.tools))
        return [self.with_tools(make_task(row, messages))]

    def with_tools(self, task: Task) -> Task:
        """With our tools on offer: those that its row names, or else all."""
        if not self.tools:
            return task
        names = [tool["function"]["name"] for tool in task.tools] or list(self.tools)
        for name in set(names) - self.tools.keys():
            raise ValueError(unknown("tool", name, self.tools))
        return replace(task, tools=[self.tools[name].schema for name in names])

    @property
    def is_interactive(self) -> bool:
        return bool(self.tools or self.episode)

    def generate_tasks(self, split: str, count: int, seed: int) -> list[Task]:
        raise InputError("this environment has no tasks of its own; pass --data")

    def is_passing_score(self, scores: Mapping[str, float | None], reward: float) -> bool:
        if self.pass_reward_name:
            return scores[self.pass_reward_name] == 1
        full_marks = sum(weight for weight in self.weights.values() if weight > 0)
        return reward >= (full_marks if self.threshold is None else self.threshold) - 1e-9

    def constant_replies(self, tasks: Sequence[Task]) -> list[Json]:
        """Replies worth trying on every task alike, as a floor for the model's score."""
        return []


def _unwrapped(function: Any) -> Any:
    return getattr(function, "func", function)  # a functools.partial


def is_episode(thing: Any) -> bool:
    kind = _unwrapped(thing)
    return isinstance(kind, type) and any(hasattr(kind, m) for m in ("reset", "step", "score"))


def _own_score(task: Task, trace: Trace) -> Any:
    """What the episode's instance said, while it lived."""
    return trace.meta["score"]


def _by_name(functions: Sequence[Any], episode: Any) -> dict[str, Tool]:
    if not isinstance(functions, Sequence):
        raise InputError("tools must be a list of functions")
    tools: dict[str, Tool] = {}
    for tool in map(make_tool, [*functions, *getattr(_unwrapped(episode), "tools", ())]):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"two tools are named {tool.name!r}; give each its own name")
        if tool.needs_state and episode is None:
            raise InputError(f"the tool {tool.name!r} takes self: pass its class as `episode`")
    return tools


def reward_name(reward: Reward) -> str:
    inner = _unwrapped(reward)
    return str(getattr(inner, "__name__", type(inner).__name__))


def read_prompt(row: Row, system: str | None = None, whole_turn: bool = False) -> list[Json]:
    """The conversation up to the reply. `system` is used unless the row has its own.

    With `whole_turn`, the calls that led to a logged reply are left off with it.
    """
    if not has_conversation(row.fields):
        raise ValueError(
            f"no prompt: a row needs one of {', '.join(PROMPT_FIELDS)}; "
            f"this one has {', '.join(k for k, v in row.fields.items() if v is not None)[:200]}"
        )
    messages = [strip_metadata(message) for message in read_task_prompt(row.fields)[0]]
    # A logged conversation ends with the old reply, which the model must not see.
    answered = whole_turn and messages and messages[-1]["role"] != "tool"
    while messages and messages[-1]["role"] in ("assistant", "tool" if answered else ""):
        messages.pop()
    if not any(m["content"].strip() for m in messages if m["role"] != "system"):
        raise ValueError("the prompt is empty")
    return with_system(messages, system)


def row_id(row: Row) -> str:
    given = row.get("id", "uuid")
    return str(row.number if given is None else given).strip()


def make_task(row: Row, messages: list[Json], **info: Any) -> Task:
    used = {"id", "messages", "tools", "available_tools", "cluster"}
    if (prompt := row.get("prompt")) and messages[-1]["content"] != prompt:
        used.add("prompt")  # a plain-text one stays, since TRL's rewards then expect plain text
    rest = {key: value for key, value in row.fields.items() if normalize_name(key) not in used}
    tools = clean_tools(row.get("tools", "available_tools"))
    cluster = row.get("cluster")
    return Task(
        row_id(row), messages, tools, rest | info, None if cluster is None else str(cluster)
    )


def make_trace(task: Task, reply: Json) -> Trace:
    messages = [*task.messages, reply]
    return Trace(messages, task.tools, task.id, cluster=task.cluster, start=len(task.messages))
