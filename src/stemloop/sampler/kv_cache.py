"""The KV cache: one pool of token slots under a reference-counted prefix tree.

A slot stands for a token and everything before it, so a prefix that sequences share is stored
once. A sequence holds the slots on its path. Slots that nobody holds are idle: they stay cached
for a later prompt until the room is needed. The pool starts empty, and doubles as tokens arrive.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stemloop.model.hardware import free_bytes
from stemloop.model.policy import Policy
from stemloop.sampler.batch import Slots
from stemloop.sampler.limits import max_states, memory_share
from stemloop.sampler.state_cache import StateCache

PADDING_SLOT = 0  # takes the keys of a CUDA graph's unused rows
MIN_SLOTS = 1024
NO_SLOTS = np.zeros(0, np.int32)


def max_cache_tokens(policy: Policy, held: int = 0) -> int:
    """`backend.cache_tokens`, or a share of the memory that is free or `held` in tokens already."""
    free = free_bytes(policy.device) - _max_states(policy) * policy.state_bytes
    room = max(free, 0) // policy.kv_bytes + held
    if policy.cache_tokens:
        return min(policy.cache_tokens, room)
    share = max(int(room * memory_share(policy.device.type == "cuda")), 4)
    # Rounded down to two binary digits, so that a resumed run makes the same batches.
    return share - share % (1 << share.bit_length() - 2)


def _max_states(policy: Policy) -> int:
    if not policy.state_bytes:
        return 0
    return max_states(policy.device.type != "cpu", free_bytes(policy.device), policy.state_bytes)


class KVCache:
    def __init__(self, policy: Policy, first_size: int = 0) -> None:
        self.policy, self.first_size = policy, max(first_size, MIN_SLOTS)
        self.kv: dict[int, Tensor] = {  # by layer, each [slots, 2, kv_heads, dim]
            layer: torch.empty(0, 2, *shape, dtype=policy.dtype, device=policy.device)
            for layer, shape in policy.layout.kv.items()
        }
        self.states = StateCache(_max_states(policy), policy.device) if policy.state_bytes else None
        self.moves = 0  # how often the tensors were reallocated
        self._root, self._clock = -1, 0
        self._children: dict[tuple[int, int], int] = {}  # by (parent's slot, token)
        self._edges: dict[int, tuple[int, int]] = {}  # the reverse
        self._free: list[int] = []
        # By slot. The padding slot is always held.
        self.computed_in = np.zeros(1, np.int64)  # the pass that wrote its keys, or 0
        self._holders = np.ones(1, np.int64)
        self._depth, self._last_used, self._wanted = np.zeros((3, 1), np.int64)

    @property
    def size(self) -> int:
        return len(self._holders) - 1

    def child(self, slot: int, token: int) -> int | None:
        return self._children.get((slot, token))

    def parent(self, slot: int) -> int:
        """It is negative for the first token of a path."""
        return self._edges[slot][0]

    def extend(self, path: Slots, tokens: Sequence[int], force: bool = False) -> Slots | None:
        """Hold slots for the tokens that follow `path`, and return the longer path.

        It returns None if they don't fit. With `force`, the pool grows beyond its limit instead.
        """
        parent, slots = path.item(-1) if len(path) else self._root, []
        for token in tokens:
            if (slot := self._children.get((parent, token))) is None:
                break
            slots.append(parent := slot)
        found, has_room = np.array(slots, np.int32), False
        self._holders[found] += 1  # first, so that making room does not evict them
        try:
            has_room = self._make_room(len(tokens) - len(found), force)
        finally:
            if not has_room:
                self._holders[found] -= 1
        if not has_room:
            return None
        for token in tokens[len(found) :]:
            slots.append(slot := self._free.pop())
            self._children[parent, token], self._edges[slot] = slot, (parent, token)
            self._holders[slot], self._depth[slot] = 1, len(path) + len(slots)
            parent = slot
        return np.concatenate([path, np.array(slots, np.int32)])

    def release(self, slots: Slots, wanted: bool = False) -> None:
        """Let go of a path, or of its end. A `wanted` path is likely to be continued."""
        self._clock += 1
        self._holders[slots] -= 1
        self._last_used[slots] = self._clock
        self._wanted[slots] |= wanted

    def invalidate(self) -> None:
        """Start a new tree, since the weights have changed. Paths that are held stay readable."""
        self._root -= 1
        self._wanted[:] = False

    def evict_all(self) -> None:
        self._evict(self._idle(), self.size)

    def _idle(self) -> Slots:
        return np.flatnonzero((self._holders == 0) & (self._depth > 0)).astype(np.int32)

    def _make_room(self, count: int, force: bool) -> bool:
        if (lacking := count - len(self._free)) <= 0:
            return True
        idle = self._idle()
        unwanted = len(idle) - np.count_nonzero(self._wanted[idle])
        if unwanted < max(lacking, self.size // 4):
            needed = 2 ** math.ceil(math.log2(self.size + lacking))
            doubled = max(2 * self.size, needed, self.first_size)
            self._grow(min(doubled, max_cache_tokens(self.policy, self.size)))
        if (lacking := count - len(self._free) - len(idle)) > 0:
            if not force:
                return False
            if lacking * self.policy.kv_bytes > free_bytes(self.policy.device):
                raise MemoryError("this sequence's keys and values don't fit")
            self._grow(self.size + lacking + MIN_SLOTS // 8)
        if (lacking := count - len(self._free)) > 0:
            self._evict(idle, max(lacking, self.size // 64))
        return True

    def _evict(self, idle: Slots, count: int) -> None:
        """Unwanted slots go first, then the least recently used. Children precede their parents."""
        order = np.lexsort((-self._depth[idle], self._last_used[idle], self._wanted[idle]))
        evicted = np.sort(idle[order[:count]])[::-1]  # so that a path's slots tend to be in order
        for slot in evicted.tolist():
            del self._children[self._edges.pop(slot)]
            self._free.append(slot)
        if self.states:
            self.states.drop(evicted.tolist())
        self.computed_in[evicted] = self._depth[evicted] = self._wanted[evicted] = 0

    def _grow(self, size: int) -> None:
        if (extra := size - self.size) <= 0:
            return
        self.moves += 1
        for layer, old in self.kv.items():  # one at a time, so that the copy needs little room
            self.kv[layer], used = old.new_empty(size + 1, *old.shape[1:]), old[: self.size + 1]
            self.kv[layer][: len(used)] = used
        self._free[:0] = range(size, self.size, -1)
        columns = self.computed_in, self._holders, self._depth, self._last_used, self._wanted
        self.computed_in, self._holders, self._depth, self._last_used, self._wanted = (
            np.pad(column, (0, extra)) for column in columns
        )
