"""Saying a trace's messages to an environment again, to learn what it makes of them."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace

from stemloop.chat.tool_parsers import ParsedReply, parse_any_format, parse_reply
from stemloop.envs.env import Env
from stemloop.envs.rewards import Pair
from stemloop.records import Task, Trace, Turn
from stemloop.rollout.episode import AgentReply, Episode
from stemloop.rollout.metrics import assistant_messages
from stemloop.rollout.scheduler import Driver, Steps
from stemloop.rollout.scorer import Scorer


def replay_traces(scorer: Scorer, pairs: Sequence[Pair], bare: Sequence[bool]) -> list[Trace]:
    """The traces, with a fresh `score` from the episode's class, and results where `bare`."""
    plays = (_replay(scorer, *pair, own) for pair, own in zip(pairs, bare, strict=True))
    return finished(scorer, plays)


def finished(scorer: Scorer, plays: Iterable[Steps[Trace]]) -> list[Trace]:
    with closing(Driver(scorer.config.max_episodes)) as driver:
        return driver.finish([driver.start(play) for play in plays])


def has_episode_score(env: Env) -> bool:
    return env.episode is not None and "score" in env.rewards


def play_again(scorer: Scorer, task: Task, trace: Trace) -> Steps[Trace]:
    """A new episode, in which the assistant says what it said in `trace`."""
    left = _sayings(trace)

    # A script would go on with empty replies, and have the calls of a cut-off reply run.
    def agent(_: Trace) -> Steps[AgentReply | str]:
        yield from ()
        return left.pop(0) if left else "tokens"

    turns = max(len(left) + (trace.meta.get("stopped") == "tokens"), 1)
    config = scorer.config.model_copy(update={"max_turns": turns, "episode_timeout": None})
    return (yield from Episode(scorer.env, task, config, scorer.loop).play(agent))


def _replay(scorer: Scorer, task: Task, trace: Trace, bare: bool) -> Steps[Trace]:
    env = scorer.env
    if trace.status in ("error", "failed") or not (has_episode_score(env) or (bare and env.tools)):
        return trace
    again = yield from play_again(scorer, task, trace)
    said, count = len(assistant_messages(again)), len(assistant_messages(trace))
    early = f"the episode is over after {said} of the assistant's {count} messages"
    if error := again.meta.get("error") or (said < count and early):
        meta = trace.meta | {"error": f"replay: {error}"}
        return replace(trace, status="failed" if again.status == "failed" else "error", meta=meta)
    fresh = {"score": again.meta["score"]} if "score" in again.meta else {}
    return again if bare else replace(trace, meta=trace.meta | fresh)


def _sayings(trace: Trace) -> list[AgentReply]:
    own = assistant_messages(trace)
    sayings = []
    for i, message in enumerate(own):
        text, calls = message["content"], [c["function"] for c in message.get("tool_calls", [])]
        tools = trace.tools if trace.meta.get("broken_calls") else []
        parsed = ParsedReply(text, calls, parse_reply(text, tools, parse_any_format).broken)
        sayings.append(AgentReply(parsed, trace.turns[i] if len(trace.turns) == len(own) else None))
    # An endpoint gives no tokens, so only `stopped` tells that its last reply was cut off.
    was_cut = trace.meta.get("stopped") == "tokens" and trace.messages[-1]["role"] == "assistant"
    if was_cut and sayings and sayings[-1].turn is None:
        sayings[-1] = replace(sayings[-1], turn=Turn((), (), (), "length", 0))
    return sayings
