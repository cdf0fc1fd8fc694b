"""One conversation between an agent and an environment, in messages."""

import copy
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
from stemloop.rollout.scheduler import Steps, Worker
from stemloop.utils.secrets import scrub
from stemloop.utils.timeouts import EventLoop

MAX_REPLY = 1_000_000  # characters from a tool
BROKEN = "that tool call can't be read; give a name, and the arguments as a JSON object"


@dataclass(frozen=True)
class AgentReply:
    """An agent's message and, from a model, its tokens."""

    parsed: ParsedReply
    turn: Turn | None = None

    def added_to(self, trace: Trace) -> Trace:
        messages = [*trace.messages, call_message(self.parsed.content, self.parsed.calls)]
        return replace(
            trace, messages=messages, turns=trace.turns + ([self.turn] if self.turn else [])
        )


# Given the conversation so far, it speaks, or names the limit that stops it.
Agent = Callable[[Trace], Steps[AgentReply | str]]
Reader = Callable[[Any], Any]  # checks and converts what a user's function returned


class EpisodeError(Exception):
    """An episode can't go on, through no choice of the model's, so it is masked."""


class EpisodeFailure(EpisodeError):
    """The user's code raised or hung. Once the model has spoken, that counts against it."""


def opening(task: Task) -> Trace:
    """The trace before anything has been said."""
    messages = list(task.messages)
    return Trace(messages, task.tools, task.id, cluster=task.cluster, start=len(messages))


def crashed(trace: Trace, crash: EpisodeError, config: EnvConfig, *, in_play: bool = True) -> Trace:
    """`meta.stopped` marks a crash in play, which grading the trace again can't mend."""
    spoke = any(message["role"] == "assistant" for message in trace.messages[trace.start :])
    trace = replace(
        trace, status="failed" if spoke and isinstance(crash, EpisodeFailure) else "error"
    )
    meta = {"stopped": trace.status} if in_play else {}
    return replace(trace, meta=trace.meta | meta | {"error": scrub(str(crash), config.env_args)})


class Episode:
    def __init__(self, env: Env, task: Task, config: EnvConfig, loop: EventLoop) -> None:
        self.env, self.task, self.config = env, task, config
        self.trace = opening(task)
        self._real_task = to_originals(task, task)  # the user's code sees no stand-ins
        self._worker = Worker(loop, config.tool_timeout)
        self._state: Any = None
        self._calls = 0

    def play(self, agent: Agent) -> Steps[Trace]:
        """The trace, not yet scored."""
        in_play = True
        try:
            yield from self._reset()
            if limit := (yield from self._converse(agent)):
                self._note(stopped=limit)
                self.trace = replace(self.trace, status="truncated")
            in_play = False
            yield from self._score()
        except EpisodeError as crash:
            crash.args = (to_surrogates(str(crash), self.task),)
            self.trace = crashed(self.trace, crash, self.config, in_play=in_play)
        finally:
            self._worker.close()
        return self.trace

    def _converse(self, agent: Agent) -> Steps[str | None]:
        """The limit that ended the episode, if one did."""
        for _ in range(self.config.max_turns or self.env.max_turns):
            if isinstance(said := (yield from agent(self.trace)), str):
                return said
            message = self._add(said)
            if said.turn and said.turn.finish == "length":
                return "tokens"
            if not (replies := (yield from self._answer(message, said.parsed.broken))):
                return None
            self.trace.messages.extend(to_surrogates(replies, self.task))
            if self._worker.spent > (self.config.episode_timeout or float("inf")):
                return "time"
        return "turns"

    def _add(self, said: AgentReply) -> Json:
        self.trace = said.added_to(self.trace)
        message = self.trace.messages[-1]
        for call in message.get("tool_calls", []) if self.env.is_interactive else []:
            call["id"], self._calls = f"call_{self._calls}", self._calls + 1
        if said.parsed.broken:
            self._note(broken_calls=self.trace.meta.get("broken_calls", 0) + said.parsed.broken)
        return message

    def _answer(self, message: Json, broken: int) -> Steps[list[Json]]:
        calls = message.get("tool_calls", [])
        if not self.env.tools or not (calls or broken):
            said: list[Json] = yield from self._method("step", self._seen(), read=_messages)
            return said
        replies = []
        for call in calls:
            text = yield from self._run_tool(**call["function"])
            replies.append({"role": "tool", "tool_call_id": call["id"], "content": text})
        return replies + [{"role": "tool", "content": format_tool_error(BROKEN)}] * bool(broken)

    def _run_tool(self, name: str, arguments: Json) -> Steps[str]:
        offered = [tool["function"]["name"] for tool in self.task.tools]
        if name not in offered:
            return format_tool_error(unknown("tool", name[:100], offered))
        tool = self.env.tools[name]
        try:
            call = tool.bind(
                to_originals(copy.deepcopy(arguments), self.task), self._real_task, self._state
            )
        except ValueError as error:
            return format_tool_error(str(error))
        except Exception as error:  # in a validator of the user's
            raise crash_in(f"tool {name!r}", error) from error
        text: str = yield from self._guarded(f"tool {name!r}", call, format_tool_result)
        return (
            text if len(text) <= MAX_REPLY else format_tool_error("the result is too long to show")
        )

    def _reset(self) -> Steps[None]:
        if self.env.episode:
            self._state = yield from self._guarded("__init__", self.env.episode, lambda made: made)
            opening = yield from self._method(
                "reset", copy.deepcopy(self._real_task), read=_messages
            )
            self.trace.messages.extend(to_surrogates(opening, self.task))
            self.trace = replace(self.trace, start=len(self.trace.messages))
        if all(message["role"] == "system" for message in self.trace.messages):
            raise EpisodeError("the row has no prompt, so reset must return one")

    def _score(self) -> Steps[None]:
        if hasattr(self._state, "score"):
            self._note(score=(yield from self._method("score", self._seen(), read=own_grade)))

    def _method(self, name: str, argument: Any, read: Reader) -> Steps[Any]:
        if (method := getattr(self._state, name, None)) is None:
            return read(None)
        return (yield from self._guarded(name, lambda: method(argument), read))

    def _guarded(self, what: str, call: Callable[[], Any], read: Reader) -> Steps[Any]:
        try:
            return read((yield from self._worker.run(call)))
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise crash_in(what, error) from error

    def _seen(self) -> Trace:
        """For users' code, which must not be able to rewrite the record."""
        return to_originals(
            replace(self.trace, messages=copy.deepcopy(self.trace.messages)), self.task
        )

    def _note(self, **meta: Any) -> None:
        self.trace.meta.update(meta)


def _messages(value: Any) -> list[Json]:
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


def own_grade(value: Any) -> Json:
    (grade,) = parse_grades(value, 1)
    if grade.failure:
        raise grade.failure
    return {**grade.parts, "reward": grade.value}


def crash_in(what: str, error: BaseException) -> EpisodeError:
    kind = EpisodeError if is_masked(error) else EpisodeFailure
    while isinstance(error, BaseExceptionGroup):  # its own message names no cause
        error = error.exceptions[0]
    ours = Path(__file__).parent.parent
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        frame
        for frame in frames
        if not Path(frame.filename).is_relative_to(ours) and "concurrent" not in frame.filename
    ]
    where = f" ({Path(theirs[0].filename).name}, line {theirs[0].lineno})" if theirs else ""
    return kind(f"{what}{where}: {type(error).__name__}: {first_line(error)}")
