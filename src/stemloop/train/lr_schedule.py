"""The learning rate of each step."""

import math

from stemloop.records import AdamParams
from stemloop.train.config import OptimConfig


def adam_at(step: int, steps: int, peak: float, optim: OptimConfig) -> AdamParams:
    """Steps count from 1. None has a rate of 0, which would waste its batch."""
    if step <= optim.warmup_steps:
        factor = step / optim.warmup_steps
    else:
        done = (step - 1 - optim.warmup_steps) / (steps - optim.warmup_steps)
        shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        factor = shapes[optim.schedule]
    betas = (optim.beta1, optim.beta2)
    return AdamParams(peak * factor, betas, optim.eps, optim.weight_decay, optim.grad_clip)
