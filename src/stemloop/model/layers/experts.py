"""Fused experts with a LoRA adapter.

peft adds the adapter to the weights of all experts in every pass. That costs more than a decoding
pass itself, needs their full gradient, and in bf16 rounds the adapter away. Here it stays low-rank.
"""

from functools import cache
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional as F

ALIGNMENT = 8  # `grouped_mm` needs rows of a multiple of 16 bytes


def can_run_low_rank(wrapper: Any, device: torch.device) -> bool:
    experts = wrapper.get_base_layer()
    weight = wrapper.get_param()
    on_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return (
        (on_gpu or device.type == "cpu")
        and hasattr(experts, "has_gate")  # it follows transformers' interface for experts
        and not getattr(experts, "has_post_expert_norm", False)
        and all(size % ALIGNMENT == 0 for size in weight.shape[1:])
    )


class PackedFactors:
    """A sampler's copy of `_factors`, since laying them out takes as long as a decoding pass."""

    def __init__(self) -> None:
        self.of = cache(_factors)

    def free(self) -> None:
        self.of.cache_clear()

    update = free


class LowRankExperts(nn.Module):
    """It takes the place of the outermost of peft's wrappers, one for each adapted weight."""

    packed: PackedFactors | None = None

    def forward(self: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """x is [tokens, hidden]. The `chosen` experts and their weights are [tokens, k]."""
        experts = self.get_base_layer()
        expert, order = chosen.flatten().sort()
        each = torch.arange(len(experts.down_proj), device=x.device)
        ends = torch.searchsorted(expert, each, right=True, out_int32=True)

        def project(name: str, rows: Tensor) -> Tensor:
            """The sum is in fp32, where the adapter's small part survives."""
            weight = getattr(experts, name)
            rows = rows.to(weight.dtype)
            out = F.grouped_mm(rows, weight if experts.is_transposed else weight.mT, offs=ends)
            out = out.float()
            if experts.has_bias:
                out = out + getattr(experts, f"{name}_bias")[expert]
            if factors := (self.packed.of if self.packed else _factors)(self, name, weight.dtype):
                a, b = factors
                out = out + F.grouped_mm(F.grouped_mm(rows, a.mT, offs=ends), b, offs=ends)
            return out

        rows = x.index_select(0, order // chosen.shape[1])
        if experts.has_gate:
            inner = experts._apply_gate(project("gate_up_proj", rows))
        else:
            inner = experts.act_fn(project("up_proj", rows))
        out = project("down_proj", inner).index_select(0, order.argsort())
        return (out.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def _factors(wrapper: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """[experts, rank, in] and, scaled, [experts, rank, out]. The rank is padded with zeros."""
    while isinstance(wrapper, ParamWrapper) and wrapper.parameter_name != name:
        wrapper = wrapper.base_layer
    if not isinstance(wrapper, ParamWrapper) or wrapper.disable_adapters:
        return None
    a: Any = wrapper.lora_A["default"].weight
    b: Any = wrapper.lora_B["default"].weight * wrapper.scaling["default"]
    rank = wrapper.r["default"]
    a, b = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 1, 0)
    padding = 0, 0, 0, -rank % ALIGNMENT
    return F.pad(a.to(dtype), padding), F.pad(b.to(dtype), padding).contiguous()
