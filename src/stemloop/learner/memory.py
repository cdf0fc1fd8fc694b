"""Fitting a training pass into the free memory: its token budget, and where it checkpoints."""

from dataclasses import dataclass

from stemloop.model.hardware import free_bytes
from stemloop.model.policy import Policy

MIN_BUDGET = 256  # tokens; below that, checkpointing is faster than smaller micro-batches
SHARE = {"cuda": 0.8}  # of the free memory; elsewhere it is half, since other programs need some
PLAIN_LAYERS = 2.5  # they keep so many times `Policy.activation_bytes`


@dataclass(frozen=True)
class MemoryPlan:
    token_budget: int
    max_kept: float  # tokens whose activations may be kept at once; the rest are checkpointed


def plan_memory(policy: Policy, longest: int) -> MemoryPlan:
    """For a batch whose longest sequence has `longest` tokens."""
    room = free_bytes(policy.device) * SHARE.get(policy.device.type, 0.5)
    if not policy.has_adapter:  # the gradients are still to come
        room -= sum(_local_bytes(p) for p in policy.model.parameters() if p.grad is None)
    # Even with checkpointing: each layer's input, the keys and values, and their fp32 gradients.
    inputs = 4 * policy.config.num_hidden_layers * policy.config.hidden_size
    room -= longest * (inputs + policy.kv_bytes * (1 + 4 / policy.dtype.itemsize))
    tokens = room / policy.activation_bytes / (1 if policy.is_fused else PLAIN_LAYERS)
    if policy.gradient_checkpointing:
        return MemoryPlan(policy.token_budget, 0)
    budget = policy.token_budget
    while budget > MIN_BUDGET and budget > tokens:  # by halves, so that it seldom varies
        budget //= 2
    return MemoryPlan(budget, tokens if policy.gradient_checkpointing is None else float("inf"))


def _local_bytes(parameter: object) -> int:
    """Under FSDP, this rank holds only its shard."""
    return int(getattr(parameter, "_local_tensor", parameter).nbytes)  # type: ignore[attr-defined]
