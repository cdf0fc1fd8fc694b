"""The KV cache of all live replies as one tensor, whose address a CUDA graph can rely on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stemloop.sampler.decode_batch import DecodeBatch, SharedPrefix

PAD_READ, PAD_WRITE = 0, 1  # the slots that padding reads, and writes
Owner = SharedPrefix | DecodeBatch  # of slots


class PooledDecodeBatch(DecodeBatch):
    """A `DecodeBatch` whose lanes are tables of pool slots, so a fork copies no KV entries."""

    kv: Tensor  # the pool's
    table: Tensor  # [lanes, tokens]

    def _lane(self, lane: int) -> tuple[Tensor, Sequence[int]]:
        return self.kv, self.table[lane, : self.length].tolist()

    def _move(self, lane: int, to: int) -> None:
        self.table[to, : self.length] = self.table[lane, : self.length]


class KVPool:
    """One slot per token. It grows on demand, and beyond `budget` only if a batch needs that."""

    def __init__(self, like: Tensor, budget: int) -> None:
        self.budget = budget
        # [layers, 2, kv_heads, slots, dim]
        self.kv = like.new_zeros(*like.shape[:3], 2, like.shape[4])
        self.positions = torch.zeros(2, dtype=torch.long, device=like.device)
        self.slots: dict[Owner, Tensor] = {}
        self._free = self.positions[:0]

    def hold(self, batches: Sequence[PooledDecodeBatch]) -> bool:
        """Keep these batches and their prefixes, and free the rest. True if it reallocated."""
        sizes: dict[Owner, int] = {b.prefix: len(b.prefix.tokens) for b in batches if b.prefix}
        sizes |= {batch: batch.size for batch in batches}
        if gone := [owner for owner in self.slots if owner not in sizes]:
            self._free = torch.cat([*map(self.slots.pop, gone), self._free])
        needed = sum(sizes.values())
        if moved := needed > len(self.positions) - 2:
            self._grow(2 * needed if 4 * needed < self.budget else max(needed, self.budget))
        for batch in batches:
            if (prefix := batch.prefix) and prefix not in self.slots:
                positions = torch.arange(sizes[prefix], device=self.kv.device)
                self._place(prefix, sizes[prefix], prefix.kv, positions)
            if batch not in self.slots:
                spare = self._place(batch, batch.size, batch.prompts, batch.positions)
                batch.table = spare.view(batch.lanes, -1).clone()
                del batch.prompts
            batch.kv = self.kv
        return moved

    def _place(self, owner: Owner, size: int, kv: Tensor, positions: Tensor) -> Tensor:
        """Take `size` slots, fill the first ones, and return the rest."""
        self.slots[owner], self._free = self._free[:size].clone(), self._free[size:]
        filled, spare = self.slots[owner].tensor_split([len(positions)])
        self.kv.index_copy_(3, filled, kv)
        self.positions.index_copy_(0, filled, positions)
        return spare

    def _grow(self, capacity: int) -> None:
        old, new = len(self.positions), capacity + 2
        self.kv = torch.nn.functional.pad(self.kv, (0, 0, 0, new - old))
        self.positions = torch.nn.functional.pad(self.positions, (0, new - old))
        self._free = torch.cat([self._free, torch.arange(old, new, device=self.kv.device)])
