"""From the name of an environment to the environment, and from a file to its tasks."""

import hashlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from stemloop.config.common import EnvConfig
from stemloop.envs.base import Env, is_episode, row_id
from stemloop.envs.maths import Maths
from stemloop.envs.mcq import Mcq
from stemloop.envs.retail.env import Retail
from stemloop.envs.rewards import check_signature, is_reward
from stemloop.envs.toolcall import ToolCall
from stemloop.envs.triage import Triage
from stemloop.errors import InputError, first_line, unknown
from stemloop.records import Json, Task, Trace
from stemloop.store.rows import read_rows

BUILT_IN: dict[str, type[Env]] = {
    "mcq": Mcq,
    "toolcall": ToolCall,
    "math": Maths,
    "triage": Triage,
    "retail": Retail,
}


def load_env(config: EnvConfig, given: Any = None, agent: Any = None) -> Env:
    """`given` is an Env or a function passed from Python, which takes the place of `config.env`.

    `agent` is the user's own, as a function or as file.py:name.
    """
    modules: dict[Path, Any] = {}
    name = config.env
    if given is None and name is not None:
        if ":" not in name and not name.endswith(".py") and name not in BUILT_IN:
            raise InputError(f"{unknown('environment', name, BUILT_IN)} (yours is file.py:name)")
        given = BUILT_IN.get(name) or _import(name, modules)
    if given is None and agent is None and not any(".py:" in key for key in config.rewards):
        if getattr(config, "teacher", None) and not config.rewards and not config.env_args:
            return Env(threshold=math.inf)  # the teacher is the only signal
        raise InputError(f"env is required: pass --env ({', '.join(BUILT_IN)} or file.py:name)")
    env = Env() if given is None else _build(given, str(name), config.env_args)
    if agent is not None:
        if given is None and config.env_args:
            raise InputError("--env-arg is for an environment; an agent takes (task, base_url)")
        env = _played_by(_import(agent, modules) if isinstance(agent, str) else agent, env)
    short = {key: key.rpartition(":")[2] if ".py:" in key else key for key in config.rewards}
    added = [(short[key], _import(key, modules)) for key in config.rewards if ".py:" in key]
    env = env._extended(added, {short[key]: weight for key, weight in config.rewards.items()})
    if not any(env.weights.values()):
        raise InputError("no reward has a weight other than 0, so there is nothing to go by")
    for label, reward in env.rewards.items():
        check_signature(label, reward)
    return env


def _played_by(agent: Any, env: Env) -> Env:
    """The environment gives the tasks, and its rewards are added to the agent's."""
    try:
        inspect.signature(agent).bind(None, None)
    except (TypeError, ValueError) as error:
        raise InputError("the agent must be a function that takes (task, base_url)") from error
    if env._interactive:
        raise InputError(
            "an agent runs its own tools and turns, so its env may give only tasks and rewards"
        )
    env = env._extended([("agent", partial(_returned, agent))], {})
    env._agent = agent
    return env


def _returned(agent: Any, task: Task, trace: Trace) -> Any:
    """Bound to the agent, so that a grader's fingerprint covers the code that gave the score."""
    return trace.meta["score"]


def _build(thing: Any, name: str, args: Json) -> Env:
    if is_episode(thing):
        _bind(thing, name, args)
        return Env(episode=partial(thing, **args))
    if isinstance(thing, Env) or (callable(thing) and is_reward(thing, args)):
        if args:
            raise InputError(f"{name} takes no --env-arg; only a function that returns an Env can")
        return thing if isinstance(thing, Env) else Env(rewards=[thing])
    if not callable(thing):
        raise InputError(f"{name} must be an Env, a function that returns one, or a reward")
    env = _call_factory(thing, name, args)
    if not isinstance(env, Env):
        raise InputError(f"{name} must return an Env, or be a reward that takes (task, trace)")
    return env


def _bind(factory: Callable[..., Any], name: str, args: Json) -> None:
    signature = inspect.signature(factory)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        for key in args.keys() - signature.parameters.keys():
            raise InputError(f"{name}: {unknown('--env-arg', key, signature.parameters)}")
    try:
        signature.bind(**args)
    except TypeError as error:
        raise InputError(
            f"{name}: {error}. Pass it with --env-arg or, for a reward, take (task, trace)"
        ) from error


def _call_factory(factory: Callable[..., Any], name: str, args: Json) -> Any:
    _bind(factory, name, args)
    try:
        return factory(**args)
    except InputError:
        raise
    except Exception as error:
        raise _users_fault(Path(name.rpartition(":")[0] or name), error) from error


def _import(spec: str, modules: dict[Path, Any]) -> Any:
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser()
    if path.suffix != ".py" or not name:
        raise InputError(f"{spec!r} should have the form file.py:name")
    if not path.is_file():
        raise InputError(f"{file}: no such file")
    if path.resolve() not in modules:
        modules[path.resolve()] = _run_file(path)
    found = vars(modules[path.resolve()])
    if name not in found:
        raise InputError(f"{file}: {unknown('name', name, [n for n in found if n[0] != '_'])}")
    return found[name]


def _run_file(path: Path) -> Any:
    name = f"stemloop_env_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that the file can import its neighbours
    try:
        # From source each time: cached bytecode misses an edit made within the same second.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise _users_fault(path, error) from error
    return module


def _users_fault(path: Path, error: Exception) -> InputError:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    line = error.lineno if isinstance(error, SyntaxError) else lines[-1] if lines else None
    where = f"{path}, line {line}" if line else path
    return InputError(f"{where}: {type(error).__name__}: {first_line(error)}")


def read_tasks(env: Env, source: str) -> list[Task]:
    rows = read_rows(source)
    first: dict[str, str] = {}
    for row in rows:
        if (earlier := first.setdefault(row_id(row), row.where)) != row.where:
            raise InputError(f"{row.where}: the id {row_id(row)!r} is also used at {earlier}")
    tasks = env._tasks(rows)
    if not tasks:
        raise InputError(f"{source}: no row gives a task; no conversation has a readable tool call")
    return tasks


def split_off(tasks: Sequence[Task], share: float) -> tuple[list[Task], list[Task]]:
    """Train and held-out tasks. A cluster stays whole, and no seed changes the split."""
    keys = [task.cluster or task.id for task in tasks]
    ranked = sorted(set(keys), key=lambda key: hashlib.sha256(ascii(key).encode()).digest())
    held = set(ranked[: max(round(len(ranked) * share), 1)])
    if len(held) == len(ranked):
        raise InputError(f"holdout={share} of {len(ranked)} conversations leaves none to train on")
    pairs = list(zip(tasks, keys, strict=True))
    return [t for t, key in pairs if key not in held], [t for t, key in pairs if key in held]
