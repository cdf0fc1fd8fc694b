"""The keys and values of replies that are decoded together."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from stemloop.backends.draws import Reply
from stemloop.model.attention import KeyValues, Layer, additive
from stemloop.records import Sampling


class Cohort:
    """Replies below one prefilled pack, all at the same length.

    The prompts' keys and values are held once, and one product serves every row. A row stands
    for all replies that are equal so far, and owns one lane of the tail, which holds the keys
    and values of its sampled tokens.
    """

    def __init__(
        self,
        prompts: KeyValues,
        positions: Tensor,
        visible: Tensor,
        rows: list[list[Reply]],
        params: Sampling,
    ) -> None:
        """`positions` is [prompt nodes]; `visible` is [rows, prompt nodes]."""
        self.prompts, self.positions, self.visible = prompts, positions, visible
        self.rows, self.params = rows, params
        self.lanes = sum(map(len, rows))
        self.size = len(positions) + self.lanes * params.max_new_tokens
        self.length = 0
        self._masks: dict[int | None, Tensor] = {}

    @cached_property
    def tail(self) -> Tensor:
        """[layers, 2, lanes, kv_heads, tokens, dim], made on first use: waiting costs nothing."""
        heads, _, dim = (key := self.prompts[0][0]).shape
        return key.new_empty(
            len(self.prompts), 2, self.lanes, heads, self.params.max_new_tokens, dim
        )

    def advance(self) -> None:
        """After a draw: fork the rows whose replies parted, and drop the finished ones."""
        lanes: list[list[Reply]] = []
        forks: list[tuple[int, list[Reply]]] = []
        for lane, row in enumerate(self.rows):
            by_token: dict[int, list[Reply]] = {}
            for reply in row:
                if not reply.done(self.params):
                    by_token.setdefault(reply.tokens[-1], []).append(reply)
            first, *others = list(by_token.values()) or [[]]
            lanes.append(first)
            forks += [(lane, other) for other in others]
        # Rows keep their lanes where they can, since a move copies the lane.
        count = sum(map(bool, lanes)) + len(forks)
        movers = forks + [(lane, row) for lane, row in enumerate(lanes) if row and lane >= count]
        self.rows = (lanes + [[] for _ in forks])[:count]
        sources = list(range(count))
        holes = [lane for lane, row in enumerate(self.rows) if not row]
        for hole, (lane, row) in zip(holes, movers, strict=True):
            self.rows[hole], sources[hole] = row, lane
            if self.length:
                self.tail[:, :, hole, :, : self.length] = self.tail[:, :, lane, :, : self.length]
        self.visible = self.visible[sources]
        self._masks.clear()

    def next_positions(self) -> list[int]:
        return [len(row[0].prompt) + self.length for row in self.rows]

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads, rows, group, _ = q.shape
        tail = self.tail[layer.index, :, :rows]
        tail[0, :, :, self.length] = k.transpose(0, 1)
        tail[1, :, :, self.length] = v.transpose(0, 1)
        start = 0 if layer.window is None else max(self.length + 1 - layer.window, 0)
        own_k, own_v = tail[:, :, :, start : self.length + 1]
        shared_k, shared_v = self.prompts[layer.index]
        q = q * layer.scale
        shared = layer.cap(q.flatten(1, 2) @ shared_k.mT).view(heads, rows, group, -1)
        own = layer.cap(q.transpose(0, 1) @ own_k.mT).transpose(0, 1)
        scores = torch.cat([shared.add_(self._mask(layer.window, q.dtype)), own], -1)
        weights = scores.softmax(-1, dtype=torch.float32).to(v.dtype)
        on_shared, on_own = weights.tensor_split([shared.shape[-1]], -1)
        out = (on_shared.flatten(1, 2) @ shared_v).view_as(q)
        return out.add_((on_own.transpose(0, 1) @ own_v).transpose(0, 1))

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            visible = self.visible
            if window is not None:
                here = torch.tensor(self.next_positions(), device=visible.device)
                visible = visible & (here[:, None] - self.positions < window)
            self._masks[window] = additive(visible, dtype)[:, None]
        return self._masks[window]


class DecodeLayout:
    """One new token for every row of several cohorts."""

    def __init__(self, cohorts: Sequence[Cohort]) -> None:
        self.cohorts = cohorts
        self.sizes = [len(cohort.rows) for cohort in cohorts]

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if len(self.cohorts) == 1:
            return self.cohorts[0].attend(layer, q, k, v)
        parts = zip(self.cohorts, *(x.split(self.sizes, 1) for x in (q, k, v)), strict=True)
        return torch.cat([cohort.attend(layer, *own) for cohort, *own in parts], 1)
