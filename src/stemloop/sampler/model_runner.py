"""The model runner: one forward pass over a flat batch, from tokens to logits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stemloop.model.fused_layer import pack_layers
from stemloop.model.lm_head import PackedLMHead
from stemloop.model.policy import Policy
from stemloop.model.segments import Segments
from stemloop.model.structure import fits_cuda_graphs
from stemloop.model.tiles import Kernel, LayerSpec
from stemloop.model.tree_attention import choose_kernel, run_decoder
from stemloop.sampler.batch import TILE_KEYS, TILE_ROWS, Batch, Chunk, TileSize, plan_batch
from stemloop.sampler.cuda_graphs import Graphs
from stemloop.sampler.kv_cache import KVCache


@dataclass(frozen=True)
class CacheAttention:
    """The attention of one pass: each layer stores its keys and values, then reads the cache."""

    kernel: Kernel
    kv: dict[int, Tensor]
    gpu_kernels: bool
    planned: Segments | None
    batch: Batch

    @property
    def segments(self) -> Segments:
        assert self.planned, "the model's layout has no states"
        return self.planned

    def attend(self, layer: LayerSpec, q: Tensor, kv: Tensor) -> Tensor:
        cache = self.kv[layer.index]
        cache[self.batch.slots] = kv
        return self.kernel(layer, q, cache, self.batch.tiles)


class ModelRunner:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.kernel = policy, _choose_kernel(policy)
        self.projections = pack_layers(policy.decoder)
        self.head = PackedLMHead(policy.lm_head, policy.layout.logit_cap, policy.layout.logit_scale)
        kind = "cpu" if policy.device.type == "cpu" and not policy.gpu_kernels else "cuda"
        group = policy.config.num_attention_heads // min(policy.layout.kv.values())[0]
        self.tile_size = TileSize(max(TILE_ROWS[kind] // group, 1), TILE_KEYS[kind])
        self.records_graphs = policy.gpu_kernels and fits_cuda_graphs(policy.decoder)
        self.graphs: Graphs | None = None
        self._moves = 0  # of the cache, when the graphs were recorded

    def logits(
        self,
        cache: KVCache,
        chunks: Sequence[Chunk],
        slots: Sequence[int],
        saved: Collection[int] = (),
    ) -> Tensor:
        """Compute the chunks, and return the fp32 logits that follow each of `slots`.

        Recurrent layers cache their state after each slot in `saved`.
        """
        policy, batch, segments = self.policy, plan_batch(chunks, self.tile_size), None
        computed = batch.slots.tolist()
        if cache.states:
            segments = cache.states.segments(computed, list(map(cache.parent, computed)), saved)

        def forward(own: Batch) -> Tensor:
            backend = CacheAttention(self.kernel, cache.kv, policy.gpu_kernels, segments, own)
            return run_decoder(policy.decoder, own.tokens, own.positions, backend)

        if self.records_graphs:
            if self.graphs is None or self._moves != cache.moves:
                self.graphs, self._moves = Graphs(policy.device), cache.moves
            hidden = self.graphs.run(forward, batch)
        else:
            hidden = forward(batch.to(policy.device))
        row_of = {slot: row for row, slot in enumerate(computed)}
        return self.head(hidden[[row_of[slot] for slot in slots]])

    @torch.inference_mode()
    def update_weights(self) -> None:
        """Call this when the trained weights have changed."""
        for projection in self.projections:
            projection.update()
        self.head.update()

    def free(self, everything: bool) -> None:
        """Drop the packed copies that new weights would outdate, or else all copies and graphs."""
        for projection in self.projections:
            projection.free()
        if everything:
            self.graphs = None
            self.head.free()


def _choose_kernel(policy: Policy) -> Kernel:
    if not policy.gpu_kernels:
        return choose_kernel(policy.device)
    from stemloop.sampler.cuda_attention import cuda_attention

    return cuda_attention
