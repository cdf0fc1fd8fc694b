"""The optimizer updates on one batch."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from stemloop.algo.losses import PolicyLoss
from stemloop.config import GrpoConfig
from stemloop.protocols import Learner
from stemloop.records import Adam, Datum, Json, Turn

log = logging.getLogger("stemloop")


def update(
    learner: Learner, data: list[Datum], adam: Adam, config: GrpoConfig, probe: Turn
) -> Json:
    """Train on `data`. With nothing to train on, `probe` still checks the sampler."""
    algo, temperature = config.algo, config.temperature
    if not data:
        weights = [0.0] * len(probe.prompt) + [1.0] * len(probe.tokens)
        seen = learner.logprobs([Datum([*probe.prompt, *probe.tokens], weights)], temperature)
        gap = fmean(map(abs, _differences([probe.logprobs], seen.logprobs)))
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
        "loss": _finite(fmean(p.loss for p in passes)),
        "grad_norm": fmean(applied) if applied else None,
        "updates": len(applied),
        "flat_tokens": first.flat_tokens,
        "computed_tokens": first.computed_tokens,
        "logprob_gap": _finite(fmean(map(abs, gaps))),
        "kl": _finite(fmean(math.expm1(min(d, 80)) - d for d in drift)) if reference else None,
    }


def _differences(a: Sequence[Sequence[float]], b: Sequence[Sequence[float]]) -> list[float]:
    return [x - y for xs, ys in zip(a, b, strict=True) for x, y in zip(xs, ys, strict=True)]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
