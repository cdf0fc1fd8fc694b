"""The shape of any model, found by building it on the meta device, where tensors have no data.

The code that loads a model also prepares this one, so nothing here depends on its family.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from stemloop.backends.engines.compatibility import check_servable, without_experts
from stemloop.launchers.plan.model_shape import LayerCache, ModelShape, Saved
from stemloop.launchers.plan.saved_tensors import trace_saved
from stemloop.model import quantised
from stemloop.model.adapters import add_adapter
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.fused_layer import fuse_layers
from stemloop.model.loading import check_4bit
from stemloop.model.policy import Layout, Policy
from stemloop.model.pretrained import (
    build_meta_model,
    load_hf_config,
    load_tokenizer,
    translate_load_errors,
)
from stemloop.model.resolve import ModelSource
from stemloop.model.structure import active_experts, expert_weights, fits_cuda_graphs, layer_widths
from stemloop.model.swap import put_on_tree
from stemloop.model.trial import try_on_tree


@dataclass(frozen=True, kw_only=True)
class MetaShape(ModelShape):
    source: ModelSource
    config: Any
    # The search for a fix asks for the same things many times.
    _models: dict[str, Any] = field(default_factory=dict)
    _saved: dict[tuple[str, int], Saved | None] = field(default_factory=dict)

    def check(self, backend: BackendConfig, lora: LoraConfig | None) -> None:
        super().check(backend, lora)
        if self.stored_in_4bit:
            check_4bit(self.source, backend, full=bool(lora and not lora.rank))
        elif backend.quantize != "none" and quantised.stored_settings(self.config):
            quantised.loading_options(self.source, self.config, "auto", in_4bit=True)

    def lora_for_engine(self, lora: LoraConfig, engine: str) -> LoraConfig | None:
        check_servable(self.source, lora, engine)
        return without_experts(self.source, lora, engine)

    def adapter_params(self, lora: LoraConfig) -> int:
        return _count(p for p in self._trainable(lora).parameters() if p.requires_grad)

    def saved(self, lora: LoraConfig, itemsize: int, residual_itemsize: int) -> Saved | None:
        if expert_weights(model := self._trainable(lora)):
            itemsize = residual_itemsize  # experts compute in the dtype of their weights
        if (key := (repr(lora), itemsize)) not in self._saved and not self.why_plain:
            _prepare_for_tree(self.source, model)
            self._saved[key] = trace_saved(model, itemsize)
        return self._saved.get(key)

    def _trainable(self, lora: LoraConfig) -> Any:
        if repr(lora) not in self._models:
            model = build_meta_model(self.config).to(torch.bfloat16).eval()
            if lora.rank:
                with torch.device("meta"):
                    model = add_adapter(model, self.source, lora, 0).get_base_model()
            self._models[repr(lora)] = model
        return self._models[repr(lora)]


def meta_shape(source: ModelSource) -> MetaShape:
    config = load_hf_config(source)
    quantised.check_supported(source, config)
    with translate_load_errors(source.name):
        return _measure(source, config)


def _measure(source: ModelSource, config: Any) -> MetaShape:
    model, text, trial = build_meta_model(config), config.get_text_config(), try_on_tree(config)
    layout, settings = trial if isinstance(trial, Layout) else Layout.estimate(text), text.to_dict()
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    layer_params = [_count(layer.parameters()) for layer in layers]
    head = model.get_output_embeddings()
    linears = [m for m in model.modules() if isinstance(m, nn.Linear | Conv1D) and m is not head]
    own = set(model.get_decoder().modules()).intersection(linears)
    active = active_experts(model)
    inputs = [m.nx if isinstance(m, Conv1D) else m.in_features for m in own]
    inputs += [active * min(model.get_parameter(name).shape[1:]) for name in expert_weights(model)]

    def state_size(kind: str) -> int:
        return sum(size for key, size in layout.states.items() if key[1] == kind)

    return MetaShape(
        layers=text.num_hidden_layers,
        hidden=text.hidden_size,
        intermediate=max(inputs, default=text.hidden_size),
        heads=(getattr(text, "num_attention_heads", 1), max(layout.kv.values())[0]),
        vocabulary=text.vocab_size,
        context=getattr(text, "max_position_embeddings", None) or 2**31,
        parameters=model.num_parameters(),
        layer_params=max(layer_params, default=0),
        outer_params=model.num_parameters() - _count(nn.ModuleList(layers).parameters()),
        linear_params=_count(m.weight for m in own if isinstance(m, nn.Linear)),
        quantisable_params=_count(m.weight for m in linears),
        widths=layer_widths(model),
        kv=LayerCache.of(settings, layout.kv.items()),
        conv_size=state_size("conv"),
        scan_size=state_size("scan"),
        stored_in_bfloat16=config.dtype == torch.bfloat16,
        stored_in_4bit=quantised.is_stored_in_4bit(config),
        why_plain=None if isinstance(trial, Layout) else trial,
        has_graphs=fits_cuda_graphs(model.get_decoder()),
        is_fusable=isinstance(trial, Layout) and _prepare_for_tree(source, model),
        source=source,
        config=config,
    )


def _prepare_for_tree(source: ModelSource, model: Any) -> bool:
    """Swap its layers as loading does, and return whether they were fused."""
    put_on_tree(model)
    policy = Policy(
        model,
        None,
        partial(load_tokenizer, source),
        torch.device("cpu"),  # which has every fast path
        torch.bfloat16,
        uses_prefix_tree=True,
        layout=Layout({}),
        token_budget=0,
        cache_tokens=None,
        activation_bytes=0,
        gpu_kernels=True,  # so that the layers take torch's operators, and not the CPU's kernels
    )
    return fuse_layers(policy)


def _count(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
