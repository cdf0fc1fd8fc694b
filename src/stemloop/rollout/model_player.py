"""Episodes played by a model."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from stemloop.chat.conversation import Conversation
from stemloop.chat.messages import call_message
from stemloop.chat.template import ChatFormat
from stemloop.envs.env import Env
from stemloop.errors import InputError
from stemloop.model.chat_format import load_chat_format
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Sampler
from stemloop.records import SamplingParams, Task, Trace
from stemloop.rollout.config import RolloutConfig
from stemloop.rollout.episode import AgentReply, EpisodeError
from stemloop.rollout.scheduler import Driver, Steps
from stemloop.rollout.scorer import Scorer

log = logging.getLogger("stemloop")


def filter_by_length(
    tasks: Sequence[Task], chat: ChatFormat, limit: int, source: str
) -> list[Task]:
    """The tasks whose prompts fit. A prompt is never cut: that would change the question."""
    lengths = []
    for task in tasks:
        try:
            given = any(m["role"] != "system" for m in task.messages)  # or else reset gives it
            lengths.append(len(chat.prompt(task.messages, task.tools)) if given else 0)
        except ValueError as error:
            raise InputError(f"{source}, task {task.id}: {error}") from error
    kept = [task for task, length in zip(tasks, lengths, strict=True) if length <= limit]
    if tasks and not kept:
        raise InputError(
            f"{source}: all {len(tasks)} prompts are over the limit of {limit} tokens (the "
            f"shortest has {min(lengths)}); raise max_prompt_tokens or lower --max-new-tokens"
        )
    if dropped := len(tasks) - len(kept):
        log.warning(
            "%s: dropped %d of %d prompts over %d tokens", source, dropped, len(tasks), limit
        )
    return kept


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8])


@dataclass(frozen=True)
class TokenLimits:
    """The most tokens in a prompt, in one reply, and in a whole conversation."""

    prompt: int
    reply: int
    episode: int


Started = list[tuple[Task, Future[Trace]]]


class Episodes:
    """Plays episodes side by side. All of them move on while the caller waits for any."""

    def __init__(
        self, sampler: Sampler, chat: ChatFormat, scorer: Scorer, lengths: TokenLimits, seed: int
    ) -> None:
        self.sampler, self.chat, self.scorer = sampler, chat, scorer
        self.lengths, self.seed = lengths, seed
        self.driver = Driver(scorer.config.max_episodes, sampler.step)
        scorer.meanwhile = self.driver.pump

    def start(self, tasks: Sequence[Task], n: int, temperature: float, label: str) -> Started:
        """`n` episodes of each task. The seed, `label` and task alone decide the draws."""
        repeats: Counter[str] = Counter()
        started = []
        for task in tasks:  # a small data set can put one task into a batch twice
            group = f"{label}/{task.id}/{repeats[task.id]}"
            repeats[task.id] += 1
            plays = (self._play(task, group, i, temperature) for i in range(n))
            started += [(task, self.driver.start(play)) for play in plays]
        return started

    def finish(self, started: Started) -> list[tuple[Task, Trace]]:
        """The traces, not yet scored."""
        traces = self.driver.finish([outcome for _, outcome in started])
        return [(task, trace) for (task, _), trace in zip(started, traces, strict=True)]

    def _play(self, task: Task, group: str, index: int, temperature: float) -> Steps[Trace]:
        env, chat = self.scorer.env, self.chat
        conversation = Conversation(chat, task.tools)

        def agent(trace: Trace) -> Steps[AgentReply | str]:
            nonlocal conversation
            if not trace.turns:  # also when a lost episode starts again
                conversation = Conversation(chat, task.tools)
            try:
                prompt = conversation.prompt(trace.messages)
            except ValueError as error:
                if (
                    conversation.template_refused
                ):  # the model's own doing, so it is scored, not masked
                    return "template"
                raise EpisodeError(f"the next prompt: {error}") from error
            if (room := min(self.lengths.episode - len(prompt), self.lengths.reply)) < 1:
                if not trace.turns:
                    raise EpisodeError(
                        f"reset: a prompt of {len(prompt)} tokens leaves no room to reply"
                    )
                return "tokens"
            seed = derive_seed(self.seed, group, index, *range(len(trace.turns)))
            params = SamplingParams(room, temperature, chat.stop, keep_kv_cache=env.is_interactive)
            yield (reply := self.sampler.submit(prompt, seed, params))
            turn = reply.result()
            parsed = chat.parse(turn.prompt, turn.tokens, task.tools)
            if env.is_interactive:
                conversation.record_sampled(call_message(parsed.content, parsed.calls), turn.tokens)
            return AgentReply(parsed, turn)

        trace = yield from self.scorer.play(task, agent)
        return replace(trace, group_id=group)


def load_chat_and_limits(
    source: ModelSource, config: RolloutConfig, env: Env, tasks: list[Task]
) -> tuple["ChatFormat", "TokenLimits"]:
    uses_tools = env.external_agent is not None or any(task.tools for task in tasks)
    chat, context = load_chat_format(source, config, uses_tools)
    new = config.max_new_tokens or env.default_max_new_tokens
    if new >= context:
        raise InputError(f"max_new_tokens is {new}, but the model's context holds only {context}")
    whole = min(config.max_episode_tokens or env.default_max_episode_tokens or context, context)
    # Under a limit of the user's own, a reply is cut where the episode runs out of room.
    room = whole - (1 if config.max_episode_tokens else new)
    return chat, TokenLimits(min(config.max_prompt_tokens or whole, room), new, whole)
