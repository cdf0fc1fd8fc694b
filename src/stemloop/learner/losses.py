"""Loss functions. Each gives the loss of one sequence, and the learner sums them over the batch.

Every tensor here is [targets], with one value for each trained token, or a scalar. Nothing is
averaged here: `Datum.weights` already divides by the number of tokens or sequences.

To add an RL loss, write a function like `ppo`, list it in `OBJECTIVES`, and add its name to
`AlgoConfig.objective` in config.py. Then run `make generate`. `--set algo.objective=NAME` selects
it on every backend.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stemloop.learner.config import AlgoConfig
from stemloop.records import Datum

if TYPE_CHECKING:
    from torch import Tensor


def ppo(logprobs: "Tensor", old: "Tensor", advantage: "Tensor", algo: AlgoConfig) -> "Tensor":
    """The clipped objective of PPO and GRPO, with one probability ratio per token."""
    return _clipped((logprobs - old).exp(), advantage, algo.clip_low, algo.clip_high)


def gspo(logprobs: "Tensor", old: "Tensor", advantage: "Tensor", algo: AlgoConfig) -> "Tensor":
    """The clipped objective with one ratio per sequence: the geometric mean over its tokens."""
    return _clipped((logprobs - old).mean().exp(), advantage, algo.clip_low, algo.clip_high)


def cispo(logprobs: "Tensor", old: "Tensor", advantage: "Tensor", algo: AlgoConfig) -> "Tensor":
    """The policy gradient weighted by the capped ratio, so a clipped token keeps its gradient."""
    return (logprobs - old).exp().detach().clamp(max=1 + algo.clip_high) * advantage * logprobs


# Each returns the value to maximise. `old` has the log-probs before the batch's first update.
OBJECTIVES = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


@dataclass(frozen=True)
class PolicyLoss:
    """The loss of `grpo`: -(objective * importance weight - KL penalty + entropy bonus)."""

    algo: AlgoConfig

    @property
    def needs_entropy(self) -> bool:
        return self.algo.entropy > 0

    def __call__(self, datum: Datum, logprobs: "Tensor", entropy: "Tensor") -> "Tensor":
        algo, tensor = self.algo, logprobs.new_tensor
        # On a batch's first update the old policy is the current one, which saves a forward pass.
        old = logprobs.detach() if datum.old_logprobs is None else tensor(datum.old_logprobs)
        advantage = tensor(datum.advantage)
        if datum.teacher_logprobs is not None:  # distillation: subtract the per-token reverse KL
            advantage = advantage + algo.distill * (tensor(datum.teacher_logprobs) - old)
        objective = OBJECTIVES[algo.objective](logprobs, old, advantage, algo)
        if datum.sampler_logprobs is not None and algo.correction != "none":
            objective = objective * self._importance_weight(old - tensor(datum.sampler_logprobs))
        if algo.kl:
            kl = kl_estimate(logprobs, tensor(datum.reference_logprobs))
            objective = objective - algo.kl * kl
        if algo.entropy:
            objective = objective + algo.entropy * entropy
        return _to_loss(datum, objective)

    def _importance_weight(self, log_ratio: "Tensor") -> "Tensor":
        """Corrects for a sampler whose probabilities differ from the learner's.

        It is per token, because a product over a long reply would tend to zero.
        """
        ratio, cap = log_ratio.exp(), self.algo.correction_cap
        if self.algo.correction == "truncate":
            return ratio.clamp(max=cap)
        return ratio.masked_fill((ratio > cap) | (ratio < 1 / cap), 0)


@dataclass(frozen=True)
class RatioLoss:
    """The RL losses of sessions and Tinker, whose ratio is learner over sampler probability."""

    kind: str  # importance_sampling, ppo or cispo
    clip_low: float
    clip_high: float
    needs_entropy = False

    def __call__(self, datum: Datum, logprobs: "Tensor", entropy: "Tensor") -> "Tensor":
        ratio = (logprobs - logprobs.new_tensor(datum.sampler_logprobs)).exp()
        advantage = logprobs.new_tensor(datum.advantage)
        if self.kind == "ppo":
            return _to_loss(datum, _clipped(ratio, advantage, self.clip_low, self.clip_high))
        if self.kind == "cispo":
            ratio = ratio.detach().clamp(1 - self.clip_low, 1 + self.clip_high) * logprobs
        return _to_loss(datum, ratio * advantage)


class CrossEntropy:
    """The loss of `sft`: the weighted negative log-likelihood."""

    needs_entropy = False

    def __call__(self, datum: Datum, logprobs: "Tensor", entropy: "Tensor") -> "Tensor":
        return _to_loss(datum, logprobs)


def kl_estimate(logprobs: "Tensor", reference: "Tensor") -> "Tensor":
    """The k3 estimator of KL(policy || reference), per token. It is unbiased and never negative."""
    log_ratio = reference - logprobs
    return log_ratio.expm1() - log_ratio


def _clipped(ratio: "Tensor", advantage: "Tensor", low: float, high: float) -> "Tensor":
    """min(ratio * A, clip(ratio, 1 - low, 1 + high) * A). The sign of A picks the bound."""
    return ratio.clamp(max=1 + high).where(advantage > 0, ratio.clamp(min=1 - low)) * advantage


def _to_loss(datum: Datum, objective: "Tensor") -> "Tensor":
    """The negated, weighted sum over the trained tokens."""
    return -(objective.new_tensor([weight for weight in datum.weights if weight]) * objective).sum()
