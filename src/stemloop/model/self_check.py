"""The check that the GPU kernels pass at start: they must agree with the plain pass on this card.

It runs on random weights of the model's shape, so it works for a model that is sharded or
quantised, and compiles the kernels that the model then uses.
"""

import copy
import logging
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from stemloop.errors import first_line
from stemloop.model.compiled import PREPARING
from stemloop.model.fused_layer import fuse_layers
from stemloop.model.policy import Policy
from stemloop.model.swap import put_on_tree
from stemloop.model.trial import VOCABULARY, small_copy

log = logging.getLogger("stemloop")

Probe = Callable[[Policy, list[list[int]]], Tensor]  # numbers that a policy gives for sequences
TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.15}  # of the error, relative to the numbers

_passed: dict[object, bool] = {}  # a server makes many samplers and learners for one model


def with_checked_kernels(policy: Policy, purpose: str, probe: Probe) -> Policy:
    """`policy`, but without GPU kernels if they fail or if `probe` finds them wrong."""
    if not policy.gpu_kernels:
        return policy
    key = purpose, policy.config.to_json_string(), policy.device, policy.dtype, policy.has_adapter
    if key not in _passed:
        try:
            with PREPARING:
                _compare(policy, probe)
            _passed[key] = True
        except Exception as error:
            _passed[key] = False
            log.warning(
                "%s runs without GPU kernels, which is slower: %s", purpose, first_line(error)
            )
    return replace(policy, gpu_kernels=_passed[key])


@torch.inference_mode(False)
@torch.enable_grad()
def _compare(policy: Policy, probe: Probe) -> None:
    rng = random.Random(0)
    prefix = rng.choices(range(VOCABULARY), k=150)
    sequences = [prefix + rng.choices(range(VOCABULARY), k=length) for length in (3, 40, 140)]
    small = replace(policy, token_budget=160, cache_tokens=None, gradient_checkpointing=False)
    plain = replace(small, model=_small_model(policy), uses_prefix_tree=False, is_fused=False)
    fast = replace(small, model=copy.deepcopy(plain.model))
    put_on_tree(fast.hf_model)
    if policy.is_fused:
        fuse_layers(fast)
    elif policy.layout.logit_cap:
        fast = replace(
            fast, layout=replace(fast.layout, logit_cap=fast.config.final_logit_softcapping)
        )
    found, expected = probe(fast, sequences), probe(replace(plain, gpu_kernels=False), sequences)
    error = float((found - expected).norm() / expected.norm())
    if not error < TOLERANCE[policy.dtype]:
        raise ValueError(f"their results differ from the plain pass by {error:.0%}")


def _small_model(policy: Policy) -> Any:
    """Two layers are enough if they are fused, since those are all alike but for their window."""
    if not policy.is_fused:
        return small_copy(policy.hf_model.config).to(policy.device, policy.dtype)
    config = copy.deepcopy(policy.config)
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [min(kinds), max(kinds)]
    config.num_hidden_layers, config.vocab_size, config.pad_token_id = 2, VOCABULARY, None
    config.initializer_range = config.hidden_size**-0.5  # so that attention matters to the result
    config.__dict__.pop("quantization_config", None)
    devices = [policy.device] if policy.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.device(policy.device):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            config, dtype=policy.lm_head.weight.dtype, attn_implementation="eager"
        )
        if policy.has_adapter:
            adapter = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, adapter)
    return model.eval()
