"""Convolutions and recurrences over a prefix tree, for the sampler and the learner.

A convolution gathers each token's last few ancestors. A recurrence runs each unbranched segment
from the final state of its parent, so a fork copies that state, and autograd sums its gradients.
What lies above the tokens of a pass comes from a `StateStore`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, groupby, pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from stemloop.model.layer_ops import recomputed

StateKey = tuple[int, str]  # the layer, and "conv" or "scan"
# From inputs, each [segments, steps, ...], and states to the outputs and the final states.
# A step whose inputs are all zero must leave the state as it is.
Scan = Callable[[list[Tensor], Tensor], tuple[Tensor, Tensor]]


class StateStore(Protocol):
    """Numbered states. A state is a tensor for each key, and sums up a path from the root."""

    in_place: bool  # whether `write` only copies into the `pool`, so that a kernel may do that

    def pool(self, key: StateKey, empty: Tensor) -> Tensor:
        """The states to read, by id. `empty` is [0, ...], with their shape, dtype and device."""

    def write(self, key: StateKey, ids: Tensor, states: Tensor) -> None: ...


class _Group(NamedTuple):
    """Segments of about one length, whose parents have all run."""

    level: int  # the number of segments above them
    rows: Tensor  # [segments, steps]; padding is the row after the last token
    parents: Tensor  # at level 0 the ids of states, and else segments of the level above
    saved: Tensor  # those of the segments whose final states are kept
    saved_ids: Tensor


class Segments:
    """The tokens of one pass, and the store of their states.

    `parents[row]` is the row of the token before, or `~id` if that is summed up in a stored state.
    `saved` gives the id under which to store the state after a row.
    """

    def __init__(
        self, parents: Sequence[int], saved: dict[int, int], store: StateStore, device: torch.device
    ) -> None:
        self.parents, self.saved, self.store, self.device = parents, saved, store, device
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, layer: int, conv: nn.Conv1d, x: Tensor) -> Tensor:
        """A causal depthwise convolution of [tokens, channels]. Its state is the last inputs."""
        (size,), key = conv.kernel_size, (layer, "conv")
        if size not in self._windows:
            self._windows[size] = self._find_windows(size)
        ids, windows = self._windows[size]
        before = self.store.pool(key, x.new_empty(0, size - 1, x.shape[1])).index_select(0, ids)
        inputs = torch.cat([before.flatten(0, 1), x])
        if self.saved:
            rows, saved_ids = self._saved
            self.store.write(key, saved_ids, inputs[windows[rows, 1:]])
        *taps, last = conv.weight[:, 0].float().T.contiguous()
        out = x * last if conv.bias is None else torch.addcmul(conv.bias.float(), x, last)
        for tap, rows in zip(taps, windows.T, strict=False):
            out = torch.addcmul(out, inputs.index_select(0, rows), tap)
        return out.to(x.dtype)

    def scan(self, layer: int, run: Scan, inputs: list[Tensor], shape: Sequence[int]) -> Tensor:
        """Run a recurrence, whose fp32 state has `shape`, over inputs that are [tokens, ...]."""
        key = layer, "scan"
        pool = self.store.pool(key, torch.empty(0, *shape, device=self.device))
        padded = [torch.cat([x, torch.zeros_like(x[:1])]) for x in inputs]
        outputs, above = list[Tensor](), list[Tensor]()
        for level, groups in groupby(self._groups, lambda group: group.level):
            states, above = torch.cat(above) if level else pool, []
            for _, rows, parents, saved, saved_ids in groups:
                steps = [x.index_select(0, rows.flatten()).unflatten(0, rows.shape) for x in padded]
                with torch.autocast(self.device.type, enabled=False):
                    # torch's chunks would keep several times as much as the rest of the layer.
                    out, final = recomputed(run, steps, states.index_select(0, parents))
                if len(saved):
                    self.store.write(key, saved_ids, final[saved])
                outputs.append(out.flatten(0, 1))
                above.append(final)
        return torch.cat(outputs).index_select(0, self._output_rows)

    @staticmethod
    def has_kernel(k: Tensor, v: Tensor) -> bool:
        """Whether `scan_on_cpu` can run. It lays its states out differently from `scan`."""
        if not v.is_cpu:
            return False
        from stemloop.model.cpu_kernels.simd import LANES

        return k.shape[2] % 2 == 0 and v.shape[2] % LANES == 0

    def scan_on_cpu(self, layer: int, steps: list[Tensor], recalls: bool) -> Tensor:
        """Like `scan`, for the recurrences in cpu_kernels/recurrence.py. The result is fp32."""
        from stemloop.model.cpu_kernels.recurrence import run_recurrence

        key, (_, heads, dim) = (layer, "scan"), steps[2].shape
        pool = self.store.pool(key, torch.empty(0, heads, steps[1].shape[2], dim))
        final = pool if self.store.in_place else pool.new_empty(len(self.saved), *pool.shape[1:])
        out, final = run_recurrence(steps, self._table, recalls, pool, final)
        if self.saved and not self.store.in_place:
            self.store.write(key, self._saved[1], final)
        return out

    @cached_property
    def _table(self) -> Tensor:
        from stemloop.model.cpu_kernels.recurrence import MAX_STEPS

        table, ending_at = list[tuple[int, ...]](), dict[int, int]()
        for span in chain.from_iterable(self.levels):
            for start in span[::MAX_STEPS]:
                stop, parent = min(start + MAX_STEPS, span.stop), self.parents[start]
                ending_at[stop - 1] = len(table)
                table.append(
                    (start, stop, ending_at.get(parent, parent), self.saved.get(stop - 1, -1))
                )
        return torch.tensor(table)

    @cached_property
    def spans(self) -> list[range]:
        """The segments. One ends at a fork, and where its state is saved."""
        jumps = [row for row, parent in enumerate(self.parents) if parent < 0 or parent != row - 1]
        ends = {self.parents[row] for row in jumps if self.parents[row] >= 0} | set(self.saved)
        cuts = sorted({*jumps, *(row + 1 for row in ends), len(self.parents)})
        return [range(a, b) for a, b in pairwise(cuts)]

    @cached_property
    def levels(self) -> list[list[range]]:
        """The segments by the number of segments above them."""
        below = defaultdict(list)
        for span in self.spans:
            below[max(self.parents[span.start], -1)].append(span)
        levels = [below[-1]]
        while level := [child for span in levels[-1] for child in below[span[-1]]]:
            levels.append(level)
        return levels

    @cached_property
    def _groups(self) -> list[_Group]:
        groups: list[_Group] = []
        place: dict[int, int] = {}  # a segment's last row -> its number within its level
        for level, unsorted in enumerate(self.levels):
            spans = sorted(unsorted, key=len)
            place |= {span[-1]: number for number, span in enumerate(spans)}
            for _, alike in groupby(spans, lambda span: len(span).bit_length()):
                groups.append(self._group(level, list(alike), place))
        return groups

    def _group(self, level: int, spans: list[range], place: dict[int, int]) -> _Group:
        steps, padding = len(spans[-1]), len(self.parents)
        parents = [self.parents[span.start] for span in spans]
        saved = [number for number, span in enumerate(spans) if span[-1] in self.saved]
        columns = (
            [[*span, *[padding] * (steps - len(span))] for span in spans],
            [place[parent] if level else ~parent for parent in parents],
            saved,
            [self.saved[spans[number][-1]] for number in saved],
        )
        return _Group(level, *(torch.tensor(column, device=self.device) for column in columns))

    @cached_property
    def _output_rows(self) -> Tensor:
        """Where each token is among the groups' padded outputs."""
        rows = torch.cat([group.rows.flatten() for group in self._groups])
        return rows.argsort()[: len(self.parents)]

    @cached_property
    def _saved(self) -> Tensor:
        return torch.tensor([list(self.saved), list(self.saved.values())], device=self.device)

    def _find_windows(self, size: int) -> tuple[Tensor, Tensor]:
        """The states to read, and [tokens, size]: each token's inputs, the oldest first.

        Inputs are numbered through the `size - 1` of each of those states, and then the tokens.
        """
        parents = torch.tensor(self.parents)
        ids, state = (~parents[parents < 0]).unique(return_inverse=True)
        stored = len(ids) * (size - 1)
        before = parents + stored
        before[parents < 0] = (state + 1) * (size - 1) - 1
        before = torch.cat([torch.arange(-1, stored - 1), before])
        columns = [torch.arange(stored, len(before))]
        while len(columns) < size:
            columns.insert(0, before[columns[0]])
        return ids.to(self.device), torch.stack(columns, 1).to(self.device)
