"""The loss of one datum."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stemloop.learner.config import AlgoConfig
from stemloop.records import Datum

if TYPE_CHECKING:
    from torch import Tensor


def kl_estimate(logprobs: "Tensor", reference: "Tensor") -> "Tensor":
    """Per token, never negative, and KL(policy || reference) on average."""
    gap = reference - logprobs
    return gap.expm1() - gap


def _clipped(ratio: "Tensor", advantage: "Tensor", low: float, high: float) -> "Tensor":
    """min(r A, clip(r) A) binds on one side only, which the advantage's sign decides."""
    return ratio.clamp(max=1 + high).where(advantage > 0, ratio.clamp(min=1 - low)) * advantage


def _weighted(datum: Datum, gain: "Tensor") -> "Tensor":
    return -(gain.new_tensor([weight for weight in datum.weights if weight]) * gain).sum()


@dataclass(frozen=True)
class PolicyLoss:
    algo: AlgoConfig

    @property
    def needs_entropy(self) -> bool:
        return self.algo.entropy > 0

    def __call__(self, datum: Datum, logprobs: "Tensor", entropy: "Tensor") -> "Tensor":
        algo, like = self.algo, logprobs.new_tensor
        # On a batch's first update the old policy is the current one, which saves a pass.
        old = logprobs.detach() if datum.old_logprobs is None else like(datum.old_logprobs)
        advantage = like(datum.advantage)
        if datum.teacher_logprobs is not None:  # minus the reverse KL, as this token shows it
            advantage = advantage + algo.distill * (like(datum.teacher_logprobs) - old)
        gain = self._objective(logprobs, logprobs - old, advantage)
        if datum.sampler_logprobs is not None and algo.correction != "none":
            gain = gain * self._correction((old - like(datum.sampler_logprobs)).exp())
        if algo.kl:
            gain = gain - algo.kl * kl_estimate(logprobs, like(datum.reference_logprobs))
        if algo.entropy:
            gain = gain + algo.entropy * entropy
        return _weighted(datum, gain)

    def _objective(self, logprobs: "Tensor", log_ratio: "Tensor", advantage: "Tensor") -> "Tensor":
        algo = self.algo
        ratio = (log_ratio.mean() if algo.objective == "gspo" else log_ratio).exp()
        if algo.objective == "cispo":
            return ratio.detach().clamp(max=1 + algo.clip_high) * advantage * logprobs
        return _clipped(ratio, advantage, algo.clip_low, algo.clip_high)

    def _correction(self, ratio: "Tensor") -> "Tensor":
        """Per token: a product over the reply would fade with its length."""
        cap = self.algo.correction_cap
        if self.algo.correction == "truncate":
            return ratio.clamp(max=cap)
        return ratio.masked_fill((ratio > cap) | (ratio < 1 / cap), 0)


@dataclass(frozen=True)
class RatioLoss:
    """The losses of sessions, whose ratio is the learner's probability over the sampler's."""

    kind: str  # importance_sampling, ppo or cispo
    low: float
    high: float
    needs_entropy = False

    def __call__(self, datum: Datum, logprobs: "Tensor", entropy: "Tensor") -> "Tensor":
        ratio = (logprobs - logprobs.new_tensor(datum.sampler_logprobs)).exp()
        advantage = logprobs.new_tensor(datum.advantage)
        if self.kind == "ppo":
            return _weighted(datum, _clipped(ratio, advantage, self.low, self.high))
        if self.kind == "cispo":
            ratio = ratio.detach().clamp(1 - self.low, 1 + self.high) * logprobs
        return _weighted(datum, ratio * advantage)


class CrossEntropy:
    needs_entropy = False

    def __call__(self, datum: Datum, logprobs: "Tensor", entropy: "Tensor") -> "Tensor":
        return _weighted(datum, logprobs)
