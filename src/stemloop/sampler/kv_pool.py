"""The keys and values of all replies under way, in one tensor that a CUDA graph can point at."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stemloop.sampler.decode_batch import Cohort, Stem

BLANK, SCRAP = 0, 1  # the slots that padding reads, and writes


class PooledCohort(Cohort):
    """Its lanes hold the numbers of slots, so a fork shares its tokens and copies none."""

    kv: Tensor  # the pool's
    table: Tensor  # [lanes, tokens]

    def _lane(self, lane: int) -> tuple[Tensor, Sequence[int]]:
        return self.kv, self.table[lane, : self.length].tolist()

    def _move(self, lane: int, to: int) -> None:
        self.table[to, : self.length] = self.table[lane, : self.length]


class Pool:
    """A slot per token. It grows with demand, past `budget` only for a cohort that needs more."""

    def __init__(self, like: Tensor, budget: int) -> None:
        self.budget = budget
        self.kv = like.new_zeros(
            *like.shape[:3], 2, like.shape[4]
        )  # [layers, 2, heads, slots, dim]
        self.positions = torch.zeros(2, dtype=torch.long, device=like.device)
        self.slots: dict[Stem | Cohort, Tensor] = {}
        self._free = self.positions[:0]

    def hold(self, cohorts: Sequence[PooledCohort]) -> bool:
        """Keep these and their stems, and nothing else. True if the tensors had to move."""
        sizes: dict[Stem | Cohort, int] = {c.stem: len(c.stem.tokens) for c in cohorts if c.stem}
        sizes |= {cohort: cohort.size for cohort in cohorts}
        if gone := [owner for owner in self.slots if owner not in sizes]:
            self._free = torch.cat([*map(self.slots.pop, gone), self._free])
        needed = sum(sizes.values())
        if moved := needed > len(self.positions) - 2:
            self._grow(2 * needed if 4 * needed < self.budget else max(needed, self.budget))
        for cohort in cohorts:
            if (stem := cohort.stem) and stem not in self.slots:
                positions = torch.arange(sizes[stem], device=self.kv.device)
                self._place(stem, sizes[stem], stem.kv, positions)
            if cohort not in self.slots:
                spare = self._place(cohort, cohort.size, cohort.prompts, cohort.positions)
                cohort.table = spare.view(cohort.lanes, -1).clone()
                del cohort.prompts
            cohort.kv = self.kv
        return moved

    def _place(self, owner: Stem | Cohort, size: int, kv: Tensor, positions: Tensor) -> Tensor:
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
