"""The memory estimate: the bytes that a learner rank or a sampler holds at its peak.

It adds up the tensors that are alive at once, for the worst batch that the config allows. Each
method returns `Parts`, and its docstring explains the terms that `stemloop plan` prints. The
`runtime` and `teacher` terms are added in stages.py. Only `allocator` is fitted to a measurement.
"""

import platform
import re
from dataclasses import dataclass

from stemloop.errors import InputError, unknown
from stemloop.launchers.plan.devices import Device
from stemloop.launchers.plan.model_shape import ModelShape
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.sampler.limits import MAX_DRAFT_TOKENS

MAX_SHARED_PREFIXES = 4

Parts = dict[str, float]  # bytes, by term

NF4_BYTES = 0.5 + 4 / 64  # for each parameter: four bits, and an fp32 scale for each block of 64
FRAGMENTATION = 1 / 3  # measured: the share of what checkpointing frees that glibc can't reuse


@dataclass(frozen=True)
class Batch:
    """The largest batch that a step may hold."""

    longest: int  # tokens in one episode
    episodes: int
    tokens: int  # in all episodes, with each group's prompt counted once


@dataclass(frozen=True)
class Memory:
    """The estimate for one model on one device. `lora` is None if the model is not trained."""

    shape: ModelShape
    backend: BackendConfig
    lora: LoraConfig | None
    batch: Batch
    device: Device

    @property
    def itemsize(self) -> int:
        """Bytes in a number of the compute dtype."""
        auto = self.backend.dtype == "auto" and self.device.cuda and self.device.bfloat16
        return 2 if auto or self.backend.dtype == "bfloat16" else 4

    @property
    def is_full(self) -> bool:
        """Whether this is full fine-tuning, as opposed to LoRA."""
        return self.lora is not None and not self.lora.rank

    @property
    def is_sharded(self) -> bool:
        return self.backend.workers > 1 or self.backend.cpu_offload

    @property
    def uses_tree(self) -> bool:
        return self.shape.supports_prefix_tree and self.backend.prefix_tree

    @property
    def token_budget(self) -> int:
        return self.backend.token_budget or (4096 if self.device.cuda else 512)

    @property
    def lora_targets(self) -> dict[str, tuple[int, int]]:
        linears = self.shape.linears
        if self.lora is None or self.is_full:
            return {}
        missing = [name for name in self.lora.targets or [] if name not in linears]
        if missing and self.shape.is_exact and not self.shape.vision_params:
            raise InputError(f"lora.targets: {unknown('layer', missing[0], linears)}")
        return {k: v for k, v in linears.items() if k in (self.lora.targets or linears)}

    @property
    def trained_params(self) -> int:
        if self.lora is None or self.is_full:
            return self.shape.parameters * self.is_full
        return self.shape.layers * self.lora.rank * sum(map(sum, self.lora_targets.values()))

    @property
    def nf4_params(self) -> int:
        return self.shape.layers * self.shape.linear_params * (self.backend.quantize == "4bit")

    @property
    def model_bytes(self) -> float:
        """One whole copy of the model in the compute dtype, without an adapter."""
        quantized = self.nf4_params
        return (self.shape.parameters - quantized) * self.itemsize + quantized * NF4_BYTES

    @property
    def kv_bytes(self) -> int:
        """One token's keys and values in all layers."""
        return self.shape.kv_size * self.itemsize

    def training_state(self, reference: bool) -> Parts:
        """What one of N ranks keeps between steps, on its device or with `cpu_offload` on the host.

        `weights`, `gradients` and `optimizer` take 4, 4 and 8 bytes for each trained parameter,
        over N. With LoRA, `weights` also has the frozen model over N, but each rank holds all 4-bit
        layers. `reference`, the policy for the KL penalty, is another 4 bytes each, over N.
        """
        ranks, unsharded = self.backend.workers, self.nf4_params * NF4_BYTES
        frozen = 0 if self.is_full else unsharded + (self.model_bytes - unsharded) / ranks
        trained = 4 * self.trained_params / ranks
        parts = {"weights": frozen + trained, "gradients": trained, "optimizer": 2 * trained}
        return parts | {"reference": trained * reference}

    def device_state(self, reference: bool) -> Parts:
        """The part of `training_state` that is on the device."""
        if self.backend.cpu_offload and self.device.cuda:
            return {"weights": self.nf4_params * NF4_BYTES}
        return self.training_state(reference)

    def forward_backward(self) -> Parts:
        """What a training pass adds. It runs a pack of `token_budget` tokens below a shared prefix.

        `activations` is what autograd saves for both, and the attention masks. With checkpointing
        that is each layer's input, the prefix's keys and values, and one layer's activations.
        `scratch` is a chunk of logits or the gradients within one MLP, whichever is larger.
        `allocator` is the memory that checkpointing frees on a CPU and glibc can't reuse.
        """
        shape, batch, per_token = self.shape, self.batch, self._saved_per_token()
        if self.uses_tree:
            # The worst case: the prefix is so long that the episodes' own tokens fill one pack.
            pack = min(self.token_budget, batch.tokens)
            limit = max(batch.longest - pack // batch.episodes, 0) * (pack < batch.tokens)
            rest = batch.tokens - pack
            prefix = min(limit, rest) if batch.episodes > 1 else batch.longest - pack
        else:
            prefix = 0
            pack = min(max(self.token_budget, batch.longest), batch.episodes * batch.longest)
        widest = max(pack, batch.longest)
        prefix_kv = prefix * self.kv_bytes  # its gradients are as large again
        layer = per_token * (prefix + pack) + self._kv_copies(prefix, pack)
        if self.backend.gradient_checkpointing:
            inputs = shape.layers * (prefix + pack) * shape.hidden * self._residual_itemsize
            recomputed = max(per_token * widest, per_token * pack + self._kv_copies(0, pack))
            saved = inputs + recomputed + 2 * prefix_kv
            waste = 0 if self.device.cuda else FRAGMENTATION * shape.layers * layer
        else:
            saved, waste = shape.layers * layer + prefix_kv, 0
        return {
            "gathered": self._gathered(graphs=1 + bool(prefix)),
            "activations": saved + self._masks(prefix, pack),
            "scratch": max(self._lm_head_scratch(widest), 3 * 4 * shape.intermediate * widest),
            "allocator": waste,
        }

    @property
    def _residual_itemsize(self) -> int:
        """Under autocast, the residual stream stays in fp32."""
        return 4 if self.is_full and not self.is_sharded else self.itemsize

    def _saved_per_token(self) -> int:
        """The bytes that autograd saves for one token in one layer."""
        shape, itemsize, full = self.shape, self.itemsize, self.is_full
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        # A norm saves its input in fp32 and, if its weight is trained, the normalised values.
        normed = shape.norms * shape.hidden + (q + kv) * shape.qk_norm
        norms = normed * (4 + self._residual_itemsize * full)
        # A trained linear saves its input. Those with the same input share it, unless each casts.
        trained = shape.linears if full else self.lora_targets
        saved = itemsize if full or self._uses_onednn else 4  # peft's adapters compute in fp32
        casts = itemsize != (self._residual_itemsize if full else saved)
        groups = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
        inputs = {name if casts else groups.get(name, name): n for name, (n, _) in trained.items()}
        low_rank = len(self.lora_targets) * (self.lora.rank if self.lora else 0)
        linears = (sum(inputs.values()) + low_rank) * saved
        attention = (1 if self._uses_onednn else 2) * q + 2 * (kv if self.uses_tree else q)
        scores = 8 * shape.softcap * shape.heads * self.batch.longest  # soft-capping is not fused
        return norms + linears + (attention + 3 * shape.intermediate) * itemsize + scores

    @property
    def _uses_gpu_kernels(self) -> bool:
        return self.uses_tree and self.backend.gpu_kernels and self.device.cuda

    @property
    def _uses_onednn(self) -> bool:
        """With oneDNN, attention saves neither its output nor each tile's keys."""
        has_dtype = self.itemsize == 4 or (self.device.bfloat16 and not self.is_full)
        is_x86 = not self.device.cuda and platform.machine().lower() in ("x86_64", "amd64")
        return self.uses_tree and is_x86 and has_dtype and not self.shape.softcap

    @property
    def _tile(self) -> int:
        """The tokens in a tile of tree attention, or 0 if attention is not tiled."""
        if not self.uses_tree or self._uses_gpu_kernels:
            return 0
        return 1024 if self.device.cuda else 128

    def _kv_copies(self, prefix: int, pack: int) -> float:
        """In one layer, each tile of a pack copies the keys and values that it attends to."""
        copies = self._tile and not self._uses_onednn
        tokens = pack / self._tile * (prefix + self._tile) if copies else prefix
        return tokens * self.kv_bytes / self.shape.layers

    def _masks(self, prefix: int, pack: int) -> float:
        pairs = prefix * prefix / 2 + pack * min(self.batch.longest + self._tile, prefix + pack)
        return bool(self._tile) * pairs * self.shape.heads / self.shape.kv_heads * self.itemsize

    def _lm_head_scratch(self, tokens: int) -> float:
        """The logits, the LM head's gradients, and on a CPU its fp32 copy."""
        logits, head = tokens * self.shape.vocabulary, self.shape.lm_head_params
        if not self.uses_tree:
            return logits * (2 * self.itemsize + 8) + 4 * head * self.is_full
        chunk = min(2**26 if self.device.cuda else 2**23, logits)
        copies = (self._residual_itemsize < 4 and not self.device.cuda) + 2 * self.is_full
        return 4 * (3 * chunk + copies * head + 3 * tokens * self.shape.hidden)

    def _gathered(self, graphs: int) -> float:
        """`gathered`: what FSDP all-gathers, which is two layers and all outside the layers.

        Full fine-tuning adds the gradients that await their reduction. On a single rank, it is
        autocast's bf16 copy of the layers, for each of the autograd `graphs` that are alive.
        """
        shape, itemsize = self.shape, self.itemsize
        if not self.is_sharded:
            copies = 1 if self.backend.gradient_checkpointing else graphs
            casts = self.is_full and itemsize < 4
            return copies * casts * shape.layers * shape.linear_params * itemsize
        layer = shape.layer_params - self.nf4_params / shape.layers
        gradients = (shape.outer_params + shape.layer_params) * (itemsize + 4) * self.is_full
        return (shape.outer_params + 2 * layer) * itemsize + gradients

    @property
    def _cache_tokens(self) -> int:
        """The capacity of the built-in sampler's KV cache."""
        room = self.device.size // 8 if self.device.cuda else 2**30
        return self.backend.cache_tokens or int(room // self.kv_bytes)

    @property
    def _decoding_tokens(self) -> int:
        return max(min(self._cache_tokens, self.batch.tokens), self.batch.longest)

    def sampler_state(self, copies_base: bool) -> Parts:
        """What the built-in sampler always holds.

        `sampler` is its weights; next to a single LoRA rank it shares the frozen ones. `cache` is
        its KV cache. `merged` is the copy of fp32 layers in oneDNN's layout, on a CPU.
        """
        shape, batch, cuda = self.shape, self.batch, self.device.cuda
        adapter = 0 if self.is_full else 4 * self.trained_params
        weights = self.model_bytes * (copies_base or self.is_full) + adapter
        if not self.uses_tree:
            return {"sampler": weights}
        merged = 0
        if not cuda:
            weights += 4 * shape.lm_head_params  # an fp32 copy
            linears = shape.layers * shape.linear_params - self.nf4_params
            merged = 4 * linears * (self.itemsize == 4)
        # On a CPU, the cache's pages take memory only once they are written.
        tokens = self._cache_tokens if cuda else min(self._cache_tokens, batch.tokens)
        tokens += self._decoding_tokens * self._uses_gpu_kernels  # CUDA graphs keep these buffers
        tokens += min(MAX_SHARED_PREFIXES * batch.longest, batch.tokens) * cuda
        return {"sampler": weights, "merged": merged, "cache": tokens * self.kv_bytes}

    def decoding(self) -> Parts:
        """`decoding`: the unfinished replies' keys and values, a pack's prefill, and the logits."""
        shape, batch = self.shape, self.batch
        live = 0 if self._uses_gpu_kernels else self._decoding_tokens
        pack = min(self.token_budget + batch.longest, batch.tokens)
        prefill = pack * (2 * self.kv_bytes + 3 * 4 * shape.intermediate)
        max_rows = 512 if self.device.cuda else 64
        rows = min(max_rows, batch.episodes)
        drafted = 0 if self._uses_gpu_kernels else min(2 * max_rows - rows, MAX_DRAFT_TOKENS * rows)
        logits = 4 * (4 * rows + drafted) * shape.vocabulary
        return {"decoding": live * self.kv_bytes + prefill + logits}

    def engine_minimum(self) -> float:
        """The least that vLLM or SGLang needs on each GPU: the weights and one episode's KV cache.

        Without --max-model-len, vLLM refuses to start unless a whole context fits.
        """
        shape, size = self.shape, self.backend.tensor_parallel
        bounded = any(re.match("--max.model.len", word) for word in self.backend.engine_args)
        needs_context = self.backend.engine == "vllm" and not bounded
        tokens = min(shape.context, 2**20) if needs_context else self.batch.longest
        episode = tokens * shape.kv_size / min(size, shape.kv_heads)
        return (shape.parameters / size + episode) * self.itemsize
