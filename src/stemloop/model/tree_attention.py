"""Attention over a prefix tree, plugged into transformers' own model classes."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from stemloop.model.onednn import has_onednn
from stemloop.model.prefix_tree import Pack
from stemloop.model.tiled_attention import Tile, onednn_attention

KeyValues = dict[int, tuple[Tensor, Tensor]]  # by layer, each [kv_heads, tokens, head_dim]


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    index: int
    scale: float
    window: int | None
    softcap: float | None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Layout(Protocol):
    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q is [kv_heads, tokens, group, dim], as is the result; k, v [kv_heads, tokens, dim]."""


def register() -> str:
    """Offer tree attention to transformers, and return the name to select it by."""
    AttentionInterface.register("stemloop_tree", _attention)
    return "stemloop_tree"


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # Query heads that share a key head become extra rows, so keys are never repeated.
    q = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).to(value.dtype)
    layer = Layer(module.layer_idx, scaling, sliding_window, softcap)
    out = layout.attend(layer, q, key[0].to(value.dtype), value[0])
    return out.transpose(0, 1).flatten(1, 2)[None], None


def hidden_states(decoder: nn.Module, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """Run the layers on [tokens], giving [tokens, hidden]."""
    out = decoder(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
    )
    hidden: Tensor = out.last_hidden_state[0]
    return hidden


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as something to add to attention scores."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class PackLayout:
    """Attention for one pack, in tiles of consecutive nodes.

    Outside itself a tile needs only the ancestors of its first node, so the cost follows the
    tree's depth, not its size. `seen` keeps each layer's keys and values, context included.
    """

    def __init__(self, pack: Pack, context: KeyValues, device: torch.device, keep: bool) -> None:
        self.context, self.keep, self.depth = context, keep, pack.depth
        self.tile = 128 if device.type == "cpu" else 1024
        self.seen: KeyValues = {}
        self.tokens = torch.tensor(pack.tokens, device=device)
        self.positions = torch.tensor([*range(pack.depth), *pack.positions], device=device)
        ends = [len(pack.tokens)] * pack.depth + pack.subtree_end
        self.subtree_end = torch.tensor(ends, device=device) + pack.depth
        self.queries = torch.arange(pack.depth, len(ends), device=device)  # the nodes to run
        self._tiles: dict[int | None, list[Tile]] = {}

    def run(self, decoder: nn.Module) -> Tensor:
        hidden = hidden_states(decoder, self.tokens, self.positions[self.queries], self)
        self.keep = False  # gradient checkpointing runs the layers again
        return hidden

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[queries, keys]: is the key an ancestor of the query, or the query itself?"""
        return (keys <= queries[:, None]) & (queries[:, None] < self.subtree_end[keys])

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = self._with_context(layer, k, v)
        if self.keep:
            self.seen[layer.index] = k, v
        return self._mix(layer, q, k, v)

    def _mix(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer.window not in self._tiles:
            self._tiles[layer.window] = self._plan(layer.window, q.shape[2], q.dtype)
        tiles = self._tiles[layer.window]
        if layer.softcap is None and has_onednn(q):
            return onednn_attention(q * layer.scale, k, v, tiles)
        parts = [
            _masked_attention(layer, rows.flatten(1, 2), tile.take(k), tile.take(v), tile.mask)
            for rows, tile in zip(q.split(self.tile, 1), tiles, strict=True)
        ]
        return torch.cat(parts, 1).view(q.shape)

    def _with_context(self, layer: Layer, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self.depth:
            return k, v
        above_k, above_v = self.context[layer.index]
        return torch.cat([above_k, k], 1), torch.cat([above_v, v], 1)

    def _plan(self, window: int | None, group: int, dtype: torch.dtype) -> list[Tile]:
        """The tiles, which all layers with this window share."""
        nodes = torch.arange(len(self.positions), device=self.positions.device)
        tiles = []
        for start in range(0, len(self.queries), self.tile):
            rows = slice(start, start + self.tile)
            queries = self.queries[rows]
            visible = self.visible(queries, nodes)
            if window is not None:
                visible &= self.positions[queries, None] - self.positions < window
            keys = visible.any(0).nonzero()[:, 0]
            # CUDA's kernel would copy the mask for each layer unless its rows are aligned.
            padded = F.pad(visible[:, keys], (0, -len(keys) % 16))
            mask = additive(padded, dtype).repeat_interleave(group, 0)[:, : len(keys)]
            first, last = int(keys[0]), int(keys[-1])
            span = slice(first, last + 1) if last - first < len(keys) else keys
            seen_by_all = int(padded.all(0).cumprod(0).sum()) if padded.is_cpu else 0
            tiles.append(Tile(rows, span, mask, seen_by_all))
        return tiles


def _masked_attention(layer: Layer, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    if layer.softcap is None:
        return F.scaled_dot_product_attention(q[None], k[None], v[None], mask, scale=layer.scale)[0]
    scores = layer.cap(q @ k.mT * layer.scale) + mask
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
