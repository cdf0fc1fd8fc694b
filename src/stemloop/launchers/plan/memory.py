"""The bytes that a learner rank or a sampler holds at its peak. docs/gpus.md explains the terms."""

import platform
import re
from dataclasses import dataclass

from stemloop.errors import InputError, unknown
from stemloop.launchers.plan.model_shape import ModelShape
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.sampler.limits import MAX_DRAFT_TOKENS, MAX_SHARED_PREFIXES

Parts = dict[str, float]  # bytes, by what holds them

NF4 = 0.5 + 4 / 64  # four bits, and an fp32 scale for each block of 64
STRANDED = 1 / 3  # measured: of what checkpointing frees, the share that glibc can't use again


@dataclass(frozen=True)
class Device:
    name: str
    size: float
    cuda: bool = True
    bfloat16: bool = True


@dataclass(frozen=True)
class Batch:
    """The most that a step may hold."""

    longest: int  # tokens in an episode
    episodes: int
    tokens: int  # in all of them, with a group's prompt counted once


@dataclass(frozen=True)
class Memory:
    """`lora` is None for a model that is only sampled from."""

    shape: ModelShape
    backend: BackendConfig
    lora: LoraConfig | None
    batch: Batch
    device: Device

    @property
    def width(self) -> int:
        """Bytes in a number of the type that is computed in."""
        auto = self.backend.dtype == "auto" and self.device.cuda and self.device.bfloat16
        return 2 if auto or self.backend.dtype == "bfloat16" else 4

    @property
    def full(self) -> bool:
        return self.lora is not None and not self.lora.rank

    @property
    def sharded(self) -> bool:
        return self.backend.workers > 1 or self.backend.cpu_offload

    @property
    def shares(self) -> bool:
        return self.shape.shares and self.backend.prefix_tree

    @property
    def budget(self) -> int:
        return self.backend.token_budget or (4096 if self.device.cuda else 512)

    @property
    def adapted(self) -> dict[str, tuple[int, int]]:
        linears = self.shape.linears
        if self.lora is None or self.full:
            return {}
        odd = [name for name in self.lora.targets or [] if name not in linears]
        if odd and self.shape.exact and not self.shape.vision:
            raise InputError(f"lora.targets: {unknown('layer', odd[0], linears)}")
        return {k: v for k, v in linears.items() if k in (self.lora.targets or linears)}

    @property
    def trained(self) -> int:
        if self.lora is None or self.full:
            return self.shape.parameters * self.full
        return self.shape.layers * self.lora.rank * sum(map(sum, self.adapted.values()))

    @property
    def quantised(self) -> int:
        return self.shape.layers * self.shape.matrices * (self.backend.quantize == "4bit")

    @property
    def copy(self) -> float:
        """The whole model as it is computed with, without an adapter."""
        return (self.shape.parameters - self.quantised) * self.width + self.quantised * NF4

    def state(self, reference: bool) -> Parts:
        """One rank's share of what lasts from step to step, wherever it is kept."""
        ranks, whole = self.backend.workers, self.quantised * NF4
        frozen = 0 if self.full else whole + (self.copy - whole) / ranks
        own = 4 * self.trained / ranks
        parts = {"weights": frozen + own, "gradients": own, "optimizer": 2 * own}
        return parts | {"reference": own * reference}

    def resident(self, reference: bool) -> Parts:
        """What of that is on the device."""
        if self.backend.cpu_offload and self.device.cuda:
            return {"weights": self.quantised * NF4}
        return self.state(reference)

    def learning(self) -> Parts:
        """What a pass over a batch adds."""
        shape, batch = self.shape, self.batch
        if self.shares:
            # The most: a stem that leaves each episode just enough tokens to fill one pack.
            pack = min(self.budget, batch.tokens)
            stem = max(batch.longest - pack // batch.episodes, 0) * (pack < batch.tokens)
            stem = min(stem, batch.tokens - pack) if batch.episodes > 1 else batch.longest - pack
        else:
            stem, pack = 0, min(max(self.budget, batch.longest), batch.episodes * batch.longest)
        widest = max(pack, batch.longest)
        context = 2 * stem * shape.cached * self.width  # a stem's keys and values, and gradients
        layer = self._per_token() * (stem + pack) + self._keys(stem, pack)
        if self.backend.gradient_checkpointing:
            inputs = shape.layers * (stem + pack) * shape.hidden * self._residual
            one = max(self._per_token() * widest, self._per_token() * pack + self._keys(0, pack))
            kept = inputs + one + context
            waste = 0 if self.device.cuda else STRANDED * shape.layers * layer
        else:
            kept, waste = shape.layers * layer + context / 2, 0
        # The output layer's scratch is gone before that of the MLP's backward pass is needed.
        scratch = max(self._output(widest), 3 * 4 * shape.inner * widest)
        return {
            "gathered": self._gathered(graphs=1 + bool(stem)),
            "activations": kept + self._masks(stem, pack),
            "scratch": scratch,
            "allocator": waste,
        }

    @property
    def _residual(self) -> int:
        """Under autocast, the stream between layers stays in fp32."""
        return 4 if self.full and not self.sharded else self.width

    def _per_token(self) -> int:
        """What autograd keeps of one token in one layer."""
        shape, width = self.shape, self.width
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        # A norm keeps its input in fp32 and, if its weight is trained, the normalised values.
        normed = shape.norms * shape.hidden + (q + kv) * shape.head_norms
        norms = normed * (4 + self._residual * self.full)
        # A trained layer keeps its input. Those that read one tensor share it, unless each casts.
        readers = shape.linears if self.full else self.adapted
        kept = width if self.full or self._onednn else 4  # peft's own adapters work in fp32
        casts = width != (self._residual if self.full else kept)
        groups = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
        inputs = {name if casts else groups.get(name, name): n for name, (n, _) in readers.items()}
        linears = sum(inputs.values()) * kept
        low_rank = kept * len(self.adapted) * (self.lora.rank if self.lora else 0)
        attention = (1 if self._onednn else 2) * q + 2 * (kv if self.shares else q)
        scores = 8 * shape.softcap * shape.heads * self.batch.longest  # no fused kernel caps them
        return norms + linears + low_rank + (attention + 3 * shape.inner) * width + scores

    @property
    def _kernels(self) -> bool:
        return self.shares and self.backend.gpu_kernels and self.device.cuda

    @property
    def _onednn(self) -> bool:
        """Its attention keeps neither its output nor the keys of each tile."""
        has_type = self.width == 4 or (self.device.bfloat16 and not self.full)
        here = not self.device.cuda and platform.machine().lower() in ("x86_64", "amd64")
        return self.shares and here and has_type and not self.shape.softcap

    @property
    def _tile(self) -> int:
        """Nodes in a tile of attention; 0 where there are no tiles."""
        if not self.shares or self._kernels:
            return 0
        return 1024 if self.device.cuda else 128

    def _keys(self, stem: int, pack: int) -> float:
        """In one layer, each tile of a pack has a copy of the keys and values that it sees."""
        copies = self._tile and not self._onednn
        seen = pack / self._tile * (stem + self._tile) if copies else stem
        return seen * self.shape.cached / self.shape.layers * self.width

    def _masks(self, stem: int, pack: int) -> float:
        pairs = stem * stem / 2 + pack * min(self.batch.longest + self._tile, stem + pack)
        return bool(self._tile) * pairs * self.shape.heads / self.shape.kv_heads * self.width

    def _output(self, tokens: int) -> float:
        """The logits, a CPU's fp32 copy of the output layer, and the chunks' gradients for it."""
        shape = self.shape
        if not self.shares:
            return tokens * shape.vocabulary * (2 * self.width + 8) + 4 * shape.head * self.full
        chunk = min(2**26 if self.device.cuda else 2**23, tokens * shape.vocabulary)
        copies = (self._residual < 4 and not self.device.cuda) + 2 * self.full
        return 4 * (3 * chunk + copies * shape.head + 3 * tokens * shape.hidden)

    def _gathered(self, graphs: int) -> float:
        """Copies of weights in the computing type, and gradients that await their reduction."""
        shape = self.shape
        if not self.sharded:
            kept = 1 if self.backend.gradient_checkpointing else graphs
            casts = self.full and self.width < 4
            return kept * casts * shape.layers * shape.matrices * self.width
        layer = shape.layer - self.quantised / shape.layers
        gradients = (shape.root + shape.layer) * (self.width + 4) * self.full
        return (shape.root + 2 * layer) * self.width + gradients

    @property
    def capacity(self) -> int:
        """The tokens in the built-in sampler's cache."""
        room = self.device.size // 8 if self.device.cuda else 2**30
        return self.backend.cache_tokens or int(room // (self.shape.cached * self.width))

    @property
    def _live(self) -> int:
        return max(min(self.capacity, self.batch.tokens), self.batch.longest)

    def sampler(self, own_base: bool) -> Parts:
        """What the built-in sampler holds all the time."""
        shape = self.shape
        weights = self.copy * (own_base or self.full) + 4 * self.trained * (not self.full)
        if not self.shares:
            return {"sampler": weights}
        packed = 0
        if not self.device.cuda:  # the output layer in fp32, and fp32 layers in oneDNN's layout
            weights += 4 * shape.head
            packed = 4 * (shape.layers * shape.matrices - self.quantised) * (self.width == 4)
        # On the CPU, the pool's pages count only once they are written.
        pool = self.capacity if self.device.cuda else min(self.capacity, self.batch.tokens)
        pool += self._live * self._kernels  # CUDA graphs point at it, so it stays
        stems = min(MAX_SHARED_PREFIXES * self.batch.longest, self.batch.tokens) * self.device.cuda
        cache = (pool + stems) * shape.cached * self.width
        return {"sampler": weights, "merged": packed, "cache": cache}

    def sampling(self) -> Parts:
        """What it adds while it samples: the replies under way, a pack's prefill, the logits."""
        shape, batch = self.shape, self.batch
        live = 0 if self._kernels else self._live
        pack = min(self.budget + batch.longest, batch.tokens)
        prefill = pack * (2 * shape.cached * self.width + 3 * 4 * shape.inner)
        most = 512 if self.device.cuda else 64
        rows = min(most, batch.episodes)
        drafted = 0 if self._kernels else min(2 * most - rows, MAX_DRAFT_TOKENS * rows)
        logits = 4 * (4 * rows + drafted) * shape.vocabulary
        return {"decoding": live * shape.cached * self.width + prefill + logits}

    def server(self) -> float:
        """The least that vLLM or SGLang needs on each GPU: its weights, and one episode."""
        shape, size = self.shape, self.backend.tensor_parallel
        bounded = any(re.match("--max.model.len", given) for given in self.backend.engine_args)
        whole = self.backend.engine == "vllm" and not bounded  # or it refuses to start
        tokens = min(shape.context, 2**20) if whole else self.batch.longest
        episode = tokens * shape.cached / min(size, shape.kv_heads)
        return (shape.parameters / size + episode) * self.width
