"""Tree attention as one FlexAttention kernel per layer, on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.nn import functional as F
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from stemloop.model.compiled import RECOMPILE_LIMIT
from stemloop.model.layers.sinks import with_sinks
from stemloop.model.path_cache import PathCache, PrefixStates
from stemloop.model.prefix_tree import MicroBatch
from stemloop.model.tiles import LayerSpec
from stemloop.model.tree_attention import TreeAttention

BLOCK = 128
MIN_HEAD_DIM = 16  # the kernel takes no smaller one
INFINITY = 2**30


class FlexTreeAttention(TreeAttention):
    """Computes only the blocks of the [queries, keys] matrix that are not wholly masked.

    The kernel is compiled once for all lengths. Inputs are padded to at least two blocks, and to
    more keys than queries, because torch would compile again for either special case.
    """

    gpu_kernels = True
    padding = 3 * BLOCK

    def __init__(
        self,
        batch: MicroBatch,
        cache: PathCache,
        device: torch.device,
        states: PrefixStates | None = None,
    ) -> None:
        super().__init__(batch, cache, device, states)
        self.rows = BLOCK * max(-(-len(self.tokens) // BLOCK), 2)
        self.nodes = BLOCK * max(-(-self.nodes // BLOCK), self.rows // BLOCK + 1)
        self._masks: dict[int | None, BlockMask] = {}

    def _kernel(self, layer: LayerSpec, q: Tensor, kv: Tensor) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = self.block_mask(layer.window)
        tokens, _, dim = q.shape
        q, (k, v) = _batch_of_one(q.contiguous(), self.rows), map(_batch_of_one, kv.unbind(1))
        out = fused_attention(layer, q, k, v, self._masks[layer.window])
        return out[0].transpose(0, 1)[:tokens, :, :dim]

    def block_mask(self, window: int | None) -> BlockMask:
        """Classify each block as empty, partial or full, without building the dense mask.

        A key is visible to the queries from `first` to `end` whose position is below its
        `window_end`. So the minima and maxima of these within a block are enough.
        """

        def per_key(in_prefix: Tensor, own: Tensor, padding: int) -> Tensor:
            values = torch.cat([in_prefix, own]).int()
            return F.pad(values, (0, self.nodes - len(values)), value=padding)

        tokens, reach = len(self.tokens), INFINITY if window is None else window
        prefix = torch.arange(self.batch.prefix_length, device=self.device)
        rows = torch.arange(self.rows, device=self.device)
        first = per_key(torch.zeros_like(prefix), rows[:tokens], INFINITY)
        end = per_key(torch.full_like(prefix, tokens), rows.new_tensor(self.batch.subtree_end), 0)
        window_end = per_key(prefix + reach, self.positions + reach, 0)
        position = self.positions[rows.clamp(max=tokens - 1)].int()

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (first[key] <= query) & (query < end[key]) & (position[query] < window_end[key])

        def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
            return values.view(-1, BLOCK).aminmax(dim=1)

        (first_min, first_max), (end_min, end_max) = extremes(first), extremes(end)
        window_min, window_max = extremes(window_end)
        row_min, row_max = (x[:, None] for x in extremes(rows))
        position_min, position_max = (x[:, None] for x in extremes(position))
        nonempty = (first_min <= row_max) & (row_min < end_max) & (position_min < window_max)
        full = (first_max <= row_min) & (row_max < end_min) & (position_max < window_min)
        return BlockMask.from_kv_blocks(
            *_to_block_list(nonempty & ~full),
            *_to_block_list(full),
            BLOCK_SIZE=BLOCK,
            mask_mod=visible,
        )


def _batch_of_one(x: Tensor, tokens: int = 0) -> Tensor:
    """From [tokens, heads, dim] to [1, heads, tokens, dim], padded, with the tokens outermost."""
    padding = 0, max(MIN_HEAD_DIM - x.shape[2], 0), 0, 0, 0, max(tokens - len(x), 0)
    return (F.pad(x, padding) if any(padding) else x)[None].transpose(1, 2)


def _to_block_list(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """FlexAttention's sparse format: each row's number of blocks, and their columns first."""
    marks = blocks.int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled() -> Callable[..., Any]:
    # Without fullgraph, a failed compilation would fall back to the full score matrix.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def fused_attention(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, mask: BlockMask) -> Tensor:
    """q and the result are [1, heads, queries, dim]. k and v are [1, kv_heads, keys, dim]."""
    cap = None if layer.softcap is None else q.new_full((), layer.softcap, dtype=torch.float32)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap  # type: ignore[operator]

    # The compiler must not assume that sizes which happen to be equal now always will be.
    no_duck_shapes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    dynamo = torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, specialize_float=True)
    with dynamo, no_duck_shapes:
        inputs = q, k, v, None if cap is None else capped, mask
        attend = functools.partial(_compiled(), *inputs, scale=layer.scale, enable_gqa=True)
        if layer.sinks is None:
            out: Tensor = attend()
            return out
        out, extra = attend(return_aux=AuxRequest(lse=True))
    return with_sinks(out, extra.lse, layer.sinks[:, None])
