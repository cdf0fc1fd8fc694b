"""`Policy`: a loaded model, with the settings that the sampler and the learner run it with."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from peft import PeftModel
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from stemloop.model import quantised
from stemloop.model.adapters import restore_adapter, save_adapter
from stemloop.model.full_weights import restore_weights, save_whole
from stemloop.model.grammar.matchers import Matchers, matchers_of
from stemloop.model.segments import StateKey
from stemloop.model.stop_tokens import save_tokenizer


@dataclass(frozen=True)
class Layout:
    """What a model caches, and what it does to its logits. trial.py measures it."""

    kv: dict[int, tuple[int, int]]  # the key/value heads and their size, by attention layer
    states: dict[StateKey, int] = field(default_factory=dict)  # the size of each recurrent state
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @classmethod
    def estimate(cls, config: Any) -> "Layout":
        """For the plain pass, which needs only a rough size of its cache."""
        settings = config.to_dict()
        heads = getattr(config, "num_attention_heads", 1)
        dim = settings.get("head_dim") or config.hidden_size // heads
        shape = settings.get("num_key_value_heads") or heads, dim
        return cls(dict.fromkeys(range(config.num_hidden_layers), shape))


@dataclass(frozen=True)
class Policy:
    model: Any  # a transformers model, or a PeftModel around one
    tokenizer: Any  # None in worker processes, since only the driver handles text
    load_tokenizer: Callable[[], Any]
    device: torch.device
    dtype: torch.dtype  # to compute in
    uses_prefix_tree: bool
    layout: Layout
    token_budget: int  # per forward pass
    cache_tokens: int | None  # the most that the KV cache holds; None follows the free memory
    activation_bytes: int  # roughly what the backward pass keeps for one token
    is_fused: bool = False  # see fused_layer.py
    gpu_kernels: bool = False
    gradient_checkpointing: bool | None = False  # None: where memory is short

    def __str__(self) -> str:
        path = "prefix tree" if self.uses_prefix_tree else "plain pass"
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}, {path}"

    @property
    def hf_model(self) -> Any:
        """The transformers model, without peft's wrapper but with the adapter's layers."""
        return self.model.get_base_model() if self.has_adapter else self.model

    @property
    def has_adapter(self) -> bool:
        return isinstance(self.model, PeftModel)

    @property
    def config(self) -> Any:
        """The config of the text model."""
        return self.hf_model.config.get_text_config()

    @property
    def kv_bytes(self) -> int:
        """The size of one token's keys and values."""
        return 2 * sum(map(math.prod, self.layout.kv.values())) * self.dtype.itemsize

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent states."""
        itemsize = {"conv": self.dtype.itemsize, "scan": 4}
        return sum(size * itemsize[kind] for (_, kind), size in self.layout.states.items())

    @property
    def decoder(self) -> nn.Module:
        return cast(nn.Module, self.hf_model.get_decoder())

    @property
    def lm_head(self) -> Any:
        return self.hf_model.get_output_embeddings()

    @cached_property
    def matchers(self) -> Matchers:
        """A worker loads the tokenizer only now, for its first grammar."""
        return matchers_of(self.tokenizer or self.load_tokenizer())

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def autocast(self) -> AbstractContextManager[Any]:
        """Full fine-tuning keeps fp32 weights, so that small updates survive, and autocasts."""
        if self.is_fused or self.lm_head.weight.dtype == self.dtype:  # fused layers cast their own
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def set_checkpointing(self, on: bool) -> None:
        """transformers checkpoints a layer only in training mode. Submodules stay in eval mode."""
        for layer in self._layers:
            layer.training = on

    @cached_property
    def _layers(self) -> list[nn.Module]:
        return [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]

    def replica(self) -> "Policy":
        """A copy that shares the frozen weights, and has its own trained weights."""
        full = not self.has_adapter
        tensors = {
            id(p): nn.Parameter(p.detach().to(self.dtype if full else p.dtype, copy=True))
            if p.requires_grad
            else p
            for p in self.model.parameters()
        }
        return replace(self, model=copy.deepcopy(self.model, tensors).eval())

    def save(self, folder: Path, state: dict[str, Any] | None = None) -> None:
        """Save the adapter or the full model. If `state` is given, save those tensors instead."""
        if self.has_adapter:
            save_adapter(self.model, folder, state)
            if quantised.is_4bit(self.hf_model):
                quantised.mark_adapter(folder, self.dtype)
        else:
            save_whole(self.model, folder, state)
        if self.tokenizer is not None:
            save_tokenizer(self.tokenizer, folder)

    def restore(self, folder: Path) -> None:
        (restore_adapter if self.has_adapter else restore_weights)(self.model, folder)
