"""Stop strings, for a sampler that knows only stop tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, fields, replace

from stemloop.chat.template import ChatFormat
from stemloop.protocols import Sampler, Weights
from stemloop.records import SamplingParams, Turn


@dataclass(frozen=True)
class UntilText(SamplingParams):
    texts: Sequence[str] = ()


class Stopping:
    """A reply ends with the token that completes a stop string, as if sampling had ended there.

    That token was the model's choice to stop, so it is kept, and trained on.
    """

    def __init__(self, sampler: Sampler, chat: ChatFormat) -> None:
        self.sampler, self.chat = sampler, chat

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        plain = SamplingParams(
            **{field.name: getattr(params, field.name) for field in fields(SamplingParams)}
        )
        whole = self.sampler.submit(prompt, seed, plain)
        if not isinstance(params, UntilText) or not params.texts:
            return whole
        cut: Future[Turn] = Future()

        def finish(_: object) -> None:
            try:
                cut.set_result(self._cut(whole.result(), params.texts))
            except Exception as error:
                cut.set_exception(error)

        whole.add_done_callback(finish)
        return cut

    def step(self) -> bool:
        return self.sampler.step()

    def load(self, weights: Weights) -> None:
        self.sampler.load(weights)

    def _cut(self, turn: Turn, texts: Sequence[str]) -> Turn:
        def stopped(count: int) -> bool:
            said = self.chat.decode(turn.tokens[:count])
            return any(text in said for text in texts)

        if not stopped(len(turn.tokens)):
            return turn
        end = bisect_left(range(len(turn.tokens)), True, key=stopped)
        return replace(
            turn,
            tokens=turn.tokens[:end],
            logprobs=turn.logprobs[:end],
            versions=turn.versions[:end],
            finish="stop",
        )
