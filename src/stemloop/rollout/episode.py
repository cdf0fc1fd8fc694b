"""One episode: the assistant replies, the environment answers, and so on until either stops.

An episode works in messages, not tokens. Who writes the assistant's messages is up to a `Respond`
function: a local model, an endpoint, a script, or a stored trace that is replayed.
"""

import copy
import math
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from stemloop.chat.messages import call_message, clean_messages
from stemloop.chat.tool_parsers import ParsedReply
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.envs.failures import is_masked
from stemloop.envs.rewards import parse_grades
from stemloop.envs.tools import format_tool_error, format_tool_result
from stemloop.errors import first_line, unknown
from stemloop.formats.originals import to_originals, to_surrogates
from stemloop.records import Json, Task, Trace, Turn
from stemloop.utils.secrets import scrub
from stemloop.utils.timeouts import CallThread, EventLoop

MAX_TOOL_RESULT = 1_000_000  # characters
BROKEN_CALL = "that tool call can't be read; give a name, and the arguments as a JSON object"
CUT_OFF = Turn((), (), (), "length", 0)  # marks a reply with no token ids as cut off


@dataclass(frozen=True)
class AgentReply:
    """An assistant message and, if a local model sampled it, its tokens."""

    parsed: ParsedReply
    turn: Turn | None = None

    def append_to(self, trace: Trace) -> Trace:
        messages = [*trace.messages, call_message(self.parsed.content, self.parsed.calls)]
        turns = trace.turns + ([self.turn] if self.turn else [])
        return replace(trace, messages=messages, turns=turns)


Limit = Literal["tokens", "turns", "time", "template"]  # what can truncate an episode
# Given the trace so far, returns the next reply, or the limit that leaves no room for one.
Respond = Callable[[Trace], Awaitable[AgentReply | Limit]]
T = TypeVar("T")
Parse = Callable[[Any], T]  # checks and converts what a user's function returned


class EpisodeError(Exception):
    """The episode can't go on, and the model is not at fault. Its trace is masked."""


class EpisodeFailure(EpisodeError):
    """The user's code raised or hung. Once the model has replied, this counts against it."""


class Episode:
    """Plays one task. The user's tools, `reset`, `step` and `score` run in the episode's thread."""

    def __init__(self, env: Env, task: Task, config: EnvConfig, loop: EventLoop) -> None:
        self.env, self.task, self.config = env, task, config
        self.trace = initial_trace(task)
        self._original_task = to_originals(task, task)  # the user's code sees no PII surrogates
        self._thread = new_episode_thread(loop, config)
        self._state: Any = None  # an instance of the environment's episode class
        self._call_count = 0

    async def play(self, respond: Respond) -> Trace:
        """Return the trace, not yet scored."""
        in_play = True
        try:
            await self._reset()
            if limit := await self._converse(respond):
                self.trace = mark_truncated(self.trace, limit)
            in_play = False
            if hasattr(self._state, "score"):
                score = await self._call_method("score", self._trace_copy(), parse_score)
                self.trace.meta["score"] = score
        except EpisodeError as error:
            return mark_error(self.task, self.trace, error, self.config, in_play)
        finally:
            self._thread.close()
        return self.trace

    async def _converse(self, respond: Respond) -> Limit | None:
        """Take turns until the episode ends. Returns the limit that ended it, if one did."""
        for _ in range(self.config.max_turns or self.env.max_turns):
            if isinstance(reply := await respond(self.trace), str):
                return reply
            message = self._append(reply)
            if reply.turn and reply.turn.finish == "length":
                return "tokens"
            if not (answers := await self._answer(message, reply.parsed.broken)):
                return None
            self.trace.messages.extend(to_surrogates(answers, self.task))
            if self._thread.seconds_used > (self.config.episode_timeout or math.inf):
                return "time"
        return "turns"

    def _append(self, reply: AgentReply) -> Json:
        self.trace = reply.append_to(self.trace)
        message, meta = self.trace.messages[-1], self.trace.meta
        for call in message.get("tool_calls", []) if self.env.is_interactive else []:
            call["id"], self._call_count = f"call_{self._call_count}", self._call_count + 1
        if reply.parsed.broken:
            meta["broken_calls"] = meta.get("broken_calls", 0) + reply.parsed.broken
        return message

    async def _answer(self, message: Json, broken_calls: int) -> list[Json]:
        """The environment's next messages: tool results, or whatever `step` returns."""
        calls, answers = message.get("tool_calls", []), list[Json]()
        if not self.env.tools or not (calls or broken_calls):
            return await self._call_method("step", self._trace_copy(), _parse_messages)
        for call in calls:
            text = await self._call_tool(**call["function"])
            answers.append({"role": "tool", "tool_call_id": call["id"], "content": text})
        if broken_calls:
            answers.append({"role": "tool", "content": format_tool_error(BROKEN_CALL)})
        return answers

    async def _call_tool(self, name: str, arguments: Json) -> str:
        offered = [tool["function"]["name"] for tool in self.task.tools]
        if name not in offered:
            return format_tool_error(unknown("tool", name[:100], offered))
        tool = self.env.tools[name]
        try:
            arguments = to_originals(copy.deepcopy(arguments), self.task)
            call = tool.bind(arguments, self._original_task, self._state)
        except ValueError as error:
            return format_tool_error(str(error))
        except Exception as error:  # in one of the user's validators
            raise to_episode_error(f"tool {name!r}", error) from error
        text = await self._call(f"tool {name!r}", call, format_tool_result)
        if len(text) > MAX_TOOL_RESULT:
            return format_tool_error("the result is too long to show")
        return text

    async def _reset(self) -> None:
        if self.env.episode:
            self._state = await self._call("__init__", self.env.episode, lambda state: state)
            task = copy.deepcopy(self._original_task)
            messages = await self._call_method("reset", task, _parse_messages)
            self.trace.messages.extend(to_surrogates(messages, self.task))
            self.trace = replace(self.trace, start=len(self.trace.messages))
        if all(message["role"] == "system" for message in self.trace.messages):
            raise EpisodeError("the row has no prompt, so reset must return one")

    async def _call_method(self, name: str, argument: Any, parse: Parse[T]) -> T:
        if (method := getattr(self._state, name, None)) is None:
            return parse(None)
        return await self._call(name, lambda: method(argument), parse)

    async def _call(self, name: str, function: Callable[[], Any], parse: Parse[T]) -> T:
        call = await self._thread.run(function, self.config.tool_timeout)
        try:
            return parse(call.result())
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise to_episode_error(name, error) from error

    def _trace_copy(self) -> Trace:
        """For the user's code, which must not be able to rewrite the record."""
        messages = copy.deepcopy(self.trace.messages)
        return to_originals(replace(self.trace, messages=messages), self.task)


