"""The in-process samplers: continuous batching on the prefix tree, or plain `generate`."""

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig

from stemloop.model.lm_head import cast_weight, project, softcap
from stemloop.model.onednn import PackedLinear, can_pack, pack_linears
from stemloop.model.policy import Policy
from stemloop.model.prefix_tree import MicroBatch, common_prefix_length, split_tree
from stemloop.model.tree_attention import run_decoder
from stemloop.protocols import Weights
from stemloop.records import Request, SamplingParams, Turn
from stemloop.sampler.decode_batch import DecodeAttention, DecodeBatch, SharedPrefix
from stemloop.sampler.kv_pool import PooledDecodeBatch
from stemloop.sampler.limits import MAX_SHARED_PREFIXES
from stemloop.sampler.prefix_cache import PrefillAttention, PrefixCache
from stemloop.sampler.sampling import Reply, draw
from stemloop.sampler.speculative import NgramDrafter, next_max_draft
from stemloop.sampler.static_batch import StaticDecoder

MIN_SHARED_PREFIX = 64  # tokens; a shorter one is cheaper to copy than to attend to separately
DECODE_SHARE = 0.8  # of the cache; the rest is for conversations that wait for a tool


class PlainSampler:
    """Samples with transformers' `generate`, for any causal model. It is the reference.

    Every sampler has its own copy of the trained weights, which `load` updates.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy.replica()
        self.tensors = self.policy.trained_parameters()
        self.version = 0
        self.computed_tokens = 0  # only `TreeSampler` counts them
        self.waiting: list[Reply] = []
        self.max_rows = 64 if policy.device.type == "cpu" else 512
        # The checkpoint's own top-k or repetition penalty would bias the samples.
        self.policy.hf_model.generation_config = GenerationConfig()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(weights.tensors[name])
        self.version = weights.version

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        self.waiting.append(Reply(prompt, random.Random(seed), params))
        return self.waiting[-1].outcome

    def reset(self) -> None:
        """Drop all replies and caches."""
        self.waiting = []

    def forget(self) -> None:
        """Drop all caches derived from the current weights. Unfinished replies continue."""

    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Turn]]:
        """For each request, one turn per seed."""
        groups = [[self.submit(r.prompt, seed, params) for seed in r.seeds] for r in requests]
        while self.step():
            pass
        return [[outcome.result() for outcome in group] for group in groups]

    @torch.inference_mode()
    def step(self) -> bool:
        if not self.waiting:
            return False
        # `generate` pads finished rows until the longest ends, and none may exceed the context.
        config = self.policy.hf_model.config.get_text_config()
        context = getattr(config, "max_position_embeddings", None) or 2**31
        now: list[Reply] = []
        width = limit = 0
        for reply in self.waiting:
            sizes = max(width, len(reply.prompt)), max(limit, reply.params.max_new_tokens)
            if not now or sum(sizes) <= min(context, self.policy.cache_tokens // (len(now) + 1)):
                now.append(reply)
                width, limit = sizes
            if len(now) == self.max_rows:
                break
        self._generate(now)
        self.waiting = [reply for reply in self.waiting if not reply.done]
        return True

    def _generate(self, replies: list[Reply]) -> None:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            live = [i for i, reply in enumerate(replies) if not reply.done]
            draw(logits[live].float(), [[replies[i]] for i in live], self.version)
            forced = torch.full_like(logits, -torch.inf)
            forced[range(len(replies)), [reply.tokens[-1] for reply in replies]] = 0
            return forced

        def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([reply.done for reply in replies], device=ids.device)

        width = max(len(reply.prompt) for reply in replies)
        padded = [[-1] * (width - len(reply.prompt)) + list(reply.prompt) for reply in replies]
        ids = torch.tensor(padded, device=self.policy.device)
        self.policy.hf_model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(reply.params.max_new_tokens for reply in replies),
            do_sample=False,
            logits_processor=[choose],
            stopping_criteria=[finished],
        )


class TreeSampler(PlainSampler):
    """Computes each distinct prefix once, in the prompts and in the replies.

    Prompts are prefilled in micro-batches, each of which becomes a `DecodeBatch`. Every `step`
    admits the batches that fit the KV cache, and then decodes all live ones in one forward pass.
    """

    _batch_class = DecodeBatch

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.cache = PrefixCache(policy.cache_tokens)
        self.prefixes: list[SharedPrefix] = []
        self.drafts = NgramDrafter()
        self._last_prompt: tuple[int, ...] = ()  # the latest prompt that was prefilled alone
        self.live: list[DecodeBatch] = []
        self._ready: list[DecodeBatch] = []  # prefilled, and waiting for room
        self._prefilling: Iterator[list[DecodeBatch]] = iter(())
        self.packed = pack_linears(self.policy.decoder)
        self.head = self.policy.lm_head
        if can_pack(self.head.weight):
            self.head = PackedLinear(self.head)
            self.packed += [self.head] if self.policy.lm_head.weight.requires_grad else []
        self._head_weight: Tensor | None = None

    def load(self, weights: Weights) -> None:
        """Unfinished replies keep their KV cache, but new prompts never use stale entries."""
        super().load(weights)
        self.forget()

    def reset(self) -> None:
        super().reset()
        self.live, self._ready, self._prefilling = [], [], iter(())
        self.forget()
        if isinstance(self.head, PackedLinear):
            self.head.forget()

    def forget(self) -> None:
        self.cache, self.prefixes, self._last_prompt = PrefixCache(self.cache.capacity), [], ()
        for batch in self.live + self._ready:
            batch.cache = None
        self._head_weight = None
        for layer in self.packed:
            layer.forget()

    @torch.inference_mode()
    def step(self) -> bool:
        """Admit the prompts that fit, and add at least one token to every live reply."""
        arrived = self._admit()
        if not self.live:
            return arrived
        self._decode(self.live)
        self.live = [batch for batch in self.live if batch.rows]
        return True

    def _admit(self) -> bool:
        arrived = False
        while True:
            while self._ready and (not self.live or self._fits(self._ready[0])):
                self.live.append(self._ready.pop(0))
            if self._ready:
                return arrived
            if (batches := next(self._prefilling, None)) is not None:
                self._ready, arrived = batches, True
            elif replies := self._next_replies():
                self._prefilling = self._prefill_lazily(replies)
            else:
                return arrived

    def _next_replies(self) -> list[Reply]:
        """The replies to admit. Conversations go longest first, as many as the cache holds.

        With more of them, each would be evicted just before its next turn.
        """
        taken = [reply for reply in self.waiting if not reply.params.keep_kv_cache]
        multi_turn = [reply for reply in self.waiting if reply.params.keep_kv_cache]
        multi_turn.sort(key=lambda reply: -len(reply.prompt))
        shared = max((len(prefix.tokens) for prefix in self.prefixes), default=0)
        room = DECODE_SHARE * self.cache.capacity - shared - sum(b.size for b in self.live)
        self.waiting = []
        for i, reply in enumerate(multi_turn):
            if not i or reply.prompt != multi_turn[i - 1].prompt:
                room -= max(len(reply.prompt) - shared, 0) + reply.params.max_new_tokens
                if room < 0 and (taken or self.live):
                    self.waiting = multi_turn[i:]
                    break
            taken.append(reply)
        return taken

    def _fits(self, new: DecodeBatch) -> bool:
        batches = [*self.live, new]
        prefixes = {batch.prefix for batch in batches}
        size = sum(b.size for b in batches) + sum(len(p.tokens) for p in prefixes if p)
        rows = sum(len(batch.rows) for batch in self.live)
        return rows < self.max_rows and size <= self.policy.cache_tokens

    def _prefill_lazily(self, replies: list[Reply]) -> Iterator[list[DecodeBatch]]:
        """Yield the decode batches of one micro-batch of prompts at a time."""
        by_prompt: dict[tuple[tuple[int, ...], object], list[Reply]] = {}
        for reply in replies:
            by_prompt.setdefault((tuple(reply.prompt), reply.params.distribution), []).append(reply)
        prompts, groups = [prompt for prompt, _ in by_prompt], list(by_prompt.values())
        for micro_batch in split_tree(prompts, self.policy.token_budget):
            yield self._prefill(micro_batch, prompts, groups)

    def _prefill(
        self, micro_batch: MicroBatch, prompts: list[tuple[int, ...]], groups: list[list[Reply]]
    ) -> list[DecodeBatch]:
        """Compute the tokens that are not cached, and sample each reply's first token."""
        layers = self.policy.hf_model.config.get_text_config().num_hidden_layers
        attention = PrefillAttention(micro_batch, prompts, self.cache, layers, self.policy.device)
        if not attention.uncached:
            return []
        hidden = attention.run(self.policy.decoder)
        self.computed_tokens += len(attention.uncached)
        attention.store()
        if not micro_batch.ends:
            return []
        prefix = self._find_prefix(attention, [prompts[i] for i in micro_batch.ends])
        skip = len(prefix.tokens) if prefix else 0
        kv, positions = attention.kv[:, :, :, skip:].contiguous(), attention.positions[skip:]
        nodes = torch.arange(skip, len(attention.positions), device=kv.device)
        ending = [(i, reply) for i in micro_batch.ends for reply in groups[i]]
        longest = max(reply.params.max_new_tokens for _, reply in ending)
        room = (self.policy.cache_tokens - len(attention.positions)) // longest
        lanes, batches = max(min(room, 4 * self.max_rows), 1), []
        for start in range(0, len(ending), lanes):
            rows: dict[int, list[Reply]] = {}
            for i, reply in ending[start : start + lanes]:
                rows.setdefault(i, []).append(reply)
            last = nodes.new_tensor([attention.last[i] for i in rows])
            visible = attention.visible(last, nodes)
            batch = self._batch_class(
                prefix, kv, positions, visible, list(rows.values()), self.cache
            )
            logits = self._logits(hidden[torch.searchsorted(attention.queries, last)])
            draw(logits, batch.rows, self.version)
            batch.advance()
            batches.append(batch)
        return [batch for batch in batches if batch.rows]

    def _find_prefix(
        self, attention: PrefillAttention, prompts: list[tuple[int, ...]]
    ) -> SharedPrefix | None:
        """The longest known prefix of all these prompts, or else a new one that they share."""
        common = min(prompts)[: common_prefix_length(min(prompts), max(prompts))]
        common = common[: min(map(len, prompts)) - 1]
        known = [p for p in self.prefixes if common[: len(p.tokens)] == p.tokens]
        if known:
            return max(known, key=lambda prefix: len(prefix.tokens))
        if attention.prefix_length:
            common = common[: attention.prefix_length]
        elif len(set(prompts)) == 1:  # with one prompt, infer the prefix from the previous one
            last, self._last_prompt = self._last_prompt, common
            shared = common_prefix_length(last, common)
            common = common[:shared] if shared < min(len(last), len(common)) else ()
        if len(common) < MIN_SHARED_PREFIX:
            return None
        prefix = SharedPrefix(common, attention.kv[:, :, :, : len(common)].clone())
        self.prefixes = [*self.prefixes, prefix][-MAX_SHARED_PREFIXES:]
        return prefix

    def _decode(self, batches: list[DecodeBatch]) -> None:
        """One forward pass. A batch samples further tokens as long as they match its drafts."""
        batches, hidden = self._forward(batches)
        self.computed_tokens += len(hidden)
        logits, starts = self._logits(hidden), accumulate(len(b.rows) * b.width for b in batches)
        active, place = dict(zip(batches, [0, *starts], strict=False)), 0
        while active:
            at = [at + i * b.width + place for b, at in active.items() for i in range(len(b.rows))]
            rows = [row for batch in active for row in batch.rows]
            draw(logits if len(at) == len(logits) else logits[at], rows, self.version)
            for batch in list(active):
                batch.length += 1
                if not batch.follows_draft(place):
                    del active[batch]
                    if batch.width > 1:
                        batch.max_draft = next_max_draft(batch.max_draft, place)
            place += 1
        for batch in batches:
            for reply in (reply for row in batch.rows for reply in row):
                if reply.done and reply.params.keep_kv_cache:
                    self.drafts.learn(reply)
            batch.advance()

    def _forward(self, batches: list[DecodeBatch]) -> tuple[list[DecodeBatch], Tensor]:
        """The batches, reordered, and the [tokens, hidden] states in that order."""
        # Drafts don't speed up a pass that already has many rows, and their logits take memory.
        room = 2 * self.max_rows - sum(len(batch.rows) for batch in batches)
        for batch in batches:
            limit = min(batch.max_draft, max(room, 0) // len(batch.rows))
            batch.drafts = self.drafts.for_rows(batch.rows, limit)
            room -= len(batch.rows) * (batch.width - 1)
        attention = DecodeAttention(batches)
        hidden = run_decoder(self.policy.decoder, attention.tokens, attention.positions, attention)
        return attention.batches, hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        if isinstance(self.head, PackedLinear):
            return softcap(self.head(hidden), self.policy.logit_cap)
        if self._head_weight is None:
            self._head_weight = cast_weight(self.policy.lm_head.weight)
        return softcap(project(hidden.float(), self._head_weight), self.policy.logit_cap)


class GraphSampler(TreeSampler):
    """Decodes in fixed shapes, which a CUDA device replays as graphs."""

    _batch_class = PooledDecodeBatch

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.static = StaticDecoder(self.policy.decoder, policy.cache_tokens)

    def reset(self) -> None:
        super().reset()
        self.static.reset()

    def _fits(self, new: DecodeBatch) -> bool:
        return super()._fits(new) and self.static.fits([*self.live, new])

    def _forward(self, batches: list[DecodeBatch]) -> tuple[list[DecodeBatch], Tensor]:
        return batches, self.static.step(cast(list[PooledDecodeBatch], batches))


def local_sampler(policy: Policy) -> PlainSampler:
    if not policy.uses_prefix_tree:
        return PlainSampler(policy)
    return GraphSampler(policy) if policy.gpu_kernels else TreeSampler(policy)
