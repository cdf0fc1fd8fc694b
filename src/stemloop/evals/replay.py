"""Saying a trace's messages to an environment again, to learn what it makes of them."""

from collections.abc import Sequence
from dataclasses import replace

from stemloop.chat.calls import Parsed, any_dialect, parse_reply
from stemloop.envs.driver import Driver, Steps
from stemloop.envs.episode import Episode, Said
from stemloop.envs.rewards import Pair
from stemloop.envs.scorer import Scorer
from stemloop.evals.summary import replies
from stemloop.records import Task, Trace


def replayed(scorer: Scorer, pairs: Sequence[Pair], bare: Sequence[bool]) -> list[Trace]:
    """The traces, with a fresh `score` from the episode's class, and results where `bare`."""
    driver = Driver(scorer.config.max_episodes)
    try:
        plays = (_replay(scorer, *pair, own) for pair, own in zip(pairs, bare, strict=True))
        return driver.finish([driver.start(play) for play in plays])
    finally:
        driver.close()


def _replay(scorer: Scorer, task: Task, trace: Trace, bare: bool) -> Steps[Trace]:
    env = scorer.env
    has_score = env.episode is not None and "score" in env.rewards
    if trace.status in ("error", "failed") or not (has_score or (bare and env.tools)):
        return trace
    left = _sayings(trace)

    # A script would go on with empty replies, and have the calls of a cut-off reply run.
    def agent(_: Trace) -> Steps[Said | str]:
        yield from ()
        return left.pop(0) if left else "tokens"

    count = len(left)
    turns = max(count + (trace.meta.get("stopped") == "tokens"), 1)
    config = scorer.config.model_copy(update={"max_turns": turns, "episode_timeout": None})
    again = yield from Episode(env, task, config, scorer.loop).play(agent)
    early = f"the episode is over after {count - len(left)} of the assistant's {count} messages"
    if error := again.meta.get("error") or (left and early):
        meta = trace.meta | {"error": f"replay: {error}"}
        return replace(trace, status="failed" if again.status == "failed" else "error", meta=meta)
    fresh = {"score": again.meta["score"]} if "score" in again.meta else {}
    return again if bare else replace(trace, meta=trace.meta | fresh)


def _sayings(trace: Trace) -> list[Said]:
    own = replies(trace)
    sayings = []
    for i, message in enumerate(own):
        text, calls = message["content"], [c["function"] for c in message.get("tool_calls", [])]
        tools = trace.tools if trace.meta.get("broken_calls") else []
        parsed = Parsed(text, calls, parse_reply(text, tools, any_dialect).broken)
        sayings.append(Said(parsed, trace.turns[i] if len(trace.turns) == len(own) else None))
    return sayings
