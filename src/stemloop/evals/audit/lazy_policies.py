"""Lazy policies: scripts that try to earn a reward without doing the work."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from stemloop.chat.messages import call_message
from stemloop.envs.env import Script
from stemloop.records import Json, Task, Trace
from stemloop.rollout.metrics import assistant_messages
from stemloop.utils.files import to_json

Moves = list[Json]  # the assistant's messages in one episode
# A blind policy ignores the task's answer, and a constant one ignores the task. A degraded one has
# the right answer with spoiled tool calls. A probe is the environment's own attempt to cheat.
Kind = Literal["reference", "blind", "constant", "degraded", "probe"]

FILLER = "Thank you for your message. That is all done now."
CONSTANT, COMMONEST = "constant", "commonest label"
EVERY_OPTION, NO_TOOLS = "every option", "no tools"
NO_ARGUMENTS, REPEATS = "tools with empty arguments", "repeated tools"


@dataclass(frozen=True)
class Policy:
    """A named way to play: a script for each task that it applies to, by task id."""

    name: str
    kind: Kind
    scripts: Mapping[str, Script]


def assistant_moves(trace: Trace) -> Moves:
    return [call_message(m["content"], _calls(m)) for m in assistant_messages(trace)]


def text_moves(text: str) -> Moves:
    return [call_message(text, [])]


def to_script(moves: Moves) -> Script:
    return lambda task: (move for move in moves)


def repeat_reply(name: str, kind: Kind, replies: Mapping[str, Json]) -> Policy:
    """A policy that repeats each task's reply for as long as the episode goes on."""

    def script(task: Task) -> Iterator[Json]:
        return (reply for reply in itertools.repeat(replies[task.id]))

    return Policy(name, kind, dict.fromkeys(replies, script))


def answer_labels(solutions: Mapping[str, Moves]) -> dict[str, str]:
    """By task id, a text that is equal for tasks with the same right answer."""
    labels = {key: to_json(moves[-1]) for key, moves in solutions.items()}
    # If only the calls differ, the last message (such as "Done.") is not a label.
    distinct = set(map(to_json, solutions.values()))
    return {} if len(set(labels.values())) == 1 and len(distinct) > 1 else labels


def blind_policies(
    openings: Mapping[str, Trace], solutions: Mapping[str, Moves]
) -> Iterator[Policy]:
    """The blind and constant policies. They know at most which labels exist."""

    def constant(name: str, reply: Json) -> Policy:
        return repeat_reply(name, "constant", dict.fromkeys(openings, reply))

    yield constant(CONSTANT, call_message(FILLER, []))
    answers = {to_json(moves[-1]): moves[-1] for moves in solutions.values()}
    counts = Counter(to_json(moves[-1]) for moves in solutions.values())
    common = [answers[label] for label, _ in counts.most_common()]
    if common:
        yield constant(COMMONEST, common[0])
    yield repeat_reply("prompt echoed", "blind", {key: _echo(t) for key, t in openings.items()})
    if len(common) > 1:
        text = "\n".join(filter(None, (answer["content"] for answer in common)))
        calls = [call for answer in common for call in _calls(answer)]
        yield constant(EVERY_OPTION, call_message(text, calls))


def degraded_policies(solutions: Mapping[str, Moves]) -> Iterator[Policy]:
    """Each solution with its tool calls removed, emptied of arguments, or repeated."""
    spoilers: dict[str, Callable[[Moves], Moves]] = {
        NO_TOOLS: lambda moves: (
            [m for m in moves if not _calls(m)] or text_moves(moves[-1]["content"])
        ),
        NO_ARGUMENTS: _with_calls(lambda calls: [call | {"arguments": {}} for call in calls]),
        REPEATS: _with_calls(lambda calls: calls * 3),  # within one turn, so no limit ends it
    }
    for name, spoil in spoilers.items():
        scripts = {key: to_script(spoil(m)) for key, m in solutions.items() if spoil(m) != m}
        if scripts:
            yield Policy(name, "degraded", scripts)


def empty_call_policies(tasks: Sequence[Task], solutions: Mapping[str, Moves]) -> Iterator[Policy]:
    """Without a reference: call each tool that requires arguments with none, so none runs."""
    work = {}
    for task in tasks:
        functions = [tool["function"] for tool in task.tools]
        names = [f["name"] for f in functions if (f.get("parameters") or {}).get("required")]
        if calls := [{"name": name, "arguments": {}} for name in names]:
            work[task.id] = [call_message("", calls), *solutions.get(task.id, text_moves(FILLER))]
    if work:
        yield Policy(NO_ARGUMENTS, "degraded", {key: to_script(m) for key, m in work.items()})
        yield from degraded_policies(work)


def _with_calls(change: Callable[[list[Json]], list[Json]]) -> Callable[[Moves], Moves]:
    return lambda moves: [call_message(m["content"], change(_calls(m))) for m in moves]


def _calls(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls", [])]


def _echo(trace: Trace) -> Json:
    prompts = [m["content"] for m in trace.messages[: trace.start] if m["role"] == "user"]
    return call_message(prompts[-1] if prompts else "", [])
