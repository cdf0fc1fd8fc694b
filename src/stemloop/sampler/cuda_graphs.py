"""CUDA graphs: a pass's hundreds of kernels, recorded once and then launched as one.

A graph reads its batch from tensors that stay in place. So batches are padded to a few sizes, and
nothing but the number of tokens decides which graph runs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stemloop.model.compiled import PREPARING
from stemloop.model.tiles import MAX_PARTS, Tile
from stemloop.sampler.batch import Batch
from stemloop.sampler.kv_cache import PADDING_SLOT
from stemloop.sampler.limits import MAX_GRAPH_TOKENS

SIZES = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, MAX_GRAPH_TOKENS)
MAX_TILES, MAX_KEYS = 2048, 2**22

Forward = Callable[[Batch], Tensor]


class Graphs:
    """The graphs of one model and one KV cache. The weights may change, but only in place.

    They share memory, so a result is valid only until the next pass.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.replays: dict[int, tuple[Batch, Callable[[], Tensor]]] = {}
        self._key_slots = torch.zeros(MAX_KEYS, dtype=torch.int32, device=device)
        if device.type == "cuda":
            self._stream, self._memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run(self, forward: Forward, batch: Batch) -> Tensor:
        """`forward(batch)` for a batch on the host. One that no graph fits runs eagerly."""
        tokens = len(batch.tokens)
        size = next((size for size in SIZES if size >= tokens), 0)
        if len(batch.table) > min(MAX_PARTS * size, MAX_TILES) or len(batch.key_slots) > MAX_KEYS:
            return forward(batch.to(self.device))
        static, replay = self.replays.get(size) or (self._empty_batch(size), None)
        static.slots.fill_(PADDING_SLOT)
        static.table.zero_()
        for target, values in zip(static, batch, strict=True):
            target[: len(values)].copy_(values, non_blocking=True)
        if replay is None:
            replay = self._record(lambda: forward(static))
            self.replays[size] = static, replay
        return replay()[:tokens]

    def _empty_batch(self, size: int) -> Batch:
        tokens, positions, slots = (self._key_slots.new_zeros(size).long() for _ in range(3))
        table = self._key_slots.new_zeros(min(MAX_PARTS * size, MAX_TILES), len(Tile._fields))
        return Batch(tokens, slots, table, self._key_slots, positions)

    def _record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """`work` must be harmless to run twice, and never move a value to or from the host."""
        if self.device.type != "cuda":
            return work
        graph = torch.cuda.CUDAGraph()
        with PREPARING, torch.cuda.device(self.device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                work()  # kernels are compiled on first use, which can't be recorded
            torch.cuda.current_stream().wait_stream(self._stream)
            # Other threads, such as NCCL's, may go on calling CUDA.
            with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
                result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
