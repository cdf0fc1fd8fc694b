"""Splitting off held-out tasks, so that no prompt is both trained on and held out."""

import hashlib
import logging
from collections.abc import Sequence

from stemloop.errors import InputError
from stemloop.records import Json, Task

log = logging.getLogger("stemloop")


def _prompt_keys(tasks: Sequence[Task], by_fields: bool) -> list[list[bytes]]:
    """For each task, a hash of each prompt whose reply is trained on. The full prompt is last.

    With `by_fields`, or if all prompts are equal, the row's other fields are hashed too: in "Guess
    my number" they are what makes tasks differ. A task with no prompt gets no hash.
    """
    keys = [_task_keys(task) for task in tasks]
    if by_fields or len({task_keys[-1] for task_keys in keys if task_keys}) == 1:
        for task, task_keys in zip(tasks, keys, strict=True):
            fields = _hash(sorted(task.info.items()))
            task_keys[:] = [key + fields for key in task_keys]
    return keys


def _task_keys(task: Task) -> list[bytes]:
    if all(message["role"] == "system" for message in task.messages):
        return []
    digest = hashlib.sha256(_hash(sorted(tool["function"]["name"] for tool in task.tools)))
    # An SFT conversation includes its replies. They are left out, so that only the prompts count.
    is_sft = task.messages[-1]["role"] == "assistant" and "trained" in task.info
    trained, keys = set(task.info["trained"] if is_sft else ()), []
    for i, message in enumerate(task.messages):
        if i in trained:
            keys.append(digest.digest())
        if not is_sft or message["role"] in ("system", "user"):
            digest.update(_hash(_normalize(message)))
    return keys or [digest.digest()]


def _normalize(message: Json) -> object:
    """A message without its letter case, spacing or tool call ids."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].casefold().split(), calls


def _hash(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()


def _linked_groups(names: Sequence[str], prompts: Sequence[list[bytes]]) -> list[set[str]]:
    """Group the names, joining tasks where one's full prompt occurs in the other."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    groups = DisjointSet(names)
    owners = {keys[-1]: name for name, keys in zip(names, prompts, strict=True) if keys}
    for name, keys in zip(names, prompts, strict=True):
        for key in owners.keys() & keys:
            groups.merge(name, owners[key])
    return sorted(groups.subsets(), key=lambda group: _hash(min(group)))


def split_holdout(
    tasks: Sequence[Task], share: float, by_fields: bool = False, by_prompt: bool = True
) -> tuple[list[Task], list[Task]]:
    """Split tasks into training and held-out ones. The split depends on no seed.

    A cluster is never split, and with `by_prompt` nor are tasks with equal prompts. With
    `by_fields`, for environments with an episode class, tasks differ if any other field does.
    """
    names = [task.cluster or task.id for task in tasks]
    prompts = _prompt_keys(tasks, by_fields) if by_prompt else [[]] * len(tasks)
    groups = _linked_groups(names, prompts)
    wanted = max(round(len(set(names)) * share), 1)
    held: set[str] = set()
    for group in groups:
        if len(held) + len(group) <= wanted:
            held.update(group)
    if not held:
        held = min(groups, key=len)
    if len(held) == len(set(names)):
        raise InputError(
            f"holdout={share} of {len(groups)} different conversations leaves none to train on"
        )
    pairs = list(zip(tasks, names, strict=True))
    return [t for t, name in pairs if name not in held], [t for t, name in pairs if name in held]


def drop_held_out(
    train: Sequence[Task], held_out: Sequence[Task], by_fields: bool = False
) -> list[Task]:
    """The training tasks that repeat no held-out prompt.

    The held-out set stays whole, so that its scores compare with any other run's.
    """
    keys = _prompt_keys([*train, *held_out], by_fields)
    whole = {task_keys[-1] for task_keys in keys[len(train) :] if task_keys}
    any_turn = {key for task_keys in keys[len(train) :] for key in task_keys}
    kept = [
        task
        for task, task_keys in zip(train, keys, strict=False)
        if whole.isdisjoint(task_keys) and any_turn.isdisjoint(task_keys[-1:])
    ]
    if not kept:
        raise InputError(
            "every prompt in data is also in eval_data, which leaves none to train on; give "
            "eval_data other prompts, or use holdout=0.1 in its place"
        )
    if left_out := len(train) - len(kept):
        log.info("left out %d of %d training prompts that are held out", left_out, len(train))
    return kept
