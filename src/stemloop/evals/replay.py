"""Replaying a trace's assistant messages in an environment, to see what it makes of them now."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stemloop.chat.tool_parsers import ParsedReply, parse_any_format, parse_reply
from stemloop.envs.env import Env
from stemloop.envs.rewards import Pair
from stemloop.records import Task, Trace
from stemloop.rollout.env_runner import EnvRunner
from stemloop.rollout.episode import CUT_OFF, AgentReply, Episode, Limit
from stemloop.rollout.metrics import assistant_messages
from stemloop.rollout.scheduler import EpisodeContext, play_all


def has_episode_score(env: Env) -> bool:
    """Whether the environment's episode class has a `score` method that counts as a reward."""
    return env.episode is not None and "score" in env.rewards


def play_again(runner: EnvRunner, pairs: Sequence[Pair]) -> list[Trace]:
    """Play a new episode for each trace, in which the assistant repeats its messages."""
    return play_all((partial(_play, runner, *pair) for pair in pairs), runner.config.max_episodes)


def replay_traces(
    runner: EnvRunner, pairs: Sequence[Pair], lacks_results: Sequence[bool]
) -> list[Trace]:
    """Add what only a replay can give: the episode's `score`, and tool results that are missing."""
    env, traces = runner.env, [trace for _, trace in pairs]
    indices = [
        i
        for i, trace in enumerate(traces)
        if trace.status not in ("error", "failed")
        and (has_episode_score(env) or (lacks_results[i] and env.tools))
    ]
    for i, replay in zip(indices, play_again(runner, [pairs[i] for i in indices]), strict=True):
        traces[i] = _merge(traces[i], replay, lacks_results[i])
    return traces


def _merge(trace: Trace, replay: Trace, lacks_results: bool) -> Trace:
    played, total = len(assistant_messages(replay)), len(assistant_messages(trace))
    early = f"the episode is over after {played} of the assistant's {total} messages"
    if error := replay.meta.get("error") or (played < total and early):
        meta = trace.meta | {"error": f"replay: {error}"}
        return replace(trace, status="failed" if replay.status == "failed" else "error", meta=meta)
    score = {"score": replay.meta["score"]} if "score" in replay.meta else {}
    return replay if lacks_results else replace(trace, meta=trace.meta | score)


async def _play(runner: EnvRunner, task: Task, trace: Trace, _: EpisodeContext) -> Trace:
    replies = _stored_replies(trace)

    # A script would not do: it goes on with empty replies, and has a cut-off reply's calls run.
    async def respond(_: Trace) -> AgentReply | Limit:
        return replies.pop(0) if replies else "tokens"

    turns = max(len(replies) + (trace.meta.get("stopped") == "tokens"), 1)
    config = runner.config.model_copy(update={"max_turns": turns, "episode_timeout": None})
    return await Episode(runner.env, task, config, runner.loop).play(respond)


def _stored_replies(trace: Trace) -> list[AgentReply]:
    messages, replies = assistant_messages(trace), []
    tools = trace.tools if trace.meta.get("broken_calls") else []
    for i, message in enumerate(messages):
        text, calls = message["content"], [c["function"] for c in message.get("tool_calls", [])]
        parsed = ParsedReply(text, calls, parse_reply(text, tools, parse_any_format).broken)
        turn = trace.turns[i] if len(trace.turns) == len(messages) else None
        replies.append(AgentReply(parsed, turn))
    # An endpoint gives no tokens, so only `stopped` shows that its last reply was cut off.
    cut_off = trace.meta.get("stopped") == "tokens" and trace.messages[-1]["role"] == "assistant"
    if cut_off and replies and replies[-1].turn is None:
        replies[-1] = replace(replies[-1], turn=CUT_OFF)
    return replies
