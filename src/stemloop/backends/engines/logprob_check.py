"""Check that the servers sample from the policy that the learner trains."""

import logging
from collections.abc import Callable, Sequence
from statistics import fmean

from transformers import AutoTokenizer

from stemloop.errors import StemloopError
from stemloop.model.config import BackendConfig
from stemloop.model.pretrained import translate_load_errors
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Learner
from stemloop.records import Datum, SamplingParams, Turn

log = logging.getLogger("stemloop")

PROBE_PROMPTS = ("Once upon a time,", "My favourite", "def ", "Last week, the") * 2
TEMPERATURE = 0.6  # at 1, log-probs from before the temperature would look right too
DETECTABLE = 5  # an update this many times the noise shows whether a server applied it
FLOAT32_NOISE = 1e-5
RAW_FIXES = {
    "vllm": "start it with --logprobs-mode processed_logprobs",
    "sglang": "start it without SGLANG_RETURN_ORIGINAL_LOGPROB",
}
Probe = Callable[[Sequence[Sequence[int]], SamplingParams], dict[str, list[Turn]]]
Logprobs = Sequence[Sequence[float]]


class LogprobCheck:
    """Compares log-probs at the start, after the first update, and once the policy has moved.

    A first update is often smaller than bfloat16's noise, and a server that ignored it would pass.
    So the learner scores the first samples again after each update, until it has moved far enough.
    """

    def __init__(
        self, config: BackendConfig, source: ModelSource, learner: Learner, probe: Probe
    ) -> None:
        self.config, self.source, self.learner, self.probe = config, source, learner, probe
        with translate_load_errors(source.name):
            tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder)
        self.prompts = [tokenizer.encode(text) for text in PROBE_PROMPTS]
        self._first_turns: list[Turn] = []
        self._first_logprobs: Logprobs = []  # the learner's, at the start
        self._noise = FLOAT32_NOISE
        self._updated = self._verified = False

    def measure_drift(self) -> float:
        """Return how far the learner's log-probs have moved, or 0 if no check is left to do."""
        if not self._first_turns or self._verified:
            return 0.0
        return _gap(self._first_logprobs, self._score(self._first_turns))

    def verify(self, drift: float) -> None:
        """Call with `measure_drift()` once the servers have the learner's weights."""
        detectable = drift > DETECTABLE * self._noise
        if self._first_turns and not detectable and (self._updated or not drift):
            return
        turns = self.probe(self.prompts, SamplingParams(24, TEMPERATURE, frozenset()))
        scores = {server: self._score(turns[server]) for server in turns}
        gaps = {s: _gap([turn.logprobs for turn in turns[s]], scores[s]) for s in turns}
        for server, gap in gaps.items():
            if cause := self._diagnose(turns[server], gap, drift if detectable else None):
                raise StemloopError(
                    f"the log-probs of {server} differ from the learner's by {gap:.2g} a token: "
                    f"{cause}"
                )
        if self._first_turns:
            self._updated, self._verified = True, detectable
        else:
            server = next(iter(turns))
            self._first_turns, self._first_logprobs = turns[server], scores[server]
            self._noise = max(FLOAT32_NOISE, *gaps.values())
            log.info("the servers' log-probs are within %.1g of the learner's", self._noise)

    def _diagnose(self, turns: list[Turn], gap: float, drift: float | None) -> str | None:
        config = self.config
        if not self._first_turns and gap > FLOAT32_NOISE:
            raw = _gap([turn.logprobs for turn in turns], self._score(turns, temperature=1))
            if raw < gap / 3:
                return f"it gives them from before the temperature; {RAW_FIXES[config.engine]}"
        if drift and gap > drift / 2:
            return (
                f"training has moved the learner's by {drift:.2g}, so the server does not apply "
                "the new weights. See its log for layers that it skipped, and check lora.targets"
            )
        if gap <= config.engine_tolerance:
            return None
        return (
            f"it may serve another model than {self.source.root.name}, be quantised, or skip some "
            "of the trained layers. If rounding is the cause, raise backend.engine_tolerance"
        )

    def _score(self, turns: Sequence[Turn], temperature: float = TEMPERATURE) -> Logprobs:
        return self.learner.logprobs([Datum.of(turn) for turn in turns], temperature).logprobs


def _gap(a: Logprobs, b: Logprobs) -> float:
    pairs = (zip(xs, ys, strict=True) for xs, ys in zip(a, b, strict=True))
    return fmean(abs(x - y) for each in pairs for x, y in each)
