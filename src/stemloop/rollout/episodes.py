"""Sampling and scoring replies to tasks."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stemloop.chat.calls import Parsed
from stemloop.chat.messages import call_message
from stemloop.chat.template import ChatFormat
from stemloop.envs.base import unscored
from stemloop.envs.scorer import Scorer
from stemloop.errors import InputError
from stemloop.protocols import Sampler
from stemloop.records import Request, Sampling, Task, Trace, Turn

log = logging.getLogger("stemloop")


def fitting(tasks: Sequence[Task], chat: ChatFormat, limit: int, source: str) -> list[Task]:
    """The tasks whose prompts fit. A prompt is never cut: that would change the question."""
    lengths = []
    for task in tasks:
        try:
            lengths.append(len(chat.prompt(task.messages, task.tools)))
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


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8])


def trace_of(task: Task, parsed: Parsed) -> Trace:
    trace = unscored(task, call_message(parsed.content, parsed.calls))
    return replace(trace, meta={"broken_calls": parsed.broken}) if parsed.broken else trace


@dataclass(frozen=True)
class Episodes:
    sampler: Sampler
    chat: ChatFormat
    scorer: Scorer
    max_new_tokens: int
    seed: int

    def sample(
        self, tasks: Sequence[Task], n: int, temperature: float, label: str
    ) -> list[tuple[Task, Trace]]:
        """`n` replies to each task. The seed, `label` and task alone decide the draws."""
        repeats: Counter[str] = Counter()
        groups = []
        for task in tasks:  # a small data set can put one task into a batch twice
            groups.append(f"{label}/{task.id}/{repeats[task.id]}")
            repeats[task.id] += 1
        requests = [
            Request(
                self.chat.prompt(task.messages, task.tools),
                [seed_of(self.seed, group, i) for i in range(n)],
            )
            for task, group in zip(tasks, groups, strict=True)
        ]
        params = Sampling(self.max_new_tokens, temperature, self.chat.stop)
        replies = self.sampler.sample(requests, params)
        return [
            (task, self._trace(task, group, turn))
            for task, group, turns in zip(tasks, groups, replies, strict=True)
            for turn in turns
        ]

    def _trace(self, task: Task, group: str, turn: Turn) -> Trace:
        trace = trace_of(task, self.chat.parse(turn.prompt, turn.tokens, task.tools))
        trace = replace(trace, group_id=group, turns=[turn])
        return replace(trace, status="truncated") if turn.finish == "length" else trace
