"""Rewards for the format of a reply, which a config can add to any environment by name."""

import re

from stemloop.records import Task, Trace

_PART = r"(?:(?!</?(?:think|answer)>).)*+"
_THINK_ANSWER = re.compile(rf"<think>{_PART}</think><answer>(?!<){_PART}</answer>")


def think_format(task: Task, trace: Trace) -> float:
    """The reply starts with one closed think block, as TRL's `think_format_reward` asks."""
    reply = trace.reply
    return float(reply.rfind("<think>") == 0 and "</think>" in reply)


def think_answer_format(task: Task, trace: Trace) -> float:
    """The reply is a think block and an answer block, with any whitespace."""
    return float(bool(_THINK_ANSWER.fullmatch("".join(trace.reply.split()))))


FORMAT_REWARDS = {"think_format": think_format, "think_answer_format": think_answer_format}
