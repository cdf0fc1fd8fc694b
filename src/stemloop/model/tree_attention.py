"""Attention over a prefix tree, in which each token attends to itself and its ancestors.

The model is transformers' own class. We register an attention function with transformers, and pass
an `AttentionBackend` through the model as a keyword argument. Each layer then calls its `attend`.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from stemloop.model.lm_head import softcap
from stemloop.model.path_cache import PathCache
from stemloop.model.prefix_tree import MicroBatch
from stemloop.model.tiled_attention import Tile, tiled_attention


@dataclass(frozen=True)
class LayerSpec:
    """The attention settings of one layer."""

    index: int
    scale: float
    window: int | None  # the sliding window, in positions
    softcap: float | None

    @property
    def reach(self) -> int:
        """The window, or else a distance that no sequence has and that is exact in fp32."""
        return self.window or 2**24

    def cap(self, scores: Tensor) -> Tensor:
        return softcap(scores, self.softcap)


class AttentionBackend(Protocol):
    @property
    def gpu_kernels(self) -> bool:
        """Whether the layers should run compiled kernels."""

    def attend(self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q and the result are [tokens, heads, dim]. k and v are [tokens, kv_heads, dim]."""


def use_tree_attention(model: Any) -> None:
    """Make the model's text layers call the `attention_backend` that `run_decoder` passes."""
    AttentionInterface.register(name := "stemloop_tree", _attention)
    model.set_attn_implementation({"text_config": name} if model.config.sub_configs else name)


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, dim]
    key: Tensor,  # [1, kv_heads, tokens, dim]
    value: Tensor,
    attention_mask: None,
    *,
    attention_backend: AttentionBackend,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    layer = LayerSpec(module.layer_idx, scaling, sliding_window, softcap)
    with torch.autocast(q.device.type, enabled=False):
        return attention_backend.attend(layer, q, k, v)[None], None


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

    Nodes are numbered from the root, so the prefix comes first. Queries are processed in tiles of
    consecutive nodes. Apart from its own nodes, a tile needs only the ancestors of its first node,
    so its cost grows with the depth of the tree, not with its size.
    """

    gpu_kernels = False
    padding = 0  # the nodes that it may read beyond the last one

    def __init__(self, batch: MicroBatch, cache: PathCache, device: torch.device) -> None:
        self.cache, self.prefix_length = cache, batch.prefix_length
        self.tile_size = 128 if device.type == "cpu" else 1024
        self.tokens = torch.tensor(batch.tokens, device=device)  # [queries]
        self.positions = torch.tensor(batch.positions, device=device)
        self.subtree_end = torch.tensor(batch.subtree_end, device=device)
        self.nodes = batch.prefix_length + len(batch.tokens)
        self._handles: list[Tensor] | None = None  # see `PathBuffer.append`
        self._tiles: dict[int | None, list[Tile]] = {}  # by window; layers share them

    def run(self, decoder: nn.Module) -> tuple[Tensor, list[Tensor]]:
        """The hidden states, [queries, hidden], and the handles of the keys and values."""
        self._handles = handles = []
        hidden = run_decoder(decoder, self.tokens, self.positions, self)
        self._handles = None  # gradient checkpointing calls `attend` again
        return hidden, handles

    def attend(self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.dtype != torch.float32 and layer.softcap is None and not self.gpu_kernels:
            # Centre the keys: the softmax stays the same, and smaller scores lose less to rounding.
            if not self.prefix_length:
                self.cache.centres[layer.index] = k.detach().mean(0)
            k = k - self.cache.centres[layer.index]
        keys, values = self.cache.buffers(layer.index, k)
        k, key_handle = keys.append(k, self.prefix_length, self.nodes)
        v, value_handle = values.append(v, self.prefix_length, self.nodes)
        if self._handles is not None:
            self._handles += key_handle, value_handle
        return self._kernel(layer, q, k, v)

    def _kernel(self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q and the result are [queries, heads, dim]. k and v are [kv_heads, nodes, dim]."""
        if layer.window not in self._tiles:
            starts = range(0, len(self.tokens), self.tile_size)
            self._tiles[layer.window] = [self._tile(at, layer.reach, q.dtype) for at in starts]
        return tiled_attention(q, k, v, self._tiles[layer.window], layer.scale, layer.softcap)

    def _tile(self, start: int, reach: int, dtype: torch.dtype) -> Tile:
        """Its mask leaves out the leading keys that all its queries see, such as a long prefix."""
        prefix, device = self.prefix_length, self.tokens.device
        rows = slice(start, min(start + self.tile_size, len(self.tokens)))
        queries, positions = torch.arange(rows.start, rows.stop, device=device), self.positions[rows]
        first = min(max(int(positions.min()) + 1 - reach, 0), prefix)
        unmasked = prefix if int(positions.max()) - first < reach else first
        # From here on, nodes are numbered as the queries are, so those of the prefix are negative.
        keys = torch.arange(unmasked - prefix, rows.stop, device=device)
        own = keys.clamp(min=0)
        key_positions = self.positions[own].where(keys >= 0, keys + prefix)
        is_ancestor = (keys <= queries[:, None]) & (queries[:, None] < self.subtree_end[own])
        visible = (is_ancestor | (keys < 0)) & (positions[:, None] - key_positions < reach)
        used = visible.any(0)
        nodes, visible = keys[used] + prefix, visible[:, used]
        first, before = (first, unmasked - first) if unmasked > first else (int(nodes[0]), 0)
        in_run = int((nodes == first + before + torch.arange(len(nodes), device=device)).sum())
        visible = visible[:, None, int(visible.all(0).cumprod(0).sum()) :]
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return Tile(rows, (slice(first, first + before + in_run), nodes[in_run:]), mask)
