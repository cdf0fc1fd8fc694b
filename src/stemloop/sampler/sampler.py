"""Samplers in this process: on the prefix tree, or plainly, through `generate`."""

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig

from stemloop.model.lm_head import as_factor, project, softcap
from stemloop.model.onednn import PackedLinear, can_pack, pack_linears
from stemloop.model.policy import Policy
from stemloop.model.prefix_tree import Pack, common, split
from stemloop.model.tree_attention import hidden_states
from stemloop.protocols import Weights
from stemloop.records import Request, SamplingParams, Turn
from stemloop.sampler.decode_batch import Cohort, DecodeLayout, Stem
from stemloop.sampler.kv_pool import PooledCohort
from stemloop.sampler.limits import MAX_SHARED_PREFIXES
from stemloop.sampler.prefix_cache import PrefillLayout, PrefixCache
from stemloop.sampler.sampling import Reply, draw
from stemloop.sampler.speculative import Drafts, next_reach
from stemloop.sampler.static_batch import StaticDecoder

SHORTEST_STEM = 64  # a shorter one is cheaper to copy than to attend to by itself
BUSY_SHARE = 0.8  # of the cache; the rest is for conversations that wait for a tool


class PlainSampler:
    """The reference, for any causal model. It has its own copy of the trained tensors."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy.replica()
        self.tensors = self.policy.trained()
        self.version = 0
        self.computed_tokens = 0  # counted on the tree only
        self.waiting: list[Reply] = []
        self.max_rows = 64 if policy.device.type == "cpu" else 512
        # The checkpoint's own top-k or repetition penalty would bias the samples.
        self.policy.core.generation_config = GenerationConfig()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(weights.tensors[name])
        self.version = weights.version

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        self.waiting.append(Reply(prompt, random.Random(seed), params))
        return self.waiting[-1].outcome

    def reset(self) -> None:
        """Drop all replies, and all that was cached."""
        self.waiting = []

    def forget(self) -> None:
        """Drop what was made from the present weights. Replies under way are not disturbed."""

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
        # A finished row runs on with the longest, and must not pass the model's context.
        config = self.policy.core.config.get_text_config()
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
        self.policy.core.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(reply.params.max_new_tokens for reply in replies),
            do_sample=False,
            logits_processor=[choose],
            stopping_criteria=[finished],
        )


class TreeSampler(PlainSampler):
    """Runs each distinct prefix once, in the prompts and in the replies."""

    _cohort = Cohort

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.cache = PrefixCache(policy.cache_tokens)
        self.stems: list[Stem] = []
        self.drafts = Drafts()
        self._last: tuple[int, ...] = ()  # the latest prompt that came alone
        self.live: list[Cohort] = []
        self._ready: list[Cohort] = []  # prefilled, and waiting for room
        self._arriving: Iterator[list[Cohort]] = iter(())
        self.packed = pack_linears(self.policy.decoder)
        self.head = self.policy.head
        if can_pack(self.head.weight):
            self.head = PackedLinear(self.head)
            self.packed += [self.head] if self.policy.head.weight.requires_grad else []
        self._head_weight: Tensor | None = None

    def load(self, weights: Weights) -> None:
        """Replies under way keep their keys and values, but no new prompt sees those."""
        super().load(weights)
        self.forget()

    def reset(self) -> None:
        super().reset()
        self.live, self._ready, self._arriving = [], [], iter(())
        self.forget()
        if isinstance(self.head, PackedLinear):
            self.head.forget()

    def forget(self) -> None:
        self.cache, self.stems, self._last = PrefixCache(self.cache.capacity), [], ()
        for cohort in self.live + self._ready:
            cohort.cache = None
        self._head_weight = None
        for layer in self.packed:
            layer.forget()

    @torch.inference_mode()
    def step(self) -> bool:
        """Take in what has room, and add a token or more to every reply under way."""
        arrived = self._admit()
        if not self.live:
            return arrived
        self._decode(self.live)
        self.live = [cohort for cohort in self.live if cohort.rows]
        return True

    def _admit(self) -> bool:
        arrived = False
        while True:
            while self._ready and (not self.live or self._fits(self._ready[0])):
                self.live.append(self._ready.pop(0))
            if self._ready:
                return arrived
            if (cohorts := next(self._arriving, None)) is not None:
                self._ready, arrived = cohorts, True
            elif replies := self._next_replies():
                self._arriving = self._arrivals(replies)
            else:
                return arrived

    def _next_replies(self) -> list[Reply]:
        """Conversations go on longest first, and only as many as the cache can hold.

        Taking turns among more would evict each just before it is needed again.
        """
        taken = [reply for reply in self.waiting if not reply.params.keep_kv_cache]
        going_on = [reply for reply in self.waiting if reply.params.keep_kv_cache]
        going_on.sort(key=lambda reply: -len(reply.prompt))
        stem = max((len(stem.tokens) for stem in self.stems), default=0)
        room = BUSY_SHARE * self.cache.capacity - stem - sum(c.size for c in self.live)
        self.waiting = []
        for i, reply in enumerate(going_on):
            if not i or reply.prompt != going_on[i - 1].prompt:
                room -= max(len(reply.prompt) - stem, 0) + reply.params.max_new_tokens
                if room < 0 and (taken or self.live):
                    self.waiting = going_on[i:]
                    break
            taken.append(reply)
        return taken

    def _fits(self, new: Cohort) -> bool:
        cohorts = [*self.live, new]
        stems = {cohort.stem for cohort in cohorts}
        size = sum(c.size for c in cohorts) + sum(len(stem.tokens) for stem in stems if stem)
        rows = sum(len(cohort.rows) for cohort in self.live)
        return rows < self.max_rows and size <= self.policy.cache_tokens

    def _arrivals(self, replies: list[Reply]) -> Iterator[list[Cohort]]:
        """The prompts are run pack by pack, as they are asked for."""
        alike: dict[tuple[tuple[int, ...], object], list[Reply]] = {}
        for reply in replies:
            alike.setdefault((tuple(reply.prompt), reply.params.distribution), []).append(reply)
        prompts, groups = [prompt for prompt, _ in alike], list(alike.values())
        for pack in split(prompts, self.policy.token_budget):
            yield self._prefill(pack, prompts, groups)

    def _prefill(
        self, pack: Pack, prompts: list[tuple[int, ...]], groups: list[list[Reply]]
    ) -> list[Cohort]:
        """Run what the cache lacks of a pack, and draw the first tokens."""
        layers = self.policy.core.config.get_text_config().num_hidden_layers
        layout = PrefillLayout(pack, prompts, self.cache, layers, self.policy.device)
        if not layout.fresh:
            return []
        hidden = layout.run(self.policy.decoder)
        self.computed_tokens += len(layout.fresh)
        layout.store()
        if not pack.ends:
            return []
        stem = self._stem(layout, [prompts[i] for i in pack.ends])
        skip = len(stem.tokens) if stem else 0
        own, positions = layout.kv[:, :, :, skip:].contiguous(), layout.positions[skip:]
        nodes = torch.arange(skip, len(layout.positions), device=own.device)
        ending = [(i, reply) for i in pack.ends for reply in groups[i]]
        longest = max(reply.params.max_new_tokens for _, reply in ending)
        room = (self.policy.cache_tokens - len(layout.positions)) // longest
        lanes, cohorts = max(min(room, 4 * self.max_rows), 1), []
        for start in range(0, len(ending), lanes):
            rows: dict[int, list[Reply]] = {}
            for i, reply in ending[start : start + lanes]:
                rows.setdefault(i, []).append(reply)
            last = nodes.new_tensor([layout.last[i] for i in rows])
            visible = layout.visible(last, nodes)
            cohort = self._cohort(stem, own, positions, visible, list(rows.values()), self.cache)
            logits = self._logits(hidden[torch.searchsorted(layout.queries, last)])
            draw(logits, cohort.rows, self.version)
            cohort.advance()
            cohorts.append(cohort)
        return [cohort for cohort in cohorts if cohort.rows]

    def _stem(self, layout: PrefillLayout, prompts: list[tuple[int, ...]]) -> Stem | None:
        """A known opening of all these prompts or, failing that, the one that they share."""
        opening = min(prompts)[: common(min(prompts), max(prompts))]
        opening = opening[: min(map(len, prompts)) - 1]
        known = [stem for stem in self.stems if opening[: len(stem.tokens)] == stem.tokens]
        if known:
            return max(known, key=lambda stem: len(stem.tokens))
        if layout.depth:
            opening = opening[: layout.depth]
        elif len(set(prompts)) == 1:  # alone, it shows an opening only by parting from the last
            last, self._last = self._last, opening
            shared = common(last, opening)
            opening = opening[:shared] if shared < min(len(last), len(opening)) else ()
        if len(opening) < SHORTEST_STEM:
            return None
        stem = Stem(opening, layout.kv[:, :, :, : len(opening)].clone())
        self.stems = [*self.stems, stem][-MAX_SHARED_PREFIXES:]
        return stem

    def _decode(self, cohorts: list[Cohort]) -> None:
        """Draw from each place of a cohort's drafts in turn, until a reply parts from its own."""
        cohorts, hidden = self._forward(cohorts)
        self.computed_tokens += len(hidden)
        logits, starts = self._logits(hidden), accumulate(len(c.rows) * c.width for c in cohorts)
        going, place = dict(zip(cohorts, [0, *starts], strict=False)), 0
        while going:
            at = [at + i * c.width + place for c, at in going.items() for i in range(len(c.rows))]
            rows = [row for cohort in going for row in cohort.rows]
            draw(logits if len(at) == len(logits) else logits[at], rows, self.version)
            for cohort in list(going):
                cohort.length += 1
                if not cohort.follows_draft(place):
                    del going[cohort]
                    if cohort.width > 1:
                        cohort.reach = next_reach(cohort.reach, place)
            place += 1
        for cohort in cohorts:
            for reply in (reply for row in cohort.rows for reply in row):
                if reply.done and reply.params.keep_kv_cache:
                    self.drafts.learn(reply)
            cohort.advance()

    def _forward(self, cohorts: list[Cohort]) -> tuple[list[Cohort], Tensor]:
        """The cohorts, in the order of their tokens' hidden states."""
        # A pass that is wide already gains nothing, and its logits are large.
        room = 2 * self.max_rows - sum(len(cohort.rows) for cohort in cohorts)
        for cohort in cohorts:
            most = min(cohort.reach, max(room, 0) // len(cohort.rows))
            cohort.drafts = self.drafts.for_rows(cohort.rows, most)
            room -= len(cohort.rows) * (cohort.width - 1)
        layout = DecodeLayout(cohorts)
        hidden = hidden_states(self.policy.decoder, layout.tokens, layout.positions, layout)
        return layout.cohorts, hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        if isinstance(self.head, PackedLinear):
            return softcap(self.head(hidden), self.policy.logit_cap)
        if self._head_weight is None:
            self._head_weight = as_factor(self.policy.head.weight)
        return softcap(project(hidden.float(), self._head_weight), self.policy.logit_cap)


class GraphSampler(TreeSampler):
    """Decodes in fixed shapes, which a CUDA device replays as graphs."""

    _cohort = PooledCohort

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.static = StaticDecoder(self.policy.decoder, policy.cache_tokens)

    def reset(self) -> None:
        super().reset()
        self.static.reset()

    def _fits(self, new: Cohort) -> bool:
        return super()._fits(new) and self.static.fits([*self.live, new])

    def _forward(self, cohorts: list[Cohort]) -> tuple[list[Cohort], Tensor]:
        return cohorts, self.static.step(cast(list[PooledCohort], cohorts))


def local_sampler(policy: Policy) -> PlainSampler:
    if not policy.uses_prefix_tree:
        return PlainSampler(policy)
    return GraphSampler(policy) if policy.gpu_kernels else TreeSampler(policy)
