"""A pack's attention as one FlexAttention kernel per layer, which skips the blocks it can't see."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from stemloop.model.prefix_tree import Pack
from stemloop.model.tree_attention import KeyValues, Layer, PackLayout

BLOCK = 128
NARROWEST_HEAD = 16  # that the kernel takes
NEVER = 2**30
MOST_VARIANTS = 64  # of the kernel: one per shape of heads, type, cap and need for gradients


class FlexLayout(PackLayout):
    """The kernel is compiled for any length, and padding keeps it from the special cases.

    Those are a single block, and as many keys as queries. Each would be compiled by itself.
    """

    def __init__(self, pack: Pack, context: KeyValues, device: torch.device, keep: bool) -> None:
        super().__init__(pack, context, device, keep)
        self.rows = BLOCK * max(-(-len(self.queries) // BLOCK), 2)
        self.columns = BLOCK * max(-(-len(self.positions) // BLOCK), self.rows // BLOCK + 1)
        self._masks: dict[int | None, BlockMask] = {}

    def _mix(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = self.block_mask(layer.window)
        heads, tokens, group, dim = q.shape
        out = (fused if q.is_cuda else unfused)(
            layer,
            _padded(q.transpose(1, 2).flatten(0, 1), self.rows),
            _padded(k, self.columns),
            _padded(v, self.columns),
            self._masks[layer.window],
        )
        return torch.unflatten(out[0, :, :tokens, :dim], 0, (heads, group)).transpose(1, 2)

    def block_mask(self, window: int | None) -> BlockMask:
        """A key is seen by the queries from `first` to `end` whose position is below `reach`.

        So each block's extremes tell whether it is empty or full, without looking at its pairs.
        """

        def per_key(values: Tensor, padding: int) -> Tensor:
            return F.pad(values.int(), (0, self.columns - len(values)), value=padding)

        nodes = torch.arange(len(self.positions), device=self.positions.device)
        first, end = per_key(nodes - self.depth, NEVER), per_key(self.subtree_end - self.depth, 0)
        reach = per_key(self.positions + (NEVER if window is None else window), 0)
        rows = torch.arange(self.rows, device=nodes.device)
        position = self.positions[(rows + self.depth).clamp(max=len(nodes) - 1)].int()

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (first[key] <= query) & (query < end[key]) & (position[query] < reach[key])

        def low(values: Tensor) -> Tensor:
            return values.view(-1, BLOCK).amin(1)

        def high(values: Tensor) -> Tensor:
            return values.view(-1, BLOCK).amax(1)

        top, bottom = low(rows)[:, None], high(rows)[:, None]
        some = (low(first) <= bottom) & (top < high(end)) & (low(position)[:, None] < high(reach))
        full = (high(first) <= top) & (bottom < low(end)) & (high(position)[:, None] < low(reach))
        return BlockMask.from_kv_blocks(
            *_listed(some & ~full), *_listed(full), BLOCK_SIZE=BLOCK, mask_mod=visible
        )


def _padded(x: Tensor, tokens: int) -> Tensor:
    """[heads, tokens, dim] as a batch of one, always with the same strides."""
    margins = 0, max(NARROWEST_HEAD - x.shape[2], 0), 0, tokens - x.shape[1]
    return F.pad(x, margins).contiguous()[None]


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their columns, ahead of the others."""
    marks = blocks.int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled() -> Callable[..., Any]:
    # Without fullgraph, a failure would fall back on a kernel that holds every score.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def fused(layer: Layer, q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Tensor:
    """All are [1, heads, tokens, dim]; k and v may have fewer heads."""
    cap = None if layer.softcap is None else q.new_full((), layer.softcap, dtype=torch.float32)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap  # type: ignore[operator]

    # Sizes that happen to be equal, such as those of blocks and of heads, must not be tied.
    untied = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with torch._dynamo.config.patch(recompile_limit=MOST_VARIANTS, specialize_float=True), untied:
        out: Tensor = _compiled()(
            q, k, v, None if cap is None else capped, mask, scale=layer.scale, enable_gqa=True
        )
    return out


def unfused(layer: Layer, q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Tensor:
    """The reference for `fused`, which has no backward pass on a CPU."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = layer.cap(q @ k.mT * layer.scale).float().masked_fill(~spelled_out(mask), -1e30)
    return scores.softmax(-1).to(v.dtype) @ v


def spelled_out(mask: BlockMask) -> Tensor:
    """[queries, keys], as the kernel reads it: it asks the function only in the partial blocks."""

    def marked(counts: Any, columns: Any) -> Tensor:
        listed = torch.arange(columns.shape[-1], device=columns.device) < counts[0, 0, :, None]
        blocks = torch.zeros_like(listed).scatter_(1, columns[0, 0].long(), listed)
        return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    queries, keys = (torch.arange(n, device=mask.kv_indices.device) for n in mask.seq_lengths)
    asked = mask.mask_mod(keys[0], keys[0], queries[:, None], keys)
    partial = marked(mask.kv_num_blocks, mask.kv_indices)
    return marked(mask.full_kv_num_blocks, mask.full_kv_indices) | partial & asked
