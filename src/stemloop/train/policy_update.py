"""The optimizer updates that GRPO makes on one batch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from stemloop.learner.losses import PolicyLoss
from stemloop.protocols import Learner
from stemloop.records import AdamParams, Datum, Json, Turn
from stemloop.rollout.metrics import finite_or_none, mean
from stemloop.train.batches import turns_to_data
from stemloop.train.config import GrpoConfig
from stemloop.train.trainer import optim_step


def update_policy(
    learner: Learner, data: list[Datum], adam: AdamParams, config: GrpoConfig, probe: Sequence[Turn]
) -> Json:
    """Make `algo.updates` updates on `data`, and return their metrics.

    `logprob_gap` compares the sampler with the learner. With no data, it is measured on `probe`.
    """
    algo, temperature = config.algo, config.temperature
    if not data:
        logprobs = learner.logprobs(turns_to_data(probe), temperature).logprobs
        gaps = _differences([turn.logprobs for turn in probe], logprobs)
        gap = finite_or_none(fmean(map(abs, gaps))) if gaps else None
        idle = {"loss": 0.0, "grad_norm": 0.0, "updates": 0, "flat_tokens": 0, "computed_tokens": 0}
        return {**idle, "logprob_gap": gap, "kl": None}
    reference = None
    if algo.kl:
        reference = learner.logprobs(data, temperature, reference=True).logprobs
        data = [replace(d, reference_logprobs=r) for d, r in zip(data, reference, strict=True)]
    outputs, norms = [], []
    for _ in range(algo.updates):
        outputs.append(learner.forward_backward(data, PolicyLoss(algo), temperature))
        norms.append(optim_step(learner, adam))
        # Later updates are clipped against the policy from before the first.
        data = [replace(d, old_logprobs=o) for d, o in zip(data, outputs[0].logprobs, strict=True)]
    first = outputs[0]
    gaps = _differences([datum.sampler_logprobs or [] for datum in data], first.logprobs)
    return {
        "loss": finite_or_none(fmean(output.loss for output in outputs)),
        "grad_norm": mean(norms),
        "updates": sum(norm is not None for norm in norms),
        "flat_tokens": first.flat_tokens,
        "computed_tokens": first.computed_tokens,
        "logprob_gap": finite_or_none(fmean(map(abs, gaps))),
        "kl": _estimate_kl(reference, first.logprobs) if reference else None,
    }


def _estimate_kl(reference: list[list[float]], policy: list[list[float]]) -> float | None:
    """The k3 estimate of KL(policy || reference), per token."""
    log_ratios = _differences(reference, policy)
    return finite_or_none(fmean(math.expm1(min(d, 80)) - d for d in log_ratios))


def _differences(a: Sequence[Sequence[float]], b: Sequence[Sequence[float]]) -> list[float]:
    return [x - y for xs, ys in zip(a, b, strict=True) for x, y in zip(xs, ys, strict=True)]
