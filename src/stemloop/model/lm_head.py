"""The chunked LM head: log-probs from hidden states, without a [tokens, vocabulary] tensor.

Only the nodes that predict a trained token are projected onto the vocabulary, a chunk at a time.
No chunk's logits are kept for the backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stemloop.model.hardware import has_fast_bfloat16
from stemloop.model.layer_ops import softcap
from stemloop.model.onednn import has_onednn, linear, matmul_nt, pack, panel_linear
from stemloop.model.token_masks import mask_bias

CHUNK_LOGITS = 2**23  # 32 MB in fp32
# GPUs take larger chunks: below about 300 rows, reading the weight costs more than the product.
CHUNK_MULTIPLIER = {"cuda": 8, "mps": 4}

Masks = Sequence[bytes | None]  # one for each row, as in token_masks.py; or empty


def score_logits(logits: Tensor, rows: Tensor, targets: Tensor, entropy: bool) -> Tensor:
    """Score the token `targets[i]` under `logits[rows[i]]`. `logits` is [rows, vocabulary].

    Returns [targets, 2]: the token's log-prob, and the row's entropy (0 unless `entropy` is set).
    """
    logprobs = logits.log_softmax(-1)
    picked = logprobs[rows, targets]
    if not entropy:
        return torch.stack([picked, torch.zeros_like(picked)], 1)
    logprobs = logprobs.clamp(min=-1e4)  # a masked token has -inf, and 0 * inf is NaN
    return torch.stack([picked, -(logprobs.exp() * logprobs).sum(-1)[rows]], 1)


def apply_masks(logits: Tensor, masks: Masks) -> Tensor:
    """Set the logits of the tokens that each row's mask rules out to -inf."""
    if not any(masks):
        return logits
    return logits + mask_bias(masks, logits.shape[1], logits.device).to(logits.dtype)


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The LM head's weight in the compute dtype if `project` can use that, and else in fp32."""
    nvidia = weight.is_cuda and not torch.version.hip
    if (nvidia and torch.cuda.get_device_capability(weight.device)[0] >= 8) or (
        weight.is_cpu and has_fast_bfloat16()
    ):
        return weight.to(dtype)
    return weight.float()


def _mixed_matmul(
    hidden: Tensor, weight: Tensor, packed: Tensor | None = None, masks: Masks = ()
) -> Tensor:
    """`hidden @ weight.T` in bf16 with an fp32 result. bf16 would round a logit of 20 by 0.06."""
    if not weight.is_cpu:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    from stemloop.model.cpu_kernels.logits import refine_logits

    rounded = matmul_nt(hidden, weight if packed is None else packed)
    # Masked first, so that it is the likeliest of the allowed tokens that are refined.
    return refine_logits(apply_masks(rounded, masks), hidden, weight)


