"""The states of recurrent and convolution layers, each of which sums up the path to one slot.

A state is far larger than a token's keys, so only a few slots have one: where a reply stands, where
one ended, and where prompts part. From any other slot, a reply goes back to the nearest state above
it and computes the tokens between again. Each draft token gets a state of its own, so one that is
rejected has changed nothing.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from stemloop.model.segments import Segments, StateKey

EMPTY = 0  # the row of the state before the first token


class StateCache:
    """It holds `limit` states, or more if one pass needs them. The least recently used go first."""

    in_place = True

    def __init__(self, limit: int, device: torch.device) -> None:
        self.limit, self.device = limit, device
        self.pools: dict[StateKey, Tensor] = {}  # each [size + 1, ...]
        self.rows: dict[int, int] = {}  # by slot, in order of use
        self.kept: set[int] = set()  # slots whose states stay when no reply stands on them
        self.size = 0
        self._free: list[int] = []

    def segments(self, slots: list[int], before: list[int], wanted: Collection[int]) -> Segments:
        """Plan a pass over `slots`, whose parents are `before`. `wanted` slots get a state."""
        row_of = {slot: row for row, slot in enumerate(slots)}
        parents, read = list[int](), set(wanted)
        for row, parent in enumerate(before):
            if row and slots[row - 1] == parent:
                parents.append(row - 1)
            elif parent in row_of or parent < 0:
                parents.append(row_of.get(parent, ~EMPTY))
            else:
                self.rows[parent] = self.rows.pop(parent)
                parents.append(~self.rows[parent])
                read.add(parent)
        saved = (slot for slot in row_of if slot in wanted or slot in self.kept)
        new = [slot for slot in saved if slot not in self.rows]
        self._make_room(len(new), read)
        self.rows |= {slot: self._free.pop() for slot in new}
        return Segments(parents, {row_of[slot]: self.rows[slot] for slot in new}, self, self.device)

    def prune(self, held: Collection[int]) -> None:
        """Drop the states that replies have moved on from, and those of rejected drafts."""
        self.drop([slot for slot in self.rows if slot not in self.kept and slot not in held])

    def drop(self, slots: Sequence[int]) -> None:
        self._free += [self.rows.pop(slot) for slot in slots if slot in self.rows]
        self.kept.difference_update(slots)

    def _make_room(self, count: int, needed: set[int]) -> None:
        if (excess := len(self.rows) + count - self.limit) > 0:
            self.drop([slot for slot in self.rows if slot not in needed][:excess])
        if (lacking := count - len(self._free)) > 0:
            size = max(min(2 * self.size, self.limit), self.size + lacking)
            self._free[:0] = range(size, self.size, -1)
            self.size = size

    def pool(self, key: StateKey, empty: Tensor) -> Tensor:
        """One layer's states, grown to the present size."""
        old = self.pools.get(key)
        if old is None or len(old) <= self.size:
            old = empty.new_zeros(1, *empty.shape[1:]) if old is None else old
            self.pools[key] = old.new_empty(self.size + 1, *old.shape[1:])
            self.pools[key][: len(old)] = old
        return self.pools[key]

    def write(self, key: StateKey, ids: Tensor, states: Tensor) -> None:
        self.pools[key].index_copy_(0, ids, states)
