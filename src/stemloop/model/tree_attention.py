"""Attention over a prefix tree, in which each token attends to itself and its ancestors.

The model is transformers' own class. We register an attention function with transformers, and pass
an `AttentionBackend` through the model as a keyword argument. Each layer then calls its `attend`.
"""

from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from stemloop.model.layers.shared_keys import cache_index
from stemloop.model.path_cache import PathCache, PrefixStates
from stemloop.model.prefix_tree import MicroBatch
from stemloop.model.segments import Segments
from stemloop.model.tiles import Kernel, LayerSpec, Tile, Tiles, plain_attention

TILE_QUERIES = {"cpu": 64}  # elsewhere 512


class AttentionBackend(Protocol):
    @property
    def gpu_kernels(self) -> bool:
        """Whether the layers should run compiled kernels."""

    @property
    def segments(self) -> Segments:
        """The same tokens, for recurrent and convolution layers."""

    def attend(self, layer: LayerSpec, q: Tensor, kv: Tensor) -> Tensor:
        """q and the result are [tokens, heads, dim], and kv is [tokens, 2, kv_heads, dim]."""


def choose_kernel(device: torch.device) -> Kernel:
    """The kernel that needs no GPU compiler."""
    if device.type != "cpu":
        return plain_attention
    from stemloop.model.cpu_kernels.attention import cpu_attention

    return cpu_attention


def use_tree_attention(model: Any) -> None:
    """Make the model's text layers call the `attention_backend` that `run_decoder` passes."""
    AttentionInterface.register(name := "stemloop_tree", _attention)
    is_nested = "text_config" in model.config.sub_configs
    model.set_attn_implementation({"text_config": name} if is_nested else name)


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,  # [1, kv_heads, tokens, dim]
    value: Tensor,
    attention_mask: None,
    *,
    attention_backend: AttentionBackend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    dim, value_dim = k.shape[2], v.shape[2]
    layer = LayerSpec(cache_index(module), scaling or dim**-0.5, sliding_window, softcap, s_aux)
    v = F.pad(v, (0, dim - value_dim)) if value_dim < dim else v  # as in latent attention
    with torch.autocast(q.device.type, enabled=False):
        out = attention_backend.attend(layer, q, torch.stack([k, v], 1))
    return (out[..., :value_dim] if value_dim < dim else out)[None], None


def run_decoder(
    decoder: nn.Module, tokens: Tensor, positions: Tensor, backend: AttentionBackend
) -> Tensor:
    """Run the model's layers on [tokens], and return the hidden states, [tokens, hidden]."""
    inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
    out = decoder(**inputs, use_cache=False, attention_backend=backend)
    hidden: Tensor = out.last_hidden_state[0]
    return hidden


class TreeAttention:
    """The attention of one micro-batch. `cache` has the keys and values of the prefix above it.

    Nodes are numbered from the root, so the prefix comes first. A tile is part of one chain of
    nodes, and its keys are that chain's path. So its cost grows with the depth of the tree, and not
    with its size.
    """

    gpu_kernels = False
    padding = 0  # the nodes that it may read beyond the last one

    def __init__(
        self,
        batch: MicroBatch,
        cache: PathCache,
        device: torch.device,
        states: PrefixStates | None = None,
    ) -> None:
        self.batch, self.cache, self.device = batch, cache, device
        self.states = states or PrefixStates()
        self.tokens = torch.tensor(batch.tokens, device=device)
        self.positions = torch.tensor(batch.positions, device=device)
        self.nodes = batch.prefix_length + len(batch.tokens)
        self._handles: list[Tensor] | None = None  # see `PathCache.append`

    def run(self, decoder: nn.Module) -> tuple[Tensor, list[Tensor]]:
        """The hidden states, [tokens, hidden], and the handles of the keys and values."""
        self._handles = handles = list[Tensor]()
        hidden = run_decoder(decoder, self.tokens, self.positions, self)
        self._handles = None  # gradient checkpointing calls `attend` again
        return hidden, handles

    def attend(self, layer: LayerSpec, q: Tensor, kv: Tensor) -> Tensor:
        kv, handle = self.cache.append(layer.index, kv, self.batch.prefix_length, self.nodes)
        if self._handles is not None:
            self._handles.append(handle)
        return self._kernel(layer, q, kv)

    def _kernel(self, layer: LayerSpec, q: Tensor, kv: Tensor) -> Tensor:
        return choose_kernel(self.device)(layer, q, kv, self._tiles)

    @cached_property
    def segments(self) -> Segments:
        last_at: dict[int, int] = {}  # in depth-first order, that is the parent of the next below
        parents = []
        for node, position in enumerate(self.batch.positions):
            parents.append(last_at.get(position - 1, ~0))
            last_at[position] = node
        saved = {len(parents) - 1: 0} if self.batch.is_shared_prefix else {}
        return Segments(parents, saved, self.states, self.device)

    @cached_property
    def _tiles(self) -> Tiles:
        prefix, positions = self.batch.prefix_length, self.batch.positions
        size = TILE_QUERIES.get(self.device.type, 512)
        # In depth-first order, a node continues the chain before it if it is one position deeper.
        starts = [i for i in range(1, len(positions)) if positions[i] != positions[i - 1] + 1]
        table: list[Tile] = []
        paths = [np.arange(prefix, dtype=np.int32)]
        first_key = prefix
        for start, stop in pairwise([0, *starts, len(positions)]):
            own = np.arange(prefix + start, prefix + stop, dtype=np.int32)
            paths.append(np.concatenate([paths[-1][: positions[start]], own]))
            for first in range(start, stop, size):
                queries = min(size, stop - first)
                table.append(Tile(first, queries, first_key, positions[first] + queries, 0, 0))
            first_key += len(paths[-1])
        arrays = np.array(table, np.int32), np.concatenate(paths)
        rows, key_slots = (torch.from_numpy(x).to(self.device) for x in arrays)
        return Tiles(rows, key_slots, self.positions)
