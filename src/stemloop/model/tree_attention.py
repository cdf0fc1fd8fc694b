"""Attention over a prefix tree, in which each token attends to itself and its ancestors.

The model is transformers' own class. We register an attention function with transformers, and pass
an `AttentionBackend` through the model as a keyword argument. Each layer then calls its `attend`.

In shapes, `group` is the number of query heads that share one key/value head.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from stemloop.model.lm_head import softcap
from stemloop.model.onednn import has_onednn
from stemloop.model.prefix_tree import MicroBatch
from stemloop.model.tiled_attention import Tile, onednn_attention

KeyValues = dict[int, tuple[Tensor, Tensor]]  # by layer, each [kv_heads, tokens, head_dim]


@dataclass(frozen=True)
class LayerSpec:
    """The attention settings of one layer."""

    index: int
    scale: float
    window: int | None  # the sliding window, in positions
    softcap: float | None

    def cap(self, scores: Tensor) -> Tensor:
        return softcap(scores, self.softcap)


class AttentionBackend(Protocol):
    def attend(self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q and the result: [kv_heads, tokens, group, dim]. k and v: [kv_heads, tokens, dim]."""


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
    # Query heads are grouped by their key/value head, so keys and values need not be repeated.
    q = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).to(value.dtype)
    layer = LayerSpec(module.layer_idx, scaling, sliding_window, softcap)
    out = attention_backend.attend(layer, q, key[0].to(value.dtype), value[0])
    return out.transpose(0, 1).flatten(1, 2)[None], None  # [1, tokens, heads, dim]


def run_decoder(
    decoder: nn.Module, tokens: Tensor, positions: Tensor, backend: AttentionBackend
) -> Tensor:
    """Run the model's layers on [tokens], and return the hidden states, [tokens, hidden]."""
    inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
    out = decoder(**inputs, use_cache=False, attention_backend=backend)
    hidden: Tensor = out.last_hidden_state[0]
    return hidden


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `visible` is true and -inf elsewhere, to add to attention scores."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class TreeAttention:
    """The attention of one micro-batch, given the keys and values of the prefix above it.

    Nodes are numbered from the root, so the prefix comes first. Queries are processed in tiles of
    consecutive nodes. Apart from its own nodes, a tile needs only the ancestors of its first node,
    so its cost grows with the depth of the tree, not with its size.
    """

    def __init__(self, batch: MicroBatch, prefix_kv: KeyValues, device: torch.device) -> None:
        self.prefix_kv, self.prefix_length = prefix_kv, batch.prefix_length
        self.tile_size = 128 if device.type == "cpu" else 1024
        self.tokens = torch.tensor(batch.tokens, device=device)  # [queries]
        self.positions = torch.tensor([*range(self.prefix_length), *batch.positions], device=device)
        ends = [len(batch.tokens)] * self.prefix_length + batch.subtree_end
        self.subtree_end = torch.tensor(ends, device=device) + self.prefix_length  # [nodes]
        self.queries = torch.arange(self.prefix_length, len(ends), device=device)  # nodes to run
        self._kv_out: KeyValues | None = None
        self._tiles: dict[int | None, list[Tile]] = {}  # by window; layers share them

    def run(self, decoder: nn.Module, kv_out: KeyValues | None = None) -> Tensor:
        """The hidden states, [queries, hidden]. `kv_out` gets the keys and values of all nodes."""
        self._kv_out = kv_out
        hidden = run_decoder(decoder, self.tokens, self.positions[self.queries], self)
        self._kv_out = None  # gradient checkpointing calls `attend` again
        return hidden

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[queries, keys]: whether the key node is the query node or one of its ancestors."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.subtree_end[keys])

    def attend(self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = self._add_prefix(layer, k, v)
        if self._kv_out is not None:
            self._kv_out[layer.index] = k, v
        return self._kernel(layer, q, k, v)

    def _add_prefix(self, layer: LayerSpec, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """From [kv_heads, queries, dim] to [kv_heads, nodes, dim]."""
        if not self.prefix_length:
            return k, v
        prefix_k, prefix_v = self.prefix_kv[layer.index]
        return torch.cat([prefix_k, k], 1), torch.cat([prefix_v, v], 1)

    def _kernel(self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q and the result: [kv_heads, queries, group, dim]. k and v: [kv_heads, nodes, dim]."""
        if layer.window not in self._tiles:
            self._tiles[layer.window] = self._make_tiles(layer.window, q.shape[2], q.dtype)
        tiles = self._tiles[layer.window]
        if layer.softcap is None and has_onednn(q):
            return onednn_attention(q * layer.scale, k, v, tiles)
        parts = [
            _masked_attention(layer, rows.flatten(1, 2), tile.gather(k), tile.gather(v), tile.mask)
            for rows, tile in zip(q.split(self.tile_size, 1), tiles, strict=True)
        ]
        return torch.cat(parts, 1).view(q.shape)

    def _make_tiles(self, window: int | None, group: int, dtype: torch.dtype) -> list[Tile]:
        nodes = torch.arange(len(self.positions), device=self.positions.device)
        tiles = []
        for start in range(0, len(self.queries), self.tile_size):
            rows = slice(start, start + self.tile_size)
            queries = self.queries[rows]
            visible = self.visible(queries, nodes)
            if window is not None:
                visible &= self.positions[queries, None] - self.positions < window
            keys = visible.any(0).nonzero()[:, 0]
            # CUDA's kernel would copy the mask in each layer unless its rows are aligned to 16.
            padded = F.pad(visible[:, keys], (0, -len(keys) % 16))
            mask = additive_mask(padded, dtype).repeat_interleave(group, 0)[:, : len(keys)]
            first, last = int(keys[0]), int(keys[-1])
            span = slice(first, last + 1) if last - first < len(keys) else keys  # slices don't copy
            unmasked = int(padded.all(0).cumprod(0).sum()) if padded.is_cpu else 0
            tiles.append(Tile(rows, span, mask, unmasked))
        return tiles


def _masked_attention(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    if layer.softcap is None:
        return F.scaled_dot_product_attention(q[None], k[None], v[None], mask, scale=layer.scale)[0]
    scores = layer.cap(q @ k.mT * layer.scale) + mask
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