class _MixedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, masks: Masks) -> Tensor:
        hidden = hidden.to(weight.dtype)
        ctx.save_for_backward(hidden, weight)
        return _mixed_matmul(hidden, weight, masks=masks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        needs_hidden, needs_weight, _ = ctx.needs_input_grad
        grad = grad.to(weight.dtype)
        return (
            matmul_nt(grad, weight.T) if needs_hidden else None,
            grad.T @ hidden if needs_weight else None,
            None,
        )


def project(hidden: Tensor, weight: Tensor, masks: Masks = ()) -> Tensor:
    """From fp32 [rows, hidden] to fp32 logits, with a weight from `cast_weight`.

    The logits that `masks` rule out may have any value.
    """
    if weight.dtype == torch.float32:
        return linear(hidden, weight)
    logits: Tensor = _MixedMatmul.apply(hidden, weight, masks)  # type: ignore[no-untyped-call]
    return logits


class PackedLMHead:
    """The LM head for sampling. It keeps its weight cast, and on x86 packed."""

    def __init__(self, layer: Any, cap: float | None, scale: float = 1.0) -> None:
        self.layer, self.cap, self.scale = layer, cap, scale
        self.linear: Callable[[Tensor], Tensor] | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        self.linear = self.linear or self._build()
        logits = softcap(self.linear(hidden), self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def _build(self) -> Callable[[Tensor], Tensor]:
        weight = cast_weight(self.layer.weight.detach(), self.layer.weight.dtype)
        if panels := panel_linear(weight):
            dtype = weight.dtype  # so that the unpacked weight is not kept
            return lambda hidden: panels(hidden.to(dtype), torch.float32)
        packed = pack(weight) if has_onednn(weight) else weight
        if weight.dtype == torch.float32:
            return lambda hidden: matmul_nt(hidden.float(), packed)
        return lambda hidden: _mixed_matmul(hidden, weight, packed)

    def update(self) -> None:
        if self.layer.weight.requires_grad:
            self.free()

    def free(self) -> None:
        self.linear = None


@dataclass(frozen=True)
class ChunkedLMHead:
    weight: Tensor  # [vocabulary, hidden], from `cast_weight`
    cap: float | None  # the soft cap on logits
    temperature: float
    entropy: bool  # whether to compute entropies

    def score(self, hidden: Tensor, nodes: Tensor, targets: Tensor, masks: Masks = ()) -> Tensor:
        """Score the token `targets[i]` as the successor of `nodes[i]`. `nodes` must be sorted.

        `hidden` is [all nodes, hidden], and the result is [targets, 2], as in `score_logits`. Where
        the tree branches, a node has several targets, but it is projected only once for each of
        their `masks`, if equal ones are neighbours.
        """
        is_new = torch.ones_like(nodes, dtype=torch.bool)
        is_new[1:] = nodes[1:] != nodes[:-1]
        if any(masks):
            is_new[1:] |= is_new.new_tensor([a != b for a, b in pairwise(masks)])
            masks = list(compress(masks, is_new.tolist()))
        distinct, rows = nodes[is_new], is_new.cumsum(0) - 1
        size = max(CHUNK_LOGITS // len(self.weight), 1) * CHUNK_MULTIPLIER.get(
            hidden.device.type, 1
        )
        targets_per_chunk = torch.bincount(rows // size).tolist()
        chunks = zip(
            hidden[distinct].float().split(size),
            (rows % size).split(targets_per_chunk),
            targets.split(targets_per_chunk),
            (masks[start : start + size] for start in range(0, len(distinct), size)),
            strict=True,
        )
        if self.weight.requires_grad or self.entropy:  # the backward pass recomputes the logits
            parts = [checkpoint(self._score_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        else:
            parts = [self._score_chunk_frozen(*chunk) for chunk in chunks]
        return torch.cat(parts)

    def _logits(self, hidden: Tensor, masks: Masks) -> Tensor:
        logits = apply_masks(softcap(project(hidden, self.weight, masks), self.cap), masks)
        return logits if self.temperature == 1 else logits / self.temperature

    def _score_chunk(self, hidden: Tensor, rows: Tensor, targets: Tensor, masks: Masks) -> Tensor:
        return score_logits(self._logits(hidden, masks), rows, targets, self.entropy)

    def _score_chunk_frozen(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, masks: Masks
    ) -> Tensor:
        """Like `_score_chunk` for a frozen weight, but the backward pass needs no logits.

        log p(target) = logit(target) - logit(first) + log p(first), where `first` is the row's
        first target. The gradient of the last term with respect to `hidden` is only [rows, hidden],
        so we compute it now. That gives a cheap surrogate with the same gradient as the log-prob.
        """
        if not hidden.requires_grad:
            return self._score_chunk(hidden, rows, targets, masks)
        starts = torch.searchsorted(rows, torch.arange(len(hidden) + 1, device=rows.device))
        first = targets[starts[:-1]]
        if self.weight.is_cpu and self.weight.dtype == torch.bfloat16 and self.cap is None:
            value, grad = self._cross_entropy_on_cpu(hidden.detach(), starts, targets, masks)
        else:
            value, grad = self._cross_entropy(hidden.detach(), rows, targets, first, masks)
        base = self._token_logits(hidden, first) + (hidden * grad).sum(-1)
        surrogate = self._token_logits(hidden[rows], targets) - base[rows]
        # The bracket is zero, and only carries the gradient.
        return torch.stack([value + (surrogate - surrogate.detach()), torch.zeros_like(value)], 1)

    def _cross_entropy(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, first: Tensor, masks: Masks
    ) -> tuple[Tensor, Tensor]:
        """The targets' log-probs, and for each row the gradient of -log p(first)."""
        logits = self._logits(hidden.requires_grad_(), masks)
        values = logits.detach()
        probs = values.softmax(-1)
        value = values[rows, targets] - (values.amax(-1) - probs.amax(-1).log())[rows]
        # Before the product, since bf16 rounds a probability of 0.999 to 1 but keeps -0.001.
        probs[torch.arange(len(probs), device=probs.device), first] -= 1
        return value, torch.autograd.grad(logits, hidden, probs)[0]

    def _cross_entropy_on_cpu(
        self, hidden: Tensor, starts: Tensor, targets: Tensor, masks: Masks
    ) -> tuple[Tensor, Tensor]:
        from stemloop.model.cpu_kernels.logits import cross_entropy_in_place

        hidden, weight, scale = hidden.bfloat16(), self.weight, 1 / self.temperature
        logits = apply_masks(matmul_nt(hidden, weight), masks)
        value = cross_entropy_in_place(logits, hidden, weight, starts, targets, scale)
        return value, matmul_nt(logits, weight.T).float() * scale

    def _token_logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """[rows]: the logit of one token for each row."""
        return softcap((hidden * self.weight[tokens]).sum(-1), self.cap) / self.temperature
