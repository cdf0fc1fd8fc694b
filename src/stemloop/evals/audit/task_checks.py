"""Whether tasks are worth training on: kept apart from the test, and within a model's reach."""

from collections.abc import Sequence
from statistics import fmean

from stemloop.records import Json, Task, Trace
from stemloop.rollout.metrics import summarise

SOLVED, MIXED = 0.9, 0.2
ADVICE = {
    "prompt": "the model already passes nearly always: use it with this prompt, or find harder "
    "tasks",
    "rl": "start RL: enough groups hold both right and wrong replies to learn from",
    "sft": "do SFT first: too few groups hold both right and wrong replies for RL to learn from",
}


def overlap(train: Sequence[Task], test: Sequence[Task]) -> Json:
    """The ids of the test tasks whose prompt, or whose cluster, is also trained on."""
    prompts, clusters = set(map(_prompt, train)), set(map(_cluster, train)) - {None}
    return {
        "n": len(test),
        "prompts": [task.id for task in test if _prompt(task) in prompts],
        "clusters": [task.id for task in test if _cluster(task) in clusters],
    }


def _prompt(task: Task) -> str:
    said = [
        " ".join(m["content"].casefold().split()) for m in task.messages if m["role"] != "system"
    ]
    # Where `reset` writes the prompt, the row's fields are the task.
    return ascii([said or task.info, sorted(tool["function"]["name"] for tool in task.tools)])


def _cluster(task: Task) -> str | None:
    """Not a row number that stands in for one, which any two files share."""
    cluster = task.cluster or ""
    return None if cluster.isdigit() and task.id.startswith(f"{cluster}:") else task.cluster


def readiness(groups: Sequence[Sequence[Trace]]) -> Json:
    """GRPO learns from the differences within a group."""
    graded = [own for group in groups if (own := [t for t in group if t.reward is not None])]
    shares = [fmean(trace.passed for trace in group) for group in graded]
    right, wrong = shares.count(1) / len(shares), shares.count(0) / len(shares)
    mixed = fmean(0 < share < 1 for share in shares)
    step = "prompt" if fmean(shares) >= SOLVED else "rl" if mixed >= MIXED else "sft"
    return {
        **summarise([trace for group in groups for trace in group]),
        "groups": len(graded),
        "all_right": right,
        "mixed": mixed,
        "all_wrong": wrong,
        "flat_groups": fmean(len({trace.reward for trace in group}) == 1 for group in graded),
        "next": step,
        "advice": ADVICE[step],
    }
