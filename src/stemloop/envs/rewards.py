"""The three forms of a reward function, and what one may return."""

import copy
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from stemloop.envs.base import Reward
from stemloop.envs.deadline import Job
from stemloop.envs.failures import is_masked
from stemloop.errors import InputError, RetryableError
from stemloop.records import Task, Trace

Pair = tuple[Task, Trace]


@dataclass(frozen=True)
class Grade:
    """What one reward made of one trace: a value and its logged parts, or why there is none."""

    value: float | None
    parts: dict[str, float | None] = field(default_factory=dict)
    failure: BaseException | None = None
    masked: bool = False  # the failure is not the model's


class NoReward(RetryableError):
    """A reward returned None, which masks the episode."""


def is_trl(reward: Reward) -> bool:
    return not {"completions", "prompts", "completion_ids"}.isdisjoint(_parameters(reward))


def is_batched(reward: Reward) -> bool:
    """Whether it grades a group in one call: TRL's form, or (task, traces)."""
    return is_trl(reward) or "traces" in _parameters(reward)


def is_reward(function: Reward, env_args: Mapping[str, Any]) -> bool:
    """Tell a reward from a function that builds an environment."""
    required = [
        name
        for name, p in _parameters(function).items()
        if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    return is_trl(function) or (len(required) == 2 and env_args.keys().isdisjoint(required))


def check_signature(name: str, reward: Reward) -> None:
    try:
        if not is_trl(reward):
            inspect.signature(reward).bind(None, None)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the reward {name!r} must take (task, trace), or TRL's (completions, **kwargs)"
        ) from error


def _parameters(function: Reward) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def jobs_for(
    reward: Reward, pairs: Sequence[Pair], step: int, steps: int
) -> list[tuple[Job, list[int]]]:
    """The calls to make, each with the pairs that it grades."""
    waits = any(map(inspect.iscoroutinefunction, (reward, type(reward).__call__)))
    if not is_batched(reward):
        return [(Job(partial(reward, *pair), waits), [i]) for i, pair in enumerate(pairs)]
    # One call per task keeps a group together, and keeps a bad row from masking the whole batch.
    groups: dict[tuple[str, str | None], list[int]] = {}
    for i, (task, trace) in enumerate(pairs):
        groups.setdefault((task.id, trace.group_id), []).append(i)
    state = SimpleNamespace(global_step=step, max_steps=steps)
    return [
        (Job(_group_call(reward, [pairs[i] for i in own], state), waits, len(own)), own)
        for own in groups.values()
    ]


def _group_call(reward: Reward, pairs: list[Pair], state: Any) -> Reward:
    task = pairs[0][0]
    if not is_trl(reward):
        return partial(reward, task, [trace for _, trace in pairs])
    # TRL hands a plain-text prompt's replies over as text, and a chat's as messages.
    text = task.info.get("prompt") if isinstance(task.info.get("prompt"), str) else None
    replies = [trace.reply if text else trace.messages[trace.start :] for _, trace in pairs]
    columns = {"id": task.id, **{k: v for k, v in task.info.items() if k != "prompt"}}
    keywords: dict[str, Any] = {
        **{name: [value] * len(pairs) for name, value in columns.items()},
        "prompts": [text or copy.deepcopy(task.messages) for _ in pairs],
        "completions": copy.deepcopy(replies),
        "completion_ids": [[t for turn in trace.turns for t in turn.tokens] for _, trace in pairs],
        "trainer_state": state,
        "log_extra": _ignore,
        "log_metric": _ignore,
    }
    parameters = _parameters(reward)
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        keywords = {name: value for name, value in keywords.items() if name in parameters}
    return partial(reward, **keywords)


def _ignore(*_: Any, **__: Any) -> None:
    """Stands in for TRL's logging hooks, whose values have no place in a run folder."""


def grades_of(result: Any, count: int, batched: bool) -> list[Grade]:
    """Read the outcome of one job, which is an exception if the job failed."""
    if isinstance(result, BaseException):
        return [_failed(result)] * count
    if not batched:
        return [_grade(result)]
    if not isinstance(result, Iterable) or isinstance(result, str | Mapping):
        why = f"it returned {result!r:.80}; this form returns a list, one value a reply"
        return [_failed(NoReward(why) if result is None else TypeError(why))] * count
    try:
        values = list(result)
    except Exception as error:  # in a generator
        return [_failed(error)] * count
    if len(values) != count:
        return [
            _failed(ValueError(f"it returned {len(values)} values for {count} replies"))
        ] * count
    return [_grade(value) for value in values]


def _failed(error: BaseException) -> Grade:
    return Grade(None, failure=error, masked=is_masked(error))


def _grade(value: Any) -> Grade:
    given = value if isinstance(value, Mapping) else {"reward": value}
    try:
        parts = {str(name): _number(part) for name, part in given.items()}
    except (TypeError, ValueError, OverflowError) as error:
        return _failed(error.with_traceback(None))
    terms = [parts.pop("reward")] if "reward" in parts else list(parts.values())
    total = sum(term for term in terms if term is not None)
    logged = {name: x if x is not None and math.isfinite(x) else None for name, x in parts.items()}
    if not terms or not math.isfinite(total):
        return Grade(None, logged, ValueError(f"it returned {value!r:.80}"))
    if None in terms:
        return Grade(None, logged, NoReward(f"it returned {value!r:.80}"), masked=True)
    return Grade(total, logged)


def _number(value: Any) -> float | None:
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"it returned {value!r:.80}, which is not a number")
    return None if value is None else float(value)
