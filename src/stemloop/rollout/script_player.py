"""Episodes played by a script in place of a model, for audits and demonstrations."""

import copy
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from stemloop.chat.message_formats import parse_tool_call
from stemloop.chat.tool_parsers import ParsedReply, parse_any_format, parse_reply
from stemloop.envs.env import Script
from stemloop.errors import first_line
from stemloop.records import Json, Task, Trace
from stemloop.rollout.env_runner import EnvRunner
from stemloop.rollout.episode import AgentReply, EpisodeError
from stemloop.rollout.scheduler import EpisodeContext, play_all
from stemloop.rollout.scorer import Scorer

SCRIPT = "the script"  # how the error of a script that raised begins


def play_scripts(runner: EnvRunner, scripts: Sequence[tuple[Task, Script]]) -> list[Trace]:
    """Return unscored traces. A script that raises gives one with the status `error`."""
    plays = (partial(_play, runner, task, script) for task, script in scripts)
    return play_all(plays, runner.config.max_episodes)


def score_scripts(scorer: Scorer, scripts: Sequence[tuple[Task, Script]]) -> list[Trace]:
    traces = play_scripts(scorer.runner, scripts)
    return scorer.score([(task, trace) for (task, _), trace in zip(scripts, traces, strict=True)])


async def _play(runner: EnvRunner, task: Task, script: Script, context: EpisodeContext) -> Trace:
    moves: Generator[Any, Any, None] | None = None
    seen = 0  # how many of the trace's messages the script knows

    def next_reply(trace: Trace) -> AgentReply:
        nonlocal moves, seen
        # The script's task has the whole prompt, including what `reset` added.
        moves = moves or _run_script(script, replace(task, messages=trace.messages))
        answer = "\n".join(message["content"] for message in trace.messages[seen:])
        try:
            parsed = _parse_move(moves.send(answer if seen else None), trace.tools)
        except Exception as error:
            raise EpisodeError(f"{SCRIPT}: {type(error).__name__}: {first_line(error)}") from error
        seen = len(trace.messages) + 1
        return AgentReply(parsed)

    return await runner.play(task, lambda trace: context.call(partial(next_reply, trace)))


def _run_script(script: Script, task: Task) -> Generator[Any, Any, None]:
    """Yield what the script yields, then what it returns, then empty replies."""
    result = script(copy.deepcopy(task))
    last = (yield from result) if isinstance(result, Generator) else result
    if last is not None:
        yield last
    while True:
        yield ""


def _parse_move(move: Any, tools: list[Json]) -> ParsedReply:
    """A script may give text, a message, a tool call, or a list of calls."""
    if isinstance(move, str):
        return parse_reply(move, tools, parse_any_format)
    if isinstance(move, dict) and "role" in move:
        text, calls = move.get("content") or "", move.get("tool_calls")
        if calls:
            return ParsedReply(text, _parse_move(calls, tools).calls)
        return _parse_move(text, tools)
    calls = move if isinstance(move, list) else [move]
    return ParsedReply("", [parse_tool_call(call)["function"] for call in calls])