def new_episode_thread(loop: EventLoop, config: EnvConfig) -> CallThread:
    return CallThread(loop, f"no result within tool_timeout ({config.tool_timeout:g} s)")


def initial_trace(task: Task) -> Trace:
    messages = list(task.messages)
    return Trace(messages, task.tools, task.id, cluster=task.cluster, start=len(messages))


def mark_truncated(trace: Trace, limit: Limit) -> Trace:
    return replace(trace, status="truncated", meta=trace.meta | {"stopped": limit})


def mark_error(
    task: Task, trace: Trace, error: EpisodeError, config: EnvConfig, in_play: bool = True
) -> Trace:
    """Mark the trace as failed or masked.

    An error `in_play` (before scoring) also sets `meta.stopped`: regrading can't mend it.
    """
    replied = any(message["role"] == "assistant" for message in trace.messages[trace.start :])
    failed = replied and isinstance(error, EpisodeFailure)
    trace = replace(trace, status="failed" if failed else "error")
    meta: Json = {"stopped": trace.status} if in_play else {}
    meta["error"] = scrub(to_surrogates(str(error), task), config.env_args)
    return replace(trace, meta=trace.meta | meta)


def to_episode_error(name: str, error: BaseException) -> EpisodeError:
    """Describe an exception from the user's function `name`, with the line of their code."""
    kind = EpisodeError if is_masked(error) else EpisodeFailure
    while isinstance(error, BaseExceptionGroup):  # a group's message names no cause
        error = error.exceptions[0]
    package = Path(__file__).parent.parent
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(package) and "concurrent" not in frame.filename
    ]
    where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return kind(f"{name}{where}: {type(error).__name__}: {first_line(error)}")


def parse_score(value: Any) -> Json:
    """Check what an episode's `score`, or an agent, returned."""
    (grade,) = parse_grades(value, 1)
    if grade.failure:
        raise grade.failure
    return {**grade.parts, "reward": grade.value}


def _parse_messages(value: Any) -> list[Json]:
    if value is None:
        return []
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not isinstance(value, dict | list):
        raise TypeError(f"it returned {value!r:.80}; return text, messages or None")
    messages = clean_messages([value] if isinstance(value, dict) else value) if value else []
    if messages and messages[-1]["role"] == "assistant":
        raise ValueError("its last message is the assistant's, whose turn comes next")
    return messages
