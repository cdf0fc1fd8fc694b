"""Prefix caching: a conversation's next turn reuses the KV cache of its earlier turns."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from stemloop.model.prefix_tree import MicroBatch
from stemloop.model.tree_attention import LayerSpec, TreeAttention


class PrefixCache:
    """An LRU trie of tokens, each with a slot in a KV pool. Valid for one version of the weights.

    A path is touched from its end back to the root, so the token to evict is always a leaf.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pool: Tensor | None = None  # [layers, 2, kv_heads, capacity, dim]
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()  # by (parent's slot, token)

    def find(self, tokens: Sequence[int]) -> list[int]:
        """The slots of the longest prefix that is cached."""
        slots = [-1]
        for token in tokens:
            if (slot := self._slots.get((slots[-1], token))) is None:
                break
            slots.append(slot)
        self._touch(tokens, slots[1:])
        return slots[1:]

    def add(self, tokens: Sequence[int], source: Tensor, places: Sequence[int]) -> None:
        """`source[..., places, :]` has the keys and values of the last `len(places)` tokens."""
        slots = self.find(tokens)
        known, skipped = len(slots), len(tokens) - len(places)
        if known < skipped or not (new := tokens[known : self.capacity]):
            return
        for token in new:
            full = len(self._slots) == self.capacity
            slot = self._slots.popitem(last=False)[1] if full else len(self._slots)
            self._slots[slots[-1] if slots else -1, token] = slot
            slots.append(slot)
        self._touch(tokens, slots)
        if self.pool is None:
            self.pool = source.new_empty(*source.shape[:3], self.capacity, source.shape[4])
        pairs = [slots[known:], list(places[known - skipped :][: len(new)])]
        to, of = torch.tensor(pairs, device=source.device)
        self.pool.index_copy_(3, to, source.index_select(3, of))

    def _touch(self, tokens: Sequence[int], slots: list[int]) -> None:
        for i in reversed(range(len(slots))):
            self._slots.move_to_end((slots[i - 1] if i else -1, tokens[i]))


class PrefillAttention(TreeAttention):
    """Attention for a micro-batch of prompts, which computes only the nodes that are not cached.

    After `run`, `kv` is [layers, 2, kv_heads, nodes, dim], for all nodes from the root on.
    """

    def __init__(
        self,
        batch: MicroBatch,
        prompts: Sequence[Sequence[int]],
        cache: PrefixCache,
        layers: int,
        device: torch.device,
    ) -> None:
        super().__init__(batch, {}, device)
        self.cache, self.layers = cache, layers
        prefix_tokens = list(prompts[next(iter(batch.paths))][: batch.prefix_length])
        tokens = prefix_tokens + batch.tokens
        self.paths: dict[tuple[int, ...], list[int]] = {}
        for path in set(map(tuple, batch.paths.values())):
            nodes = [*range(batch.prefix_length), *(batch.prefix_length + node for node in path)]
            self.paths[tuple(tokens[node] for node in nodes)] = nodes
        cached: dict[int, int] = {}
        for prefix, nodes in self.paths.items():
            cached |= zip(nodes, cache.find(prefix), strict=False)
        self.last = {i: batch.prefix_length + batch.paths[i][-1] for i in batch.ends}
        for node in self.last.values():  # computed again, since logits are not cached
            cached.pop(node, None)
        self.uncached = [node for node in range(len(tokens)) if node not in cached]
        as_tensor = self.positions.new_tensor
        self._cached, self._slots = as_tensor(list(cached)), as_tensor(list(cached.values()))
        self.queries = as_tensor(self.uncached)
        self.tokens = as_tensor([tokens[node] for node in self.uncached])

    def store(self) -> None:
        for prefix, nodes in sorted(self.paths.items()):
            self.cache.add(prefix, self.kv, nodes)

    def _add_prefix(self, layer: LayerSpec, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer.index == 0:
            self.kv = k.new_empty(self.layers, 2, len(k), len(self.positions), k.shape[2])
        own = self.kv[layer.index]
        own.index_copy_(2, self.queries, torch.stack([k, v]))
        if self.cache.pool is not None and len(self._cached):
            own.index_copy_(
                2, self._cached, self.cache.pool[layer.index].index_select(2, self._slots)
            )
        return own[0], own[1]
