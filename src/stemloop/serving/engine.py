"""The engine: the one thread that runs models, with continuous batching."""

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

# The sampler reserves KV cache for a reply's maximum length, which is often the whole context. So
# a reply is sampled in chunks, each of which continues from the prefix cache.
CHUNK_TOKENS = 256


@dataclass(eq=False)
class Generation:
    """One reply. The engine's thread calls `watch` after each token, and stops if it is true."""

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

    def next_chunk(self) -> Reply:
        size = min(self.params.max_new_tokens - len(self.tokens), CHUNK_TOKENS)
        params = replace(self.params, max_new_tokens=size, keep_kv_cache=True)
        return Reply([*self.prompt, *self.tokens], self.rng, params, self._on_token)

    def _on_token(self, reply: Reply) -> bool:
        self.top_logprobs += reply.top_logprobs[-1:]
        self.logprobs.append(reply.logprobs[-1])
        self.tokens.append(reply.tokens[-1])
        return self.abandoned or self.watch(self)


class Engine:
    """In a loop: run one queued job, admit waiting replies, and step each sampler once."""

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
        """Queue a job, such as a training step, to run in order between two decode steps."""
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
                _run_job(*self._jobs.popleft())
            self._step()

    def _step(self) -> None:
        self._admit()
        for sampler in {generation.sampler for generation in self.running}:
            generations = [each for each in self.running if each.sampler is sampler]
            before = sampler.computed_tokens
            try:
                sampler.step()
            except Exception as error:
                sampler.reset()
                for generation in generations:
                    del self.running[generation]
                    generation.finish.set_exception(error)
                continue
            self.computed_tokens += sampler.computed_tokens - before
            for generation in generations:
                self._check_finished(generation)

    def _admit(self) -> None:
        """Admit replies in order of arrival, unless a sampler already has some waiting."""
        full = any(generation.sampler.waiting for generation in self.running)
        while self.waiting:
            first = self.waiting[0]
            if first.abandoned:
                self.waiting.popleft().finish.set_result("stop")
            elif full or len(self.running) >= first.sampler.max_rows:
                return
            else:
                self._submit_chunk(self.waiting.popleft())

    def _submit_chunk(self, generation: Generation) -> None:
        self.running[generation] = reply = generation.next_chunk()
        generation.sampler.waiting.append(reply)

    def _check_finished(self, generation: Generation) -> None:
        if not (reply := self.running[generation]).done:
            return
        finish = reply.outcome.result().finish
        if finish == "length" and len(generation.tokens) < generation.params.max_new_tokens:
            self._submit_chunk(generation)
        else:
            del self.running[generation]
            generation.finish.set_result(finish)


def _run_job(function: Callable[[], T], outcome: Future[T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)
