"""The optimizer updates on one batch."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from stemloop.learner.losses import PolicyLoss
from stemloop.protocols import Learner
from stemloop.records import AdamParams, Datum, Json, Turn
from stemloop.train.batches import turns_to_data
from stemloop.train.config import GrpoConfig

log = logging.getLogger("stemloop")


def update(
    learner: Learner, data: list[Datum], adam: AdamParams, config: GrpoConfig, probe: Sequence[Turn]
) -> Json:
    """Train on `data`. With nothing to train on, `probe` still checks the sampler."""
    algo, temperature = config.algo, config.temperature
    if not data:
        seen = learner.logprobs(turns_to_data(probe), temperature).logprobs
        gaps = _differences([turn.logprobs for turn in probe], seen)
        gap = finite(fmean(map(abs, gaps))) if gaps else None
        idle = {"loss": 0.0, "grad_norm": 0.0, "updates": 0, "flat_tokens": 0, "computed_tokens": 0}
        return {**idle, "logprob_gap": gap, "kl": None}
    reference = None
    if algo.kl:
        reference = learner.logprobs(data, temperature, reference=True).logprobs
        data = [replace(d, reference_logprobs=r) for d, r in zip(data, reference, strict=True)]
    passes, norms = [], []
    for _ in range(algo.updates):
        passes.append(learner.forward_backward(data, PolicyLoss(algo), temperature))
        norms.append(learner.optim_step(adam))
        data = [replace(d, old_logprobs=o) for d, o in zip(data, passes[0].logprobs, strict=True)]
    applied = [norm for norm in norms if math.isfinite(norm)]
    if len(applied) < len(norms):
        log.warning("a gradient was not finite, so its update was skipped")
    first = passes[0]
    gaps = _differences([datum.sampler_logprobs or [] for datum in data], first.logprobs)
    drift = _differences(reference or first.logprobs, first.logprobs)
    return {
        "loss": finite(fmean(p.loss for p in passes)),
        "grad_norm": fmean(applied) if applied else None,
        "updates": len(applied),
        "flat_tokens": first.flat_tokens,
        "computed_tokens": first.computed_tokens,
        "logprob_gap": finite(fmean(map(abs, gaps))),
        "kl": finite(fmean(math.expm1(min(d, 80)) - d for d in drift)) if reference else None,
    }


def _differences(a: Sequence[Sequence[float]], b: Sequence[Sequence[float]]) -> list[float]:
    return [x - y for xs, ys in zip(a, b, strict=True) for x, y in zip(xs, ys, strict=True)]


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
