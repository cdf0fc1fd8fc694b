"""Log-probs from hidden states, without ever holding tokens x vocabulary."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stemloop.model.onednn import linear

CHUNK_LOGITS = 2**23  # 32 MB in fp32
# With fewer than some 300 rows, a GPU spends longer reading the weight than multiplying by it.
LARGER_CHUNKS = {"cuda": 8, "mps": 4}


def softcap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def score_logits(logits: Tensor, rows: Tensor, targets: Tensor, entropy: bool) -> Tensor:
    """[pairs, 2]: the log-prob of each (row, target) pair, and the row's entropy (or 0)."""
    logprobs = logits.log_softmax(-1)
    picked = logprobs[rows, targets]
    spread = -(logprobs.exp() * logprobs).sum(-1)[rows] if entropy else torch.zeros_like(picked)
    return torch.stack([picked, spread], 1)


def has_mixed_product(device: torch.device) -> bool:
    """Can it multiply bf16 matrices into fp32?"""
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device)[0] >= 8


def as_factor(weight: Tensor) -> Tensor:
    """The output layer's weight, in the type that `project` is fastest with."""
    mixed = weight.dtype == torch.bfloat16 and has_mixed_product(weight.device)
    return weight if mixed else weight.float()


class _MixedProduct(torch.autograd.Function):
    """`torch.mm` has no backward pass when it is given `out_dtype`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        hidden = hidden.to(weight.dtype)
        ctx.save_for_backward(hidden, weight)
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        for_hidden, for_weight = ctx.needs_input_grad
        grad = grad.to(weight.dtype)
        return (
            torch.mm(grad, weight, out_dtype=torch.float32) if for_hidden else None,
            grad.T @ hidden if for_weight else None,
        )


def project(hidden: Tensor, weight: Tensor) -> Tensor:
    """fp32 logits, from fp32 states and `as_factor`. bf16 would round one of 20 by up to 0.06."""
    if weight.dtype == torch.float32:
        return linear(hidden, weight)
    logits: Tensor = _MixedProduct.apply(hidden, weight)  # type: ignore[no-untyped-call]
    return logits


@dataclass(frozen=True)
class Head:
    """The output layer. Its logits are in fp32, whatever the type of its weight."""

    weight: Tensor  # [vocabulary, hidden]
    cap: float | None
    temperature: float
    entropy: bool

    def score(self, hidden: Tensor, nodes: Tensor, targets: Tensor) -> Tensor:
        """`score_logits` of pairs sorted by node. A node with several targets is projected once."""
        if (weight := as_factor(self.weight)) is not self.weight:
            return replace(self, weight=weight).score(hidden, nodes, targets)
        distinct, rows = nodes.unique_consecutive(return_inverse=True)
        size = max(CHUNK_LOGITS // len(weight), 1) * LARGER_CHUNKS.get(hidden.device.type, 1)
        counts = torch.bincount(rows // size).tolist()
        chunks = zip(
            hidden[distinct].float().split(size),
            (rows % size).split(counts),
            targets.split(counts),
            strict=True,
        )
        if self.weight.requires_grad or self.entropy:
            parts = [checkpoint(self._dense, *chunk, use_reentrant=False) for chunk in chunks]
        else:
            parts = [self._frozen(*chunk) for chunk in chunks]
        return torch.cat(parts)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = softcap(project(hidden, self.weight), self.cap)
        return logits if self.temperature == 1 else logits / self.temperature

    def _dense(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        return score_logits(self._logits(hidden), rows, targets, self.entropy)

    def _frozen(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        """A row's normaliser depends on that row alone, so its slope can be taken at once.

        That saves projecting again in the backward pass.
        """
        if not hidden.requires_grad:
            return self._dense(hidden, rows, targets)
        leaf = hidden.detach().requires_grad_()
        logits = self._logits(leaf)
        logprobs = logits.detach().log_softmax(-1)
        value = logprobs[rows, targets]
        probs, change = logprobs.exp_(), self._logit(hidden[rows], targets)
        if self.weight.dtype != torch.float32:
            # bf16 rounds 0.999 to 1 but keeps -0.001, so the likeliest token's 1 is taken apart.
            top = probs.argmax(-1)
            probs[torch.arange(len(top), device=top.device), top] -= 1
            change = change - self._logit(hidden, top)[rows]
        (slope,) = torch.autograd.grad(logits, leaf, probs)
        change = change - (hidden * slope).sum(-1)[rows]
        return torch.stack([value + (change - change.detach()), torch.zeros_like(value)], 1)

    def _logit(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return softcap((hidden * self.weight[tokens]).sum(-1), self.cap) / self.temperature
