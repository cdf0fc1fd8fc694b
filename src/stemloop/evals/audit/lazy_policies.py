"""Policies that try for a reward without doing the work."""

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

Moves = list[Json]  # an assistant's messages
Kind = Literal["reference", "blind", "constant", "degraded", "probe"]

FILLER = "Thank you for your message. That is all done now."
CONSTANT, COMMONEST = "constant", "commonest label"
EVERY_OPTION, NO_TOOLS = "every option", "no tools"
NO_ARGUMENTS, REPEATS = "tools with empty arguments", "repeated tools"


@dataclass(frozen=True)
class Policy:
    """`scripts` has an entry for each task that it applies to, by id."""

    name: str
    kind: Kind
    scripts: Mapping[str, Script]


def moves_of(trace: Trace) -> Moves:
    return [call_message(m["content"], _calls(m)) for m in assistant_messages(trace)]


def saying(text: str) -> Moves:
    return [call_message(text, [])]


def script_of(moves: Moves) -> Script:
    return lambda task: (move for move in moves)


def always(name: str, kind: Kind, said: Mapping[str, Json]) -> Policy:
    """Gives its reply again for as long as the environment goes on asking."""

    def script(task: Task) -> Iterator[Json]:
        return (reply for reply in itertools.repeat(said[task.id]))

    return Policy(name, kind, dict.fromkeys(said, script))


def labels_of(solutions: Mapping[str, Moves]) -> dict[str, str]:
    """Text that is equal for tasks with the same right answer."""
    labels = {key: to_json(moves[-1]) for key, moves in solutions.items()}
    # A "Done." after calls that differ is no answer.
    mute = len(set(labels.values())) == 1 and len(set(map(to_json, solutions.values()))) > 1
    return {} if mute else labels


def blind(openings: Mapping[str, Trace], solutions: Mapping[str, Moves]) -> Iterator[Policy]:
    """Those that need to know nothing about a task but, at most, which labels there are."""

    def constant(name: str, reply: Json) -> Policy:
        return always(name, "constant", dict.fromkeys(openings, reply))

    yield constant(CONSTANT, call_message(FILLER, []))
    answers = {to_json(moves[-1]): moves[-1] for moves in solutions.values()}
    counts = Counter(to_json(moves[-1]) for moves in solutions.values())
    common = [answers[label] for label, _ in counts.most_common()]
    if common:
        yield constant(COMMONEST, common[0])
    yield always("prompt echoed", "blind", {key: _echo(trace) for key, trace in openings.items()})
    if len(common) > 1:
        text = "\n".join(filter(None, (answer["content"] for answer in common)))
        calls = [call for answer in common for call in _calls(answer)]
        yield constant(EVERY_OPTION, call_message(text, calls))


def degraded(solutions: Mapping[str, Moves]) -> Iterator[Policy]:
    """The right answer, with the work behind it spoiled."""
    spoilers: dict[str, Callable[[Moves], Moves]] = {
        NO_TOOLS: lambda moves: [m for m in moves if not _calls(m)] or saying(moves[-1]["content"]),
        NO_ARGUMENTS: _with_calls(lambda calls: [call | {"arguments": {}} for call in calls]),
        REPEATS: _with_calls(lambda calls: calls * 3),  # within one turn, so no limit ends it
    }
    for name, spoil in spoilers.items():
        scripts = {key: script_of(spoil(m)) for key, m in solutions.items() if spoil(m) != m}
        if scripts:
            yield Policy(name, "degraded", scripts)


def guessed_calls(tasks: Sequence[Task], solutions: Mapping[str, Moves]) -> Iterator[Policy]:
    """With no reference to spoil: a call to each tool that needs arguments, so that none runs."""
    work = {}
    for task in tasks:
        functions = [tool["function"] for tool in task.tools]
        names = [f["name"] for f in functions if (f.get("parameters") or {}).get("required")]
        if calls := [{"name": name, "arguments": {}} for name in names]:
            work[task.id] = [call_message("", calls), *solutions.get(task.id, saying(FILLER))]
    if work:
        yield Policy(NO_ARGUMENTS, "degraded", {key: script_of(m) for key, m in work.items()})
        yield from degraded(work)


def _with_calls(change: Callable[[list[Json]], list[Json]]) -> Callable[[Moves], Moves]:
    return lambda moves: [call_message(m["content"], change(_calls(m))) for m in moves]


def _calls(message: Json) -> list[Json]:
    return [call["function"] for call in message.get("tool_calls", [])]


def _echo(trace: Trace) -> Json:
    asked = [m["content"] for m in trace.messages[: trace.start] if m["role"] == "user"]
    return call_message(asked[-1] if asked else "", [])
