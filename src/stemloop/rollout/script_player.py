"""Episodes played by a script, with no model: for audits, demonstrations and replays."""

import copy
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

from stemloop.chat.message_formats import parse_tool_call
from stemloop.chat.tool_parsers import ParsedReply, parse_any_format, parse_reply
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env, Script
from stemloop.errors import first_line
from stemloop.records import Json, Task, Trace
from stemloop.rollout.episode import Agent, AgentReply, Episode, EpisodeError
from stemloop.rollout.scheduler import Driver, Steps
from stemloop.rollout.scorer import Scorer
from stemloop.utils.timeouts import EventLoop

SCRIPT = "the script"


def play_scripts(
    env: Env, plays: Sequence[tuple[Task, Script]], config: EnvConfig, loop: EventLoop
) -> list[Trace]:
    """Unscored traces. A script that raises gives one with the status `error`."""
    driver = Driver(config.max_episodes)
    try:
        episodes = (Episode(env, t, config, loop).play(_agent(s, t)) for t, s in plays)
        return driver.finish([driver.start(episode) for episode in episodes])
    finally:
        driver.close()


def score_scripts(scorer: Scorer, plays: Sequence[tuple[Task, Script]]) -> list[Trace]:
    traces = play_scripts(scorer.env, plays, scorer.config, scorer.loop)
    return scorer.score([(task, trace) for (task, _), trace in zip(plays, traces, strict=True)])


def _agent(script: Script, task: Task) -> Agent:
    def moves(opened: Task) -> Generator[Any, Any, None]:
        made = script(copy.deepcopy(opened))
        last = (yield from made) if isinstance(made, Generator) else made
        if last is not None:
            yield last
        while True:  # a script that has run out says nothing
            yield ""

    running: Generator[Any, Any, None] | None = None
    seen = 0

    def agent(trace: Trace) -> Steps[AgentReply]:
        nonlocal running, seen
        # The script's task has the whole prompt, with what `reset` added.
        running = running or moves(replace(task, messages=trace.messages))
        heard = "\n".join(message["content"] for message in trace.messages[seen:])
        try:
            parsed = _parsed(running.send(heard if seen else None), trace.tools)
        except Exception as error:
            raise EpisodeError(f"{SCRIPT}: {type(error).__name__}: {first_line(error)}") from error
        seen = len(trace.messages) + 1
        yield from ()
        return AgentReply(parsed)

    return agent


def _parsed(move: Any, tools: list[Json]) -> ParsedReply:
    if isinstance(move, str):
        return parse_reply(move, tools, parse_any_format)
    if isinstance(move, dict) and "role" in move:
        text, calls = move.get("content") or "", move.get("tool_calls")
        return ParsedReply(text, _parsed(calls, tools).calls) if calls else _parsed(text, tools)
    calls = move if isinstance(move, list) else [move]
    return ParsedReply("", [parse_tool_call(call)["function"] for call in calls])
