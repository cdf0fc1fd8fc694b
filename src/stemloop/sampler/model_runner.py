"""The model runner: one forward pass over a flat batch, from tokens to logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from stemloop.model.fused_layer import pack_layers
from stemloop.model.lm_head import PackedLMHead
from stemloop.model.policy import Policy
from stemloop.model.tiles import Kernel, LayerSpec
from stemloop.model.tree_attention import choose_kernel, run_decoder
from stemloop.sampler.batch import TILE_KEYS, TILE_ROWS, Batch, Chunk, TileSize, plan_batch
from stemloop.sampler.cuda_graphs import Graphs
from stemloop.sampler.kv_cache import KVCache


@dataclass(frozen=True)
class CacheAttention:
    """The attention of one pass: each layer stores its keys and values, then reads the cache."""

    kernel: Kernel
    kv: list[Tensor]
    batch: Batch
    gpu_kernels: bool

    def attend(self, layer: LayerSpec, q: Tensor, kv: Tensor) -> Tensor:
        cache = self.kv[layer.index]
        cache[self.batch.slots] = kv
        return self.kernel(layer, q, cache, self.batch.tiles)


class ModelRunner:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.kernel = policy, _choose_kernel(policy)
        self.projections = pack_layers(policy.decoder)
        self.head = PackedLMHead(policy.lm_head, policy.logit_cap)
        kind = "cpu" if policy.device.type == "cpu" and not policy.gpu_kernels else "cuda"
        group = policy.config.num_attention_heads // policy.kv_shape.heads
        self.tile_size = TileSize(max(TILE_ROWS[kind] // group, 1), TILE_KEYS[kind])
        self.graphs: Graphs | None = None
        self._moves = 0  # of the cache, when the graphs were recorded

    def logits(self, cache: KVCache, chunks: Sequence[Chunk], slots: Sequence[int]) -> Tensor:
        """Compute the chunks, and return the fp32 logits that follow each of `slots`."""
        batch = plan_batch(chunks, self.tile_size)
        policy = self.policy
        forward = partial(_forward, policy.decoder, self.kernel, cache.kv, policy.gpu_kernels)
        if policy.gpu_kernels:
            if self.graphs is None or self._moves != cache.moves:
                self.graphs, self._moves = Graphs(policy.device), cache.moves
            hidden = self.graphs.run(forward, batch)
        else:
            hidden = forward(batch.to(policy.device))
        row_of = {slot: row for row, slot in enumerate(batch.slots.tolist())}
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


def _forward(
    decoder: nn.Module, kernel: Kernel, kv: list[Tensor], gpu_kernels: bool, batch: Batch
) -> Tensor:
    attention = CacheAttention(kernel, kv, batch, gpu_kernels)
    return run_decoder(decoder, batch.tokens, batch.positions, attention)


def _choose_kernel(policy: Policy) -> Kernel:
    if not policy.gpu_kernels:
        return choose_kernel(policy.device)
    from stemloop.sampler.cuda_attention import cuda_attention

    return cuda_attention
