"""A local model's episodes, one at a time and with their costs, as an endpoint's are."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from stemloop.protocols import Sampler, Weights
from stemloop.records import SamplingParams, Task, Trace, Turn
from stemloop.rollout.model_player import Episodes


def _key(turn: Turn) -> int:
    """By its content, since a trace comes back from an env worker as a copy."""
    return hash((tuple(turn.prompt), tuple(turn.tokens)))


class _Timed:
    """A sampler that notes how long each reply was waited for."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.seconds: dict[int, float] = {}

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        # Its own future, since another thread may end the reply while an episode looks on.
        began, noted = time.perf_counter(), Future[Turn]()

        def note(reply: Future[Turn]) -> None:
            if error := reply.exception():
                noted.set_exception(error)
            else:
                self.seconds[_key(reply.result())] = time.perf_counter() - began
                noted.set_result(reply.result())

        self.sampler.submit(prompt, seed, params).add_done_callback(note)
        return noted

    def step(self) -> bool:
        return self.sampler.step()

    def load(self, weights: Weights) -> None:
        self.sampler.load(weights)


class Local:
    def __init__(self, episodes: Episodes, temperature: float) -> None:
        self.episodes, self.temperature = episodes, temperature
        self.driver, self.scorer = episodes.driver, episodes.scorer
        episodes.sampler = self._timed = _Timed(episodes.sampler)

    def start(self, task: Task, sample: int) -> Future[Trace]:
        label = f"eval {sample}" if sample else "eval"
        ((_, played),) = self.episodes.start([task], 1, self.temperature, label)
        costed: Future[Trace] = Future()
        played.add_done_callback(lambda _: costed.set_result(self._costed(played.result())))
        return costed

    def _costed(self, trace: Trace) -> Trace:
        if not trace.turns:
            return trace
        usage = {
            "prompt_tokens": sum(len(turn.prompt) for turn in trace.turns),
            "completion_tokens": sum(len(turn.tokens) for turn in trace.turns),
        }
        seconds = round(sum(self._timed.seconds[_key(turn)] for turn in trace.turns), 4)
        return replace(trace, meta=trace.meta | {"usage": usage, "seconds": seconds})
