"""Calling a reward function in Stemloop's, TRL's or verl's form, and checking what it returns."""

import copy
import inspect
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

from stemloop.envs import verl
from stemloop.envs.env import Reward
from stemloop.envs.failures import is_masked
from stemloop.errors import InputError, RetryableError, first_line
from stemloop.records import Task, Trace
from stemloop.utils.timeouts import RewardCall

Pair = tuple[Task, Trace]
FORMS = (
    "(task, trace), or TRL's (completions, **kwargs), or verl's "
    "(data_source, solution_str, ground_truth, extra_info)"
)
# A first parameter with such a name expects text, and would be given a Task.
TEXT_NAME = re.compile(
    "prompt|completion|response|reply|output|predict|pred$|solution|generat|answer|text"
)


@dataclass(frozen=True)
class Grade:
    """One reward's result for one trace: a value and its logged parts, or the error it raised."""

    value: float | None
    parts: dict[str, float | None] = field(default_factory=dict)
    failure: BaseException | None = None
    masked: bool = False  # the failure is not the model's


class NoReward(RetryableError):
    """A reward returned None, which masks the episode."""


def is_trl(reward: Reward) -> bool:
    return not {"completions", "prompts", "completion_ids"}.isdisjoint(_parameters(reward))


def is_verl(reward: Reward) -> bool:
    return not is_trl(reward) and verl.is_verl(_parameters(reward))


def is_batched(reward: Reward) -> bool:
    """Whether it grades a group in one call: TRL's form, verl's batch form, or (task, traces)."""
    parameters = _parameters(reward)
    return is_trl(reward) or verl.is_batch(parameters) or "traces" in parameters


def is_reward(function: Reward, env_args: Mapping[str, Any]) -> bool:
    """Whether the function is a reward, rather than one that builds an environment."""
    required = [
        name
        for name, p in _parameters(function).items()
        if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    is_native = len(required) == 2 and env_args.keys().isdisjoint(required)
    return is_native or is_trl(function) or is_verl(function)


def check_signature(name: str, reward: Reward) -> None:
    if is_trl(reward):
        return
    try:
        signature = inspect.signature(reward)
        if is_verl(reward):
            signature.bind(**verl.keyword_map(signature.parameters))
        elif _expects_text([signature.parameters[key] for key in signature.bind(0, 0).arguments]):
            raise TypeError("it seems to expect text")
    except (TypeError, ValueError) as error:
        raise InputError(f"the reward {name!r} must take {FORMS}: {first_line(error)}") from error


def _expects_text(parameters: Sequence[inspect.Parameter]) -> bool:
    """Whether a reward seems to take strings. Given a Task, it might silently score all alike."""
    first, last = parameters[0], parameters[-1]
    if any(p.annotation in (str, "str") for p in parameters):
        return True
    is_native = last.name.startswith("trace") or first.annotation in (Task, "Task", "sl.Task")
    return not is_native and bool(TEXT_NAME.match(first.name.lstrip("_").removeprefix("model_")))


def _parameters(function: Reward) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def make_reward_jobs(
    reward: Reward, pairs: Sequence[Pair], step: int, steps: int
) -> list[tuple[RewardCall, list[int]]]:
    """The calls that grade these pairs, each with the indexes of the pairs that it covers."""
    is_async = any(map(inspect.iscoroutinefunction, (reward, type(reward).__call__)))
    if not is_batched(reward):
        call = partial(_call_verl, reward) if is_verl(reward) else reward
        return [(RewardCall(partial(call, *pair), is_async), [i]) for i, pair in enumerate(pairs)]
    # One call per task keeps a group together, and keeps a bad row from masking the whole batch.
    groups: dict[tuple[str, str | None], list[int]] = {}
    for i, (task, trace) in enumerate(pairs):
        groups.setdefault((task.id, trace.group_id), []).append(i)
    state = SimpleNamespace(global_step=step, max_steps=steps)
    jobs = []
    for indexes in groups.values():
        call = _group_call(reward, [pairs[i] for i in indexes], state)
        jobs.append((RewardCall(call, is_async, len(indexes)), indexes))
    return jobs


def _call_verl(reward: Reward, task: Task, *traces: Trace) -> Any:
    return reward(**verl.make_keywords(_parameters(reward), task, traces))


def _group_call(reward: Reward, pairs: list[Pair], state: Any) -> Reward:
    task = pairs[0][0]
    if is_verl(reward):
        return partial(_call_verl, reward, task, *(trace for _, trace in pairs))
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


def parse_grades(result: Any, count: int, reward: Reward | None = None) -> list[Grade]:
    """Turn one call's result, or the exception that it raised, into `count` grades."""
    if isinstance(result, BaseException):
        return [_failed_grade(result)] * count
    from_verl = reward is not None and is_verl(reward)
    if reward is None or not is_batched(reward):
        return [_parse_grade(result, from_verl)]
    if not isinstance(result, Iterable) or isinstance(result, str | Mapping):
        problem = f"it returned {result!r:.80}; this form returns a list, one value a reply"
        return [_failed_grade(NoReward(problem) if result is None else TypeError(problem))] * count
    try:
        values = list(result)
    except Exception as error:  # in a generator
        return [_failed_grade(error)] * count
    if len(values) != count:
        return [
            _failed_grade(ValueError(f"it returned {len(values)} values for {count} replies"))
        ] * count
    return [_parse_grade(value, from_verl) for value in values]


def _failed_grade(error: BaseException) -> Grade:
    return Grade(None, failure=error, masked=is_masked(error))


def _parse_grade(value: Any, from_verl: bool) -> Grade:
    try:
        given = verl.parse_result(value) if from_verl else value
        given = given if isinstance(given, Mapping) else {"reward": given}
        parts = {str(name): _to_float(part) for name, part in given.items()}
    except (TypeError, ValueError, OverflowError) as error:
        return _failed_grade(error.with_traceback(None))
    terms = [parts.pop("reward")] if "reward" in parts else list(parts.values())
    total = sum(term for term in terms if term is not None)
    logged = {name: x if x is not None and math.isfinite(x) else None for name, x in parts.items()}
    if not terms or not math.isfinite(total):
        return Grade(None, logged, ValueError(f"it returned {value!r:.80}"))
    if None in terms:
        return Grade(None, logged, NoReward(f"it returned {value!r:.80}"), masked=True)
    return Grade(total, logged)


def _to_float(value: Any) -> float | None:
    if value is not None and not hasattr(value, "__float__"):
        raise TypeError(f"it returned {value!r:.80}, which is not a number")
    return None if value is None else float(value)
