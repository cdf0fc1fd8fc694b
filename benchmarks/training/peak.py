"""How fast this machine multiplies matrices, and how much of that a step needs."""

import time

import torch

from benchmarks.common import precision
from stemloop.launchers.plan.read_shape import read_shape
from stemloop.model.onednn import linear
from stemloop.model.resolve import resolve_model


def gflops(device: str, dtype: str) -> float:
    """The best rate over a fifth of a second, in five tries of each of torch's kernels."""
    size, kind = 1024 if device == "cpu" else 8192, getattr(torch, precision.resolve(dtype, device))
    a, b = torch.randn(2, size, size, device=device, dtype=kind)
    rates = []
    for multiply in (linear, torch.nn.functional.linear) * 5:
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < 0.2:
            multiply(a, b)[0, 0].item()
            count += 1
        rates.append(2 * size**3 * count / (time.perf_counter() - start) / 1e9)
    return max(rates)


def needed_gflop(model: str, computed_tokens: int, sampled_tokens: int) -> float:
    """Two forward passes over the step's tree and one back, without attention or the adapter."""
    shape = read_shape(resolve_model(model).root.folder, model)
    layers = shape.linear_params * computed_tokens
    return 3 * 2 * (layers + shape.lm_head_params * sampled_tokens) / 1e9
