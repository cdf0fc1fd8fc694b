"""Decoding in a few fixed shapes, each of which is recorded once as a CUDA graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stemloop.model.tree_attention import Layer, hidden_states
from stemloop.sampler.cuda_graphs import Recorder, Work
from stemloop.sampler.decode_batch import Cohort
from stemloop.sampler.kv_pool import BLANK, SCRAP, Pool, PooledCohort


class Shape(NamedTuple):
    rows: int
    shared: int  # tokens of stems and prompts, which one product serves to all rows
    own: int  # sampled tokens of a row


SMALLEST = Shape(16, 512, 64)
MOST_PAIRS = 2**22  # rows x shared tokens: a head's scores
MOST_PADDING = 4  # rows x own tokens, over the cache's budget


def _shape(cohorts: Sequence[Cohort], rows: int, own: int) -> Shape:
    """Each size is rounded up to a power of two."""
    stems = {cohort.stem for cohort in cohorts if cohort.stem}
    shared = sum(len(stem.tokens) for stem in stems) + sum(len(c.positions) for c in cohorts)
    sizes = zip((rows, shared, own), SMALLEST, strict=True)
    return Shape(*(max(1 << (size - 1).bit_length(), least) for size, least in sizes))


class StaticLayout:
    """One new token for every row. All that differs between two steps is in these tensors."""

    def __init__(self, pool: Pool, shape: Shape) -> None:
        self.pool, new = pool, pool.positions.new_empty
        self.inputs, self.fresh = new(2, shape.rows), new(shape.rows)
        self.tokens, self.positions = self.inputs
        self.shared, self.own = new(shape.shared), new(shape.rows, shape.own)
        self.visible = new(shape.rows, shape.shared, dtype=torch.bool)
        self._hidden: dict[int | None, Tensor] = {}

    def fill(self, cohorts: Sequence[PooledCohort]) -> None:
        tokens = [row[0].tokens[-1] for cohort in cohorts for row in cohort.rows]
        positions = [position for cohort in cohorts for position in cohort.next_positions()]
        padding = [0] * (len(self.tokens) - len(tokens))
        self.inputs.copy_(torch.tensor([tokens + padding, positions + padding]))
        self.fresh.fill_(SCRAP)
        self.shared.fill_(BLANK)
        self.own.fill_(BLANK)
        self.visible.fill_(False)
        row = column = 0
        stems = {}
        for cohort in cohorts:
            rows = slice(row, row := row + len(cohort.rows))
            if stem := cohort.stem:
                if stem not in stems:
                    stems[stem] = slice(column, column := column + len(stem.tokens))
                    self.shared[stems[stem]] = self.pool.slots[stem]
                self.visible[rows, stems[stem]] = True
            nodes = slice(column, column := column + len(cohort.positions))
            self.shared[nodes] = self.pool.slots[cohort][: len(cohort.positions)]
            self.visible[rows, nodes] = cohort.visible
            table = cohort.table[: len(cohort.rows), : cohort.length + 1]
            self.own[rows, : cohort.length + 1], self.fresh[rows] = table, table[:, -1]

    def run(self, decoder: nn.Module) -> Tensor:
        self.pool.positions.index_copy_(0, self.fresh, self.positions)
        hidden = hidden_states(decoder, self.tokens, self.positions, self)
        self._hidden.clear()
        return hidden

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kv = self.pool.kv[layer.index]
        kv.index_copy_(2, self.fresh, torch.stack([k, v]))
        shared_k, shared_v = kv.index_select(2, self.shared)
        own_k, own_v = kv.index_select(2, self.own.flatten()).unflatten(2, self.own.shape)
        q = q * layer.scale
        parts = [(q.flatten(1, 2) @ shared_k.mT).unflatten(1, q.shape[1:3]), q @ own_k.mT]
        # Finite, since a row of padding sees nothing.
        scores = layer.cap(torch.cat(parts, -1)).masked_fill_(self._mask(layer.window), -1e30)
        on_shared, on_own = scores.softmax(-1).split([len(self.shared), self.own.shape[1]], -1)
        out: Tensor = (on_shared.flatten(1, 2) @ shared_v).view(q.shape)
        return out.add_(on_own @ own_v)

    def _mask(self, window: int | None) -> Tensor:
        """[rows, 1, shared + own]: what a row does not see."""
        if window not in self._hidden:
            visible = torch.cat([self.visible, self.own != BLANK], 1)
            if window is not None:
                slots = torch.cat([self.shared.expand_as(self.visible), self.own], 1)
                visible &= self.positions[:, None] - self.pool.positions[slots] < window
            self._hidden[window] = ~visible[:, None]
        return self._hidden[window]


class StaticDecoder:
    """The decoder's weights may change between steps, but only in place."""

    def __init__(self, decoder: nn.Module, budget: int) -> None:
        self.decoder, self.budget = decoder, budget
        self.reset()

    def reset(self) -> None:
        self.pool: Pool | None = None
        self.steps: dict[Shape, tuple[StaticLayout, Work]] = {}

    def fits(self, cohorts: Sequence[Cohort]) -> bool:
        """Will a step's scratch memory stay small, however these replies go on?"""
        replies = sum(len(row) for cohort in cohorts for row in cohort.rows)
        shape = _shape(cohorts, replies, max(cohort.longest for cohort in cohorts))
        padded = max(MOST_PADDING * self.budget, SMALLEST.rows * SMALLEST.own)
        return shape.rows * shape.shared <= MOST_PAIRS and shape.rows * shape.own <= padded

    def step(self, cohorts: Sequence[PooledCohort]) -> Tensor:
        """[rows, hidden], in the cohorts' order. The next step overwrites it."""
        self.pool = self.pool or Pool(cohorts[0].prompts, self.budget)
        if self.pool.hold(cohorts):
            self.steps.clear()
            self.recorder = Recorder(self.pool.kv.device)
        rows = sum(len(cohort.rows) for cohort in cohorts)
        shape = _shape(cohorts, rows, max(cohort.length for cohort in cohorts) + 1)
        layout, work = self.steps.get(shape) or (StaticLayout(self.pool, shape), None)
        layout.fill(cohorts)
        if work is None:
            decoder = self.decoder  # not self: a cycle would keep the graphs' memory
            work = self.recorder.record(lambda: layout.run(decoder))
            self.steps[shape] = layout, work
        return work()[:rows]
