"""Decoding in a few fixed shapes, each of which is recorded once as a CUDA graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stemloop.model.tree_attention import LayerSpec, run_decoder
from stemloop.sampler.cuda_graphs import GraphRecorder, Work
from stemloop.sampler.decode_batch import DecodeBatch
from stemloop.sampler.kv_pool import PAD_READ, PAD_WRITE, KVPool, PooledDecodeBatch


class BatchShape(NamedTuple):
    rows: int
    shared: int  # tokens of the prefixes and prompts, which all rows attend to in one product
    own: int  # sampled tokens of a row


SMALLEST = BatchShape(16, 512, 64)
MAX_SCORES = 2**22  # rows x shared tokens: a head's scores
MAX_PADDING = 4  # rows x generated tokens, as a multiple of the cache's budget


def _shape(batches: Sequence[DecodeBatch], rows: int, own: int) -> BatchShape:
    """Each size is rounded up to a power of two."""
    prefixes = {batch.prefix for batch in batches if batch.prefix}
    shared = sum(len(prefix.tokens) for prefix in prefixes) + sum(len(b.positions) for b in batches)
    sizes = zip((rows, shared, own), SMALLEST, strict=True)
    return BatchShape(*(max(1 << (size - 1).bit_length(), least) for size, least in sizes))


class StaticAttention:
    """Attention for one new token per row. Its input tensors are refilled in place each step."""

    def __init__(self, pool: KVPool, shape: BatchShape) -> None:
        self.pool, new = pool, pool.positions.new_empty
        self.inputs, self.new_slots = new(2, shape.rows), new(shape.rows)
        self.tokens, self.positions = self.inputs
        self.shared, self.own = new(shape.shared), new(shape.rows, shape.own)
        self.visible = new(shape.rows, shape.shared, dtype=torch.bool)
        self._masks: dict[int | None, Tensor] = {}

    def fill(self, batches: Sequence[PooledDecodeBatch]) -> None:
        tokens = [row[0].tokens[-1] for batch in batches for row in batch.rows]
        positions = [position for batch in batches for position in batch.next_positions()]
        padding = [0] * (len(self.tokens) - len(tokens))
        self.inputs.copy_(torch.tensor([tokens + padding, positions + padding]))
        self.new_slots.fill_(PAD_WRITE)
        self.shared.fill_(PAD_READ)
        self.own.fill_(PAD_READ)
        self.visible.fill_(False)
        row = column = 0
        prefixes = {}
        for batch in batches:
            rows = slice(row, row := row + len(batch.rows))
            if prefix := batch.prefix:
                if prefix not in prefixes:
                    prefixes[prefix] = slice(column, column := column + len(prefix.tokens))
                    self.shared[prefixes[prefix]] = self.pool.slots[prefix]
                self.visible[rows, prefixes[prefix]] = True
            nodes = slice(column, column := column + len(batch.positions))
            self.shared[nodes] = self.pool.slots[batch][: len(batch.positions)]
            self.visible[rows, nodes] = batch.visible
            table = batch.table[: len(batch.rows), : batch.length + 1]
            self.own[rows, : batch.length + 1], self.new_slots[rows] = table, table[:, -1]

    def run(self, decoder: nn.Module) -> Tensor:
        self.pool.positions.index_copy_(0, self.new_slots, self.positions)
        hidden = run_decoder(decoder, self.tokens, self.positions, self)
        self._masks.clear()
        return hidden

    def attend(self, layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kv = self.pool.kv[layer.index]
        kv.index_copy_(2, self.new_slots, torch.stack([k, v]))
        shared_k, shared_v = kv.index_select(2, self.shared)
        own_k, own_v = kv.index_select(2, self.own.flatten()).unflatten(2, self.own.shape)
        q = q * layer.scale
        parts = [(q.flatten(1, 2) @ shared_k.mT).unflatten(1, q.shape[1:3]), q @ own_k.mT]
        # Not -inf, because a padding row has all its keys masked.
        scores = layer.cap(torch.cat(parts, -1)).masked_fill_(self._mask(layer.window), -1e30)
        on_shared, on_own = scores.softmax(-1).split([len(self.shared), self.own.shape[1]], -1)
        out: Tensor = (on_shared.flatten(1, 2) @ shared_v).view(q.shape)
        return out.add_(on_own @ own_v)

    def _mask(self, window: int | None) -> Tensor:
        """[rows, 1, shared + own]: true for the keys that are masked."""
        if window not in self._masks:
            visible = torch.cat([self.visible, self.own != PAD_READ], 1)
            if window is not None:
                slots = torch.cat([self.shared.expand_as(self.visible), self.own], 1)
                visible &= self.positions[:, None] - self.pool.positions[slots] < window
            self._masks[window] = ~visible[:, None]
        return self._masks[window]


class StaticDecoder:
    """Runs decode steps as CUDA graphs. The model's weights may change, but only in place."""

    def __init__(self, decoder: nn.Module, budget: int) -> None:
        self.decoder, self.budget = decoder, budget
        self.reset()

    def reset(self) -> None:
        self.pool: KVPool | None = None
        self.steps: dict[BatchShape, tuple[StaticAttention, Work]] = {}

    def fits(self, batches: Sequence[DecodeBatch]) -> bool:
        """Whether a step's scratch memory stays small, even if every reply runs to its limit."""
        replies = sum(len(row) for batch in batches for row in batch.rows)
        shape = _shape(batches, replies, max(batch.longest for batch in batches))
        padded = max(MAX_PADDING * self.budget, SMALLEST.rows * SMALLEST.own)
        return shape.rows * shape.shared <= MAX_SCORES and shape.rows * shape.own <= padded

    def step(self, batches: Sequence[PooledDecodeBatch]) -> Tensor:
        """[rows, hidden], in the batches' order. The next step overwrites it."""
        self.pool = self.pool or KVPool(batches[0].prompts, self.budget)
        if self.pool.hold(batches):
            self.steps.clear()
            self.recorder = GraphRecorder(self.pool.kv.device)
        rows = sum(len(batch.rows) for batch in batches)
        shape = _shape(batches, rows, max(batch.length for batch in batches) + 1)
        attention, work = self.steps.get(shape) or (StaticAttention(self.pool, shape), None)
        attention.fill(batches)
        if work is None:
            decoder = self.decoder  # not self: a cycle would keep the graphs' memory
            work = self.recorder.record(lambda: attention.run(decoder))
            self.steps[shape] = attention, work
        return work()[:rows]
