"""The memory estimate: the bytes that a learner rank or a sampler holds at its peak.

It adds up the tensors that are alive at once, for the worst batch that the config allows. The
learner and the sampler adapt to the memory that is `free`, so their estimates do too. Each method
returns `Parts`, and its docstring explains the terms that `stemloop plan` prints. The `runtime` and
`teacher` terms are added in stages.py. No term is fitted to a measurement.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property

from stemloop.launchers.plan.devices import Device
from stemloop.launchers.plan.model_shape import ModelShape, Saved
from stemloop.learner.memory import MemoryPlan, TokenBytes, choose_plan
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.sampler import limits

Parts = dict[str, float]  # bytes, by term

NF4_BYTES = 0.5 + 4 / 64  # for each parameter: four bits, and an fp32 scale for each block of 64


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
        suits_cpu = self.shape.stored_in_bfloat16 and self.has_projections
        fast = self.device.bfloat16 and (self.device.cuda or suits_cpu)
        return {"auto": 2 if fast else 4, "bfloat16": 2, "float32": 4}[self.backend.dtype]

    @property
    def is_full(self) -> bool:
        """Whether this is full fine-tuning, as opposed to LoRA."""
        return self.lora is not None and not self.lora.rank

    @property
    def is_sharded(self) -> bool:
        return self.backend.workers > 1 or self.backend.cpu_offload

    @property
    def uses_tree(self) -> bool:
        return not self.shape.why_plain and self.backend.prefix_tree

    @property
    def has_projections(self) -> bool:
        """Whether the linear layers are those of model/projection.py."""
        return self.uses_tree and not self.nf4_params

    @property
    def is_fused(self) -> bool:
        return self.has_projections and self.shape.is_fusable

    @property
    def token_budget(self) -> int:
        return self.backend.tokens_per_pass(self.device.cuda)

    @property
    def trained_params(self) -> int:
        if self.lora is None or self.is_full:
            return self.shape.parameters * self.is_full
        return self.shape.adapter_params(self.lora)

    @property
    def nf4_params(self) -> int:
        in_4bit = self.backend.quantize == "4bit" or self.shape.stored_in_4bit
        return self.shape.quantisable_params * in_4bit

    @property
    def model_bytes(self) -> float:
        """One whole copy of the model in the compute dtype, without an adapter."""
        quantized = self.nf4_params
        return (self.shape.parameters - quantized) * self.itemsize + quantized * NF4_BYTES

    @property
    def kv_bytes(self) -> int:
        """One token's keys and values in all layers."""
        return self.shape.kv_size * self.itemsize

    @property
    def state_bytes(self) -> int:
        """One sequence's convolution and recurrent states in all layers."""
        return self.shape.conv_size * self.itemsize + 4 * self.shape.scan_size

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

    @property
    def token_bytes(self) -> TokenBytes:
        """The learner's own figures, from which it chooses its budget and its checkpointing."""
        shape, itemsize = self.shape, self.itemsize
        widths, inputs = shape.widths * itemsize, shape.layers * shape.hidden
        return TokenBytes.of(widths, self.is_fused, inputs, self.kv_bytes, itemsize)

    def learner_plan(self, free: float) -> MemoryPlan:
        """The learner's choice, with `free` bytes left beside `device_state`."""
        gradients = self.training_state(False)["gradients"] * self.is_full
        free += self.device_state(False).get("gradients", 0)  # they don't exist yet
        kind = "cuda" if self.device.cuda else "cpu"
        tokens = self.token_bytes.tokens_in(free, kind, gradients, self.batch.longest)
        return choose_plan(tokens, self.token_budget, self.backend.gradient_checkpointing)

    def forward_backward(self, free: float) -> Parts:
        """What a training pass adds. It holds one micro-batch and the prefix above it.

        `activations` is what autograd saves for the tokens that are not checkpointed, each layer's
        input for the others, and the keys and values of all. `scratch` is a chunk of logits or the
        gradients within one MLP, whichever is larger.
        """
        shape, batch, cost = self.shape, self.batch, self.token_bytes
        plan, (saved, per_pass) = self.learner_plan(free), self._saved()
        if self.uses_tree:
            # The worst case: the prefix is so long that the episodes' own tokens fill the budget.
            pack = min(plan.token_budget, batch.tokens)
            prefix = max(min(batch.longest - pack // batch.episodes, batch.tokens - pack), 0)
            kv = (prefix + pack) * (cost.kv if prefix else self.kv_bytes)
        else:
            pack = min(max(plan.token_budget, batch.longest), batch.episodes * batch.longest)
            prefix, kv = 0, 0
        kept = min(max(plan.max_kept, 0), prefix + pack)
        checkpointed = prefix + pack - kept
        inputs = checkpointed * shape.layers * shape.hidden * self._residual_itemsize
        recomputed = bool(checkpointed) * pack * saved / shape.layers
        adapters = math.ceil(kept / pack) * per_pass
        return {
            "gathered": self._gathered(passes=1 + math.ceil(prefix / pack)),
            "activations": kept * saved + adapters + inputs + recomputed + kv,
            "scratch": max(self._lm_head_scratch(pack), 3 * 4 * shape.intermediate * pack),
        }

    @property
    def _residual_itemsize(self) -> int:
        """Unsharded full fine-tuning has fp32 embeddings, so the residual stream stays in fp32."""
        return 4 if self.is_full and not self.is_sharded else self.itemsize

    @cached_property
    def _saved_on_tree(self) -> Saved | None:
        assert self.lora
        return self.shape.saved(self.lora, self.itemsize, self._residual_itemsize)

    @property
    def has_rough_activations(self) -> bool:
        """What a recurrence saves also depends on its kernels, and on where the tree forks."""
        return bool(self.lora and (self.shape.scan_size or not self._saved_on_tree))

    def _saved(self) -> Saved:
        """Layers without projections save more, so the learner's own figure may be nearer."""
        known = self._saved_on_tree
        if known and self.has_projections:
            return known
        return Saved(max(self.token_bytes.activations, known.per_token if known else 0), 0)

    def _lm_head_scratch(self, tokens: int) -> float:
        """The logits, the LM head's gradients, and its fp32 copy on a device without bf16."""
        logits, head = tokens * self.shape.vocabulary, self.shape.lm_head_params
        if not self.uses_tree:
            return logits * (2 * self.itemsize + 8) + 4 * head * self.is_full
        chunk = min(2**26 if self.device.cuda else 2**23, logits)
        copies = (self._residual_itemsize < 4 and not self.device.bfloat16) + 2 * self.is_full
        return 4 * (3 * chunk + copies * head + 3 * tokens * self.shape.hidden)

    def _gathered(self, passes: int) -> float:
        """`gathered`: what FSDP all-gathers, which is two layers and all outside the layers.

        Full fine-tuning adds the gradients that await their reduction. On a single rank, it is the
        bf16 copy of the LM head, and on the plain pass of the layers, in each of the open `passes`.
        """
        shape, itemsize = self.shape, self.itemsize
        if not self.is_sharded:
            cast = shape.lm_head_params + shape.linear_params * (not self.uses_tree)
            return passes * cast * itemsize * (self.is_full and itemsize < 4)
        layer = max(shape.layer_params - self.nf4_params / shape.layers, 0)
        gradients = (shape.outer_params + shape.layer_params) * (itemsize + 4) * self.is_full
        return (shape.outer_params + 2 * layer) * itemsize + gradients

    def sampler_weights(self, copies_base: bool) -> Parts:
        """`sampler`: its weights. Next to a single LoRA rank it shares the frozen ones."""
        adapter = 0 if self.is_full else 4 * self.trained_params
        head = self.shape.lm_head_params * self.itemsize * (self.device.onednn and self.uses_tree)
        return {"sampler": self.model_bytes * (copies_base or self.is_full) + adapter + head}

    def sampling(self, free: float, replicas: int) -> Parts:
        """What one of the built-in sampler's `replicas` adds to its weights.

        `packed` is a CPU's copy of the linear layers in another layout. `states` are those of
        recurrent layers; they stay where turns end, so any number up to the limit may be in use.
        `cache` is the KV cache, which always grows to hold one episode. `decoding` is the
        activations and logits of one pass.
        """
        shape, batch, cuda = self.shape, self.batch, self.device.cuda
        packed = shape.linear_params * self.itemsize * (self.device.onednn and self.has_projections)
        tokens, most, states = math.ceil(batch.tokens / replicas), limits.max_rows(cuda), 0
        if self.state_bytes and self.uses_tree:
            count = limits.max_states(cuda, free, self.state_bytes)
            most, states = limits.max_rows(cuda, count), min(count, tokens) * self.state_bytes
        room = (free - packed - states) / self.kv_bytes
        limit = min(self.backend.cache_tokens or room * limits.memory_share(cuda), room)
        # The cache doubles, but a CPU's pages take memory only once they are written.
        grown = 2 ** math.ceil(math.log2(tokens)) if cuda else tokens
        cached = max(min(grown, limit), batch.longest)
        rows = min(most, batch.episodes)
        drafted = min(2 * most - rows, limits.MAX_DRAFT_TOKENS * rows)
        computed = min(self.token_budget, limits.MAX_GRAPH_TOKENS, tokens)
        decoding = 4 * (3 * computed * shape.intermediate + (4 * rows + drafted) * shape.vocabulary)
        cache = cached * self.kv_bytes
        return {"packed": packed, "states": states, "cache": cache, "decoding": decoding}

    def engine_minimum(self) -> float:
        """The least that vLLM or SGLang needs on each GPU: the weights and one episode's caches.

        Without --max-model-len, vLLM refuses to start unless a whole context fits. Both keep only
        the window of a layer that has one.
        """
        shape, size = self.shape, self.backend.tensor_parallel
        bounded = any(re.match("--max.model.len", word) for word in self.backend.engine_args)
        needs_context = self.backend.engine == "vllm" and not bounded
        tokens = min(shape.context, 2**20) if needs_context else self.batch.longest
        kv = sum(
            2 * min(tokens, window or tokens) * max(heads / size, 1) * dim
            for heads, dim, window in shape.kv
        )
        return (shape.parameters / size + kv) * self.itemsize + self.state_bytes / size
