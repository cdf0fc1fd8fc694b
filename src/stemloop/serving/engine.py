"""The one thread that runs models. Replies join and leave its batch token by token."""

import random
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from stemloop.records import SamplingParams
from stemloop.sampler.sampler import PlainSampler
from stemloop.sampler.sampling import Reply

T = TypeVar("T")

# The sampler reserves room for the longest reply allowed, which for most requests is the whole
# context. So a reply is sampled in stretches, each going on from the cache.
STRETCH = 256


@dataclass(eq=False)
class Generation:
    """`watch` is called in the engine's thread after each token, and ends it by returning True."""

    sampler: PlainSampler
    prompt: Sequence[int]
    rng: random.Random
    params: SamplingParams
    watch: Callable[["Generation"], bool]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    abandoned: bool = False
    finish: Future[str] = field(default_factory=Future)

    def stretch(self) -> Reply:
        left = self.params.max_new_tokens - len(self.tokens)
        params = replace(self.params, max_new_tokens=min(left, STRETCH), keep_kv_cache=True)
        return Reply([*self.prompt, *self.tokens], self.rng, params, self._took)

    def _took(self, reply: Reply) -> bool:
        self.top_logprobs += reply.top_logprobs[-1:]
        self.logprobs.append(reply.logprobs[-1])
        self.tokens.append(reply.tokens[-1])
        return self.abandoned or self.watch(self)


class Engine:
    def __init__(self) -> None:
        self.computed_tokens = 0
        self.waiting: deque[Generation] = deque()
        self.running: dict[Generation, Reply] = {}
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._wake, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def start(self, generations: Sequence[Generation]) -> None:
        self.waiting.extend(generations)
        self._wake.set()

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run a function between two tokens. Calls are made in the order given."""
        outcome: Future[T] = Future()
        self._jobs.append((function, outcome))
        self._wake.set()
        return outcome

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            if not (self.waiting or self.running or self._jobs):
                self._wake.wait()
            self._wake.clear()
            if self._jobs:
                _do(*self._jobs.popleft())
            self._step()

    def _step(self) -> None:
        self._admit()
        for sampler in {generation.sampler for generation in self.running}:
            own = [generation for generation in self.running if generation.sampler is sampler]
            before = sampler.computed_tokens
            try:
                sampler.step()
            except Exception as error:
                sampler.reset()
                for generation in own:
                    del self.running[generation]
                    generation.finish.set_exception(error)
                continue
            self.computed_tokens += sampler.computed_tokens - before
            for generation in own:
                self._settle(generation)

    def _admit(self) -> None:
        """In order of arrival, and none while a sampler is short of room for those it has."""
        full = any(generation.sampler.waiting for generation in self.running)
        while self.waiting:
            first = self.waiting[0]
            if first.abandoned:
                self.waiting.popleft().finish.set_result("stop")
            elif full or len(self.running) >= first.sampler.max_rows:
                return
            else:
                self._go_on(self.waiting.popleft())

    def _go_on(self, generation: Generation) -> None:
        self.running[generation] = reply = generation.stretch()
        generation.sampler.waiting.append(reply)

    def _settle(self, generation: Generation) -> None:
        if not (reply := self.running[generation]).done:
            return
        finish = reply.outcome.result().finish
        if finish == "length" and len(generation.tokens) < generation.params.max_new_tokens:
            self._go_on(generation)
        else:
            del self.running[generation]
            generation.finish.set_result(finish)


def _do(function: Callable[[], T], outcome: Future[T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)
