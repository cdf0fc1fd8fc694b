"""Fitting a training pass into the free memory: its token budget, and where it checkpoints.

`stemloop plan` makes the same choice, so importing this module must not import torch.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from stemloop.model.policy import Policy

MIN_BUDGET = 256  # tokens; below that, checkpointing is faster than smaller micro-batches
SHARE = {"cuda": 0.8}  # of the free memory; elsewhere it is half, since other programs need some
PLAIN_LAYERS = 2.5  # they keep so many times `Policy.activation_bytes`


@dataclass(frozen=True)
class MemoryPlan:
    token_budget: int
    max_kept: float  # tokens whose activations may be kept at once; the rest are checkpointed


@dataclass(frozen=True)
class TokenBytes:
    """What one token costs a training pass, over all layers."""

    activations: float  # unless it is checkpointed
    inputs: int  # of the layers, which checkpointing keeps
    kv: float  # its keys and values, and their fp32 gradients

    @classmethod
    def of(
        cls, activation_bytes: int, is_fused: bool, input_size: int, kv_bytes: int, itemsize: int
    ) -> "TokenBytes":
        activations = activation_bytes * (1 if is_fused else PLAIN_LAYERS)
        return cls(activations, 4 * input_size, kv_bytes * (1 + 4 / itemsize))

    def tokens_in(self, free: float, device_type: str, gradients: float, longest: int) -> float:
        """The tokens whose activations fit, if `gradients` bytes are still to be allocated."""
        room = free * SHARE.get(device_type, 0.5) - gradients
        return (room - longest * (self.inputs + self.kv)) / self.activations


def choose_plan(tokens: float, budget: int, checkpointing: bool | None) -> MemoryPlan:
    """For a device that has room for the activations of so many `tokens`."""
    if checkpointing:
        return MemoryPlan(budget, 0)
    while budget > MIN_BUDGET and budget > tokens:  # by halves, so that it seldom varies
        budget //= 2
    return MemoryPlan(budget, tokens if checkpointing is None else float("inf"))


def plan_memory(policy: "Policy", longest: int) -> MemoryPlan:
    """For a batch whose longest sequence has `longest` tokens."""
    inputs = policy.config.num_hidden_layers * policy.config.hidden_size
    cost = TokenBytes.of(
        policy.activation_bytes, policy.is_fused, inputs, policy.kv_bytes, policy.dtype.itemsize
    )
    trained = () if policy.has_adapter else policy.model.parameters()
    gradients = sum(_local_bytes(p) for p in trained if p.grad is None)
    tokens = cost.tokens_in(free_bytes(policy.device), policy.device.type, gradients, longest)
    return choose_plan(tokens, policy.token_budget, policy.gradient_checkpointing)


def free_bytes(device: "torch.device") -> int:
    from stemloop.model import hardware  # it imports torch

    return hardware.free_bytes(device)


def _local_bytes(parameter: object) -> int:
    """Under FSDP, this rank holds only its shard."""
    return int(getattr(parameter, "_local_tensor", parameter).nbytes)  # type: ignore[attr-defined]
