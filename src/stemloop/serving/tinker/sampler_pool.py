"""Serves any number of frozen weights with a few loaded samplers."""

import math
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from stemloop.errors import InputError
from stemloop.learner.learner import LocalLearner
from stemloop.model.policy import Policy
from stemloop.sampler.sampler import PlainSampler, local_sampler
from stemloop.serving.engine import Engine
from stemloop.serving.tinker.clients import Result, attempt, failure
from stemloop.serving.tinker.sampler_weights import Frozen
from stemloop.serving.tinker.sampling import Replies
from stemloop.sessions.shared_model import SharedModel

MOST_LOADED = 4


@dataclass
class Job:
    frozen: Frozen
    replies: Replies
    result: Future[Result]
    left: int = 0


class Samplers:
    """Only `submit` and `queued` are for other threads than the engine's."""

    def __init__(self, host: SharedModel, engine: Engine) -> None:
        self.host, self.engine = host, engine
        self.loaded: WeakKeyDictionary[Frozen, PlainSampler] = WeakKeyDictionary()
        self._busy: Counter[Frozen] = Counter()
        self._waiting: deque[Job] = deque()
        self._taken = self._answered = 0

    @property
    def queued(self) -> int:
        return self._taken - self._answered

    def submit(self, job: Job) -> None:
        self._taken += job.replies.asked.num_samples
        self._waiting.append(job)
        self.engine.call(self._admit)

    def offer(self, frozen: Frozen, policy: Policy) -> None:
        """Weights that are in memory now need not be read back."""
        if self._make_room():
            self.loaded[frozen] = local_sampler(policy)

    def _make_room(self) -> bool:
        idle = [frozen for frozen in self.loaded if frozen not in self._busy]
        if idle and len(self.loaded) >= MOST_LOADED:
            self.loaded.pop(idle[0]).reset()
        return len(self.loaded) < MOST_LOADED

    def _admit(self) -> None:
        """In order of arrival. Those that wait for the same weights begin together."""
        groups: dict[Frozen, list[Job]] = {}
        while self._waiting:
            frozen = self._waiting[0].frozen
            if frozen not in self._busy and len(self._busy) >= MOST_LOADED:
                break
            self._busy[frozen] += 1
            groups.setdefault(frozen, []).append(self._waiting.popleft())
        for frozen, jobs in groups.items():
            try:
                sampler = self._load(frozen)
                _score_prompts(sampler, [job.replies for job in jobs])
            except Exception as error:
                for job in jobs:
                    self._finish(job, failure(error))
                continue
            for job in jobs:
                generations = job.replies.begin(sampler)
                job.left = len(generations)
                for generation in generations:
                    generation.finish.add_done_callback(partial(self._count, job))
                self.engine.start(generations)

    def _load(self, frozen: Frozen) -> PlainSampler:
        for other, sampler in list(self.loaded.items()):
            if other not in self._busy:
                sampler.reset()  # frees its cache, and its packed copy of the base
        if (own := self.loaded.pop(frozen, None)) is None:
            self._make_room()
            own = local_sampler(self.host.adapter(frozen.source, None))
        self.loaded[frozen] = own  # the latest used is last
        return own

    def _count(self, job: Job, _: Any) -> None:
        job.left -= 1
        if not job.left:
            self._finish(job, attempt(job.replies.answer))

    def _finish(self, job: Job, result: Result) -> None:
        self._busy -= Counter([job.frozen])
        self._answered += job.replies.asked.num_samples
        job.result.set_result(result)
        if self._waiting:
            self.engine.call(self._admit)


def _score_prompts(sampler: PlainSampler, requests: list[Replies]) -> None:
    if wanted := {each: datum for each in requests if (datum := each.scored)}:
        done = LocalLearner(sampler.policy).logprobs(list(wanted.values()), 1.0)
        if not all(math.isfinite(sum(own)) for own in done.logprobs):
            raise InputError("the model's outputs are not finite; if it was training, lower lr")
        for each, own in zip(wanted, done.logprobs, strict=True):
            each.scores = own
