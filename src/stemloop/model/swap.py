"""Giving a model's modules the forward passes that run on the prefix tree."""

import re
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from stemloop.model.layers.experts import LowRankExperts, can_run_low_rank
from stemloop.model.layers.gated_delta import GatedDeltaNet
from stemloop.model.layers.longrope import NEVER, LongRope, LongRopeDecoder, longest_short
from stemloop.model.layers.mamba2 import Mamba2
from stemloop.model.layers.short_conv import ShortConv
from stemloop.model.projection import ProjectedLinear, Projection
from stemloop.model.tree_attention import use_tree_attention

# By the end of the class's name. The trial finds out if a new model's layer is not the same.
RECURRENT = {
    "GatedDeltaNet$": GatedDeltaNet,
    "ShortConv$": ShortConv,
    "(Mamba2Mixer|MambaLayer|BambaMixer)$": Mamba2,
}


def swap_forward(module: Any, ours: type) -> None:
    if not isinstance(module, ours):
        module.__class__ = _subclass(ours, module.__class__)


@cache
def _subclass(ours: type, original: type) -> Any:
    """It keeps the name, by which transformers and FSDP find a model's layers."""
    return type(original.__name__, (ours, original), {})


def put_on_tree(model: Any) -> None:
    """Swap every part in which tokens meet. The model then runs only through `run_decoder`."""
    use_tree_attention(model)
    decoder = model.get_decoder()
    for module in decoder.modules():
        for pattern, ours in RECURRENT.items():
            if re.search(pattern, type(module).__name__):
                swap_forward(module, ours)
    if longest_short(decoder.config) != NEVER:
        swap_forward(decoder, LongRopeDecoder)
        swap_forward(decoder.rotary_emb, LongRope)


def speed_up_products(module: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Swap the linear layers and adapted experts within `module`, after any adapter was added."""
    if isinstance(module, ParamWrapper):
        if can_run_low_rank(module, device):
            swap_forward(module, LowRankExperts)
    elif _is_plain_linear(module.base_layer if isinstance(module, lora.Linear) else module, dtype):
        swap_forward(module, ProjectedLinear)
        module.projections, module.compute_dtype = [Projection([module], dtype)], dtype
    elif not isinstance(module, lora.LoraLayer):
        for child in module.children():
            speed_up_products(child, dtype, device)


def _is_plain_linear(module: Any, dtype: torch.dtype) -> bool:
    """Not a quantised one, and not a router that the model keeps in fp32."""
    return type(module) in (nn.Linear, _subclass(ProjectedLinear, nn.Linear)) and (
        module.weight.dtype == dtype or module.weight.requires_grad
    )
