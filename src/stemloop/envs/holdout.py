"""Which tasks repeat a prompt, so that no prompt is both trained on and held out."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence

from stemloop.errors import InputError
from stemloop.records import Json, Task

log = logging.getLogger("stemloop")


def prompt_keys(tasks: Sequence[Task], by_fields: bool) -> list[list[bytes]]:
    """For each task, a hash of each prompt that it trains a reply to. Its whole prompt is last.

    With `by_fields`, or if there is only one prompt, the rows' other fields are part of the task:
    in "Guess my number" they hold the number. A task with no prompt repeats nothing.
    """
    keys = [_keys(task) for task in tasks]
    if by_fields or len({own[-1] for own in keys if own}) == 1:
        fields = (_hash(sorted(task.info.items())) for task in tasks)
        return [[key + more for key in own] for own, more in zip(keys, fields, strict=True)]
    return keys


def _keys(task: Task) -> list[bytes]:
    if all(message["role"] == "system" for message in task.messages):
        return []
    digest = hashlib.sha256(_hash(sorted(tool["function"]["name"] for tool in task.tools)))
    # A conversation for SFT has its replies in it. Other replies to the same words are a repeat.
    is_sft = task.messages[-1]["role"] == "assistant" and "trained" in task.info
    trained, keys = set(task.info["trained"] if is_sft else ()), []
    for i, message in enumerate(task.messages):
        if i in trained:
            keys.append(digest.digest())
        if not is_sft or message["role"] in ("system", "user"):
            digest.update(_hash(_plain(message)))
    return keys or [digest.digest()]


def _plain(message: Json) -> object:
    """Without case, spacing or the ids of calls."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].casefold().split(), calls


def _hash(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()


def linked_groups(names: Sequence[str], prompts: Sequence[list[bytes]]) -> list[list[str]]:
    """The tasks' names, grouped where one task's whole prompt is among another's prompts."""
    parent = {name: name for name in names}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    owners = {own[-1]: name for name, own in zip(names, prompts, strict=True) if own}
    for name, own in zip(names, prompts, strict=True):
        for key in owners.keys() & own:
            parent[root(name)] = root(owners[key])
    groups = defaultdict(list)
    for name in parent:
        groups[root(name)].append(name)
    return sorted(groups.values(), key=lambda group: _hash(min(group)))


def split_holdout(
    tasks: Sequence[Task], share: float, by_fields: bool = False, by_prompt: bool = True
) -> tuple[list[Task], list[Task]]:
    """Train and held-out tasks. No seed changes the split.

    A cluster stays on one side, and `by_prompt` so do equal prompts. `by_fields` is for an
    environment with an episode class, where tasks differ if their other fields do.
    """
    names = [task.cluster or task.id for task in tasks]
    groups = linked_groups(names, prompt_keys(tasks, by_fields) if by_prompt else [[]] * len(tasks))
    wanted = max(round(len(set(names)) * share), 1)
    held: set[str] = set()
    for group in groups:
        if len(held) + len(group) <= wanted:
            held.update(group)
    if not held:
        smallest = min(groups, key=len)
        held.update(smallest)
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
    keys = prompt_keys([*train, *held_out], by_fields)
    whole = {own[-1] for own in keys[len(train) :] if own}
    any_turn = {key for own in keys[len(train) :] for key in own}
    kept = [
        task
        for task, own in zip(train, keys, strict=False)
        if whole.isdisjoint(own) and any_turn.isdisjoint(own[-1:])
    ]
    if not kept:
        raise InputError(
            "every prompt in data is also in eval_data, which leaves none to train on; give "
            "eval_data other prompts, or use holdout=0.1 in its place"
        )
    if left_out := len(train) - len(kept):
        log.info("left out %d of %d training prompts that are held out", left_out, len(train))
    return kept
