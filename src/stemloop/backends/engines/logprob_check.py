"""Checking that the servers sample from the policy that the learner trains."""

import logging
from collections.abc import Callable, Sequence
from statistics import fmean

from transformers import AutoTokenizer

from stemloop.errors import StemloopError
from stemloop.model.config import BackendConfig
from stemloop.model.loading import reading
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Learner
from stemloop.records import Datum, SamplingParams, Turn

log = logging.getLogger("stemloop")

OPENINGS = ("Once upon a time,", "My favourite", "def ", "Last week, the") * 2
PROBE = SamplingParams(24, 0.6, frozenset())  # not at 1, where both conventions give the same
CLEAR = 5  # how many times the noise an update must be before its absence can be seen
FLOOR = 1e-5  # the noise of float32
RAW = {
    "vllm": "start it with --logprobs-mode processed_logprobs",
    "sglang": "start it without SGLANG_RETURN_ORIGINAL_LOGPROB",
}
Probe = Callable[
    [Sequence[Sequence[int]], SamplingParams], dict[str, list[Turn]]
]  # turns by server
Logprobs = Sequence[Sequence[float]]


class Agreement:
    """Compares at the start, after the first update, and once the policy has clearly moved.

    A first update is often smaller than bfloat16's noise, and a server that ignored it would pass.
    So the learner scores the first samples again after each update, until it has moved far enough.
    """

    def __init__(
        self, config: BackendConfig, source: ModelSource, learner: Learner, probe: Probe
    ) -> None:
        self.config, self.source, self.learner, self.probe = config, source, learner, probe
        with reading(source.name):
            tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder)
        self.prompts = [tokenizer.encode(text) for text in OPENINGS]
        self._first: list[Turn] = []
        self._began: Logprobs = []  # the learner's log-probs of those, at the start
        self._noise = FLOOR
        self._updated = self._proven = False

    def moved(self) -> float:
        """How far the learner's log-probs are from the start, while that still matters."""
        if not self._first or self._proven:
            return 0.0
        return _gap(self._began, self._score(self._first))

    def check(self, moved: float) -> None:
        """Call with `moved()` once the servers have the learner's weights."""
        clear = moved > CLEAR * self._noise
        if self._first and not clear and (self._updated or not moved):
            return
        found = self.probe(self.prompts, PROBE)
        scores = {server: self._score(turns) for server, turns in found.items()}
        gaps = {s: _gap([turn.logprobs for turn in found[s]], scores[s]) for s in found}
        for server, gap in gaps.items():
            if cause := self._cause(found[server], gap, moved if clear else None):
                raise StemloopError(
                    f"the log-probs of {server} differ from the learner's by {gap:.2g} a token: "
                    f"{cause}"
                )
        if self._first:
            self._updated, self._proven = True, clear
        else:
            self._first, self._began = next(iter(found.values())), next(iter(scores.values()))
            self._noise = max(FLOOR, *gaps.values())
            log.info("the servers' log-probs are within %.1g of the learner's", self._noise)

    def _cause(self, turns: list[Turn], gap: float, moved: float | None) -> str | None:
        config = self.config
        if not self._first and gap > FLOOR:
            raw = _gap([turn.logprobs for turn in turns], self._score(turns, temperature=1))
            if raw < gap / 3:
                return f"it gives them from before the temperature; {RAW[config.engine]}"
        if moved and gap > moved / 2:
            return (
                f"training has moved the learner's by {moved:.2g}, so the server does not apply "
                "the new weights. See its log for layers that it skipped, and check lora.targets"
            )
        if gap <= config.engine_tolerance:
            return None
        return (
            f"it may serve another model than {self.source.root.name}, be quantised, or skip some "
            "of the trained layers. If rounding is the cause, raise backend.engine_tolerance"
        )

    def _score(self, turns: Sequence[Turn], temperature: float = PROBE.temperature) -> Logprobs:
        return self.learner.logprobs([Datum.of(turn) for turn in turns], temperature).logprobs


def _gap(a: Logprobs, b: Logprobs) -> float:
    pairs = (zip(xs, ys, strict=True) for xs, ys in zip(a, b, strict=True))
    return fmean(abs(x - y) for each in pairs for x, y in each)
