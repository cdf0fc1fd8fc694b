"""Attention sinks, as in gpt-oss: each head has a learned score for a key whose value is zero."""

import torch
from torch import Tensor


def with_sinks(out: Tensor, logsumexps: Tensor, sinks: Tensor | None) -> Tensor:
    """Scale [..., heads, dim] by the share of the softmax that the sinks leave to the real keys."""
    if sinks is None:
        return out
    return (out * torch.sigmoid(logsumexps - sinks.float())[..., None]).to(out.dtype)
