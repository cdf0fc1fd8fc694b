"""An environment: how rows become tasks, and how replies are rewarded."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from stemloop.chat.messages import clean_messages, clean_tools, decoded
from stemloop.errors import InputError, unknown
from stemloop.records import Json, Task, Trace
from stemloop.store.rows import Row, plain_name

Reward = Callable[..., Any]
PROMPT_FIELDS = ("messages", "prompt", "question", "problem")


class Env:
    """Named, weighted rewards.

    A reward is `(task, trace) -> float | dict | None`, plain or async, or has TRL's form. A
    trace's reward is their weighted sum. It has passed when that reaches `threshold`, which by
    default is full marks: 1 from each reward of positive weight.
    """

    # The underscored members are the hooks of the built-in environments.
    _max_new_tokens = 256
    _splits: tuple[str, ...] = ()
    _decider: str | None = None  # the reward that alone says whether a trace has passed

    def __init__(
        self,
        *,
        rewards: Sequence[Reward] | Mapping[str, Reward] = (),
        weights: Mapping[str, float] | None = None,
        threshold: float | None = None,
    ) -> None:
        self.rewards: dict[str, Reward] = {}
        self.weights: dict[str, float] = {}
        self.threshold = threshold
        if isinstance(rewards, Mapping):
            self._extend(rewards.items(), weights or {})
        elif isinstance(rewards, Sequence):
            self._extend([(name_of(reward), reward) for reward in rewards], weights or {})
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

    def _extended(self, added: Iterable[tuple[str, Reward]], weights: Mapping[str, float]) -> Self:
        env = copy.copy(self)
        env.rewards, env.weights = dict(self.rewards), dict(self.weights)
        for name in env.rewards.keys() & dict(added := list(added)):
            del env.rewards[name]  # the user's own takes its place
            env._decider = None if name == env._decider else env._decider
        env._extend(added, weights)
        return env

    def _tasks(self, rows: Sequence[Row]) -> list[Task]:
        tasks = []
        for row in rows:
            with row.blamed():
                tasks += self._read(row)
        return tasks

    def _read(self, row: Row) -> list[Task]:
        """The tasks in one row. Raises ValueError if the row is no good."""
        return [make_task(row, prompt_of(row))]

    def _generate(self, split: str, count: int, seed: int) -> list[Task]:
        raise InputError("this environment has no tasks of its own; pass --data")

    def _passed(self, scores: Mapping[str, float | None], reward: float) -> bool:
        if self._decider:
            return scores[self._decider] == 1
        full_marks = sum(weight for weight in self.weights.values() if weight > 0)
        return reward >= (full_marks if self.threshold is None else self.threshold) - 1e-9

    def _constant_replies(self, tasks: Sequence[Task]) -> list[Json]:
        """Replies worth trying on every task alike, as a floor for the model's score."""
        return []


def name_of(reward: Reward) -> str:
    inner = getattr(reward, "func", reward)  # a functools.partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def prompt_of(row: Row, system: str | None = None) -> list[Json]:
    """The conversation up to the reply. `system` is used unless the row has its own."""
    prompt = row.get(*PROMPT_FIELDS)
    if prompt is None:
        raise ValueError(
            f"no prompt: a row needs one of {', '.join(PROMPT_FIELDS)}; "
            f"this one has {', '.join(k for k, v in row.fields.items() if v is not None)[:200]}"
        )
    if row.get("messages") is None and not isinstance(prompt, list) and not _spells_chat(prompt):
        prompt = [{"role": "user", "content": prompt}]
    messages = clean_messages(prompt)
    # A logged conversation ends with the old reply, which the model must not see.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(m["content"].strip() for m in messages if m["role"] != "system"):
        raise ValueError("the prompt is empty")
    return with_system(messages, row.get("system_prompt", "system") or system)


def with_system(messages: list[Json], system: Any) -> list[Json]:
    if system and messages[0]["role"] != "system":
        return [{"role": "system", "content": str(system)}, *messages]
    return messages


def _spells_chat(text: Any) -> bool:
    try:
        return all("role" in message for message in decoded(text, "prompt") or [""])
    except (ValueError, TypeError):
        return False


def row_id(row: Row) -> str:
    given = row.get("id", "uuid")
    return str(row.number if given is None else given).strip()


def make_task(row: Row, messages: list[Json], **info: Any) -> Task:
    used = {"id", "messages", "tools", "available_tools", "cluster"}
    if (prompt := row.get("prompt")) is not None and messages[-1]["content"] != prompt:
        used.add("prompt")  # a plain-text one stays, since TRL's rewards then expect plain text
    rest = {key: value for key, value in row.fields.items() if plain_name(key) not in used}
    tools = clean_tools(row.get("tools", "available_tools"))
    cluster = row.get("cluster")
    return Task(
        row_id(row), messages, tools, rest | info, None if cluster is None else str(cluster)
    )


def unscored(task: Task, reply: Json) -> Trace:
    return Trace([*task.messages, reply], task.tools, task.id, cluster=task.cluster)
