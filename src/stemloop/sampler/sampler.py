"""The in-process samplers: continuous batching over one KV cache, or plain `generate`."""

import random
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from stemloop.model.layers.longrope import longest_short
from stemloop.model.policy import Policy
from stemloop.model.self_check import with_checked_kernels
from stemloop.protocols import Weights
from stemloop.records import Request, SamplingParams, Turn
from stemloop.sampler import limits
from stemloop.sampler.kv_cache import KVCache, max_cache_tokens
from stemloop.sampler.model_runner import ModelRunner
from stemloop.sampler.sampling import Reply, draw
from stemloop.sampler.scheduler import Pass, Scheduler, by_priority

PLAIN_ROUND = 256  # tokens; after so many, `generate` starts again, and waiting replies can join


class PlainSampler:
    """Samples with transformers' `generate`, for any causal model. It is the reference.

    Every sampler has its own copy of the trained weights, which `load` updates.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy.replica()
        self.tensors = self.policy.trained_parameters()
        self.version = 0
        self.computed_tokens = 0  # only `TreeSampler` counts them
        self.replies: list[Reply] = []  # unfinished, in order of arrival
        self.max_rows = limits.max_rows(policy.device.type != "cpu")
        self.device_failed = False  # in the last pass; CUDA seldom recovers from that
        self._suspects: list[object] = []  # requests that were in a pass that failed
        # The checkpoint's own top-k or repetition penalty would bias the samples.
        self.policy.hf_model.generation_config = GenerationConfig()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(weights.tensors[name])
        self.version = weights.version

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        self.replies.append(Reply(prompt, random.Random(seed), params))
        return self.replies[-1].outcome

    def reset(self) -> None:
        """Drop all replies and caches."""
        self.replies, self._suspects = [], []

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
        """Run one pass. If it fails, a job gets the error, but a server loses only one request."""
        if not self.replies:
            return False
        for reply in self.replies:
            if reply.abandoned:
                reply.end("stop")
        replies = [reply for reply in self.replies if not reply.done]
        if self._suspects:
            suspect = self._suspects.pop()
            replies = [reply for reply in replies if reply.request is suspect]
        try:
            self._run_pass(by_priority(replies))
            self.device_failed &= not replies
        except Exception as error:
            if any(reply.request is None for reply in replies):
                raise
            self._blame(replies, error.with_traceback(None))  # its frames hold the pass's tensors
        finally:
            self.replies = [reply for reply in self.replies if not reply.done]
        return True

    def _blame(self, replies: list[Reply], error: Exception) -> None:
        """Fail a request that had the pass to itself. Several each get a pass of their own next."""
        self.device_failed = isinstance(error, torch.AcceleratorError)
        if len(requests := dict.fromkeys(reply.request for reply in replies)) > 1:
            self._suspects = list(requests)
            return
        for reply in replies:
            if not reply.done:
                reply.fail(error)

    def _run_pass(self, replies: list[Reply]) -> None:
        # `generate` pads finished rows until the longest ends, and none may exceed the context.
        context = getattr(self.policy.config, "max_position_embeddings", None) or 2**31
        capacity, now, width, limit = max_cache_tokens(self.policy), list[Reply](), 0, 0
        longest = longest_short(self.policy.config)
        for reply in replies:
            left = min(reply.params.max_new_tokens - len(reply.tokens), PLAIN_ROUND)
            if now and (len(reply) > longest) != (width > longest):
                continue  # LongRoPE has one set of frequencies for the whole batch
            sizes = max(width, len(reply)), max(limit, left)
            if not now or sum(sizes) <= min(context, capacity // (len(now) + 1)):
                now.append(reply)
                width, limit = sizes
            if len(now) == self.max_rows:
                break
        if now:
            self._generate(
                now, width, min(limit, longest + 1 - width) if width <= longest else limit
            )

    def _draw(self, logits: Tensor, rows: dict[Reply, int]) -> None:
        for reply in rows:
            if reply.params.grammar and not reply.matcher:  # only now, as a queue can be long
                reply.matcher = self.policy.matchers.start(reply.params.grammar)
        draw(logits, rows, self.version)

    def _generate(self, replies: list[Reply], width: int, new_tokens: int) -> None:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            live = {reply: row for row, reply in enumerate(replies) if not reply.done}
            self._draw(logits.float(), live)
            forced = torch.full_like(logits, -torch.inf)
            forced[range(len(replies)), [reply.tokens[-1] for reply in replies]] = 0
            return forced

        def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            ended = [reply.done or reply.abandoned for reply in replies]
            return torch.tensor(ended, device=ids.device)

        padded = [[-1] * (width - len(reply)) + reply.span(0, width) for reply in replies]
        ids = torch.tensor(padded, device=self.policy.device)
        self.policy.hf_model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=new_tokens,
            do_sample=False,
            logits_processor=[choose],
            stopping_criteria=[finished],
        )


class TreeSampler(PlainSampler):
    """Computes each distinct prefix once, in the prompts and in the replies.

    In each step the scheduler picks tokens and gives them slots in the KV cache, the model runner
    computes their logits, and the replies draw from those.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.runner = ModelRunner(self.policy)
        self.scheduler = self._new_scheduler(KVCache(self.policy))

    def _new_scheduler(self, cache: KVCache) -> Scheduler:
        costly_depth = 4 * self.policy.config.hidden_size
        states = cache.states.limit if cache.states else None
        rows = min(self.max_rows, limits.max_rows(self.policy.device.type != "cpu", states))
        return Scheduler(cache, rows, self.policy.token_budget, costly_depth)

    def load(self, weights: Weights) -> None:
        """Replies under way keep their keys and values, but no new reply sees those."""
        super().load(weights)
        self.forget()
        self.runner.update_weights()

    def reset(self) -> None:
        super().reset()
        self.scheduler = self._new_scheduler(KVCache(self.policy))
        self.runner.free(everything=True)

    def forget(self) -> None:
        scheduler, cache = self.scheduler, self.scheduler.cache
        for reply in [reply for reply in scheduler.running if reply.done or not reply.tokens]:
            scheduler.release(reply)
        cache.invalidate()
        self.runner.free(everything=False)
        if not scheduler.running:
            if not self._keeps_cache():
                # Graphs are recorded again whenever a cache grows, so it grows back in one step.
                first_size = max(cache.size, cache.first_size) * self.policy.gpu_kernels
                cache, self.runner.graphs = KVCache(self.policy, first_size), None
            cache.evict_all()
            self.scheduler = self._new_scheduler(cache)

    def _keeps_cache(self) -> bool:
        """Whether the cache is small enough to keep, so that its graphs need no recording again."""
        if self.policy.device.type != "cuda":
            return False
        memory = torch.cuda.get_device_properties(self.policy.device).total_memory
        used = self.scheduler.cache.size * self.policy.kv_bytes
        return self.runner.records_graphs and used <= limits.KEPT_CACHE_SHARE * memory

    def _run_pass(self, replies: list[Reply]) -> None:
        self.scheduler.release_finished()
        plan, succeeded = Pass(), False
        try:
            self.scheduler.schedule(replies, plan)
            if plan.chunks:
                self._compute(plan)
            succeeded = True
        finally:
            self.scheduler.finish(plan, succeeded)

    def _compute(self, plan: Pass) -> None:
        """A reply goes on drawing for as long as the pass has computed the token that it drew."""
        cache, at = self.scheduler.cache, plan.last_slots
        drafted = (slot for slots in plan.drafts.values() for slot in slots.tolist())
        row_of = {slot: row for row, slot in enumerate(dict.fromkeys([*at.values(), *drafted]))}
        saved = {*row_of, *self.scheduler.tips()} if cache.states else ()
        logits = self.runner.logits(cache, plan.chunks, list(row_of), saved)
        self.computed_tokens += sum(len(chunk.tokens) for chunk in plan.chunks)
        while at:
            self._draw(logits, {reply: row_of[slot] for reply, slot in at.items()})
            drawn = {reply: self.scheduler.advance(reply, slot) for reply, slot in at.items()}
            at = {r: slot for r, slot in drawn.items() if slot is not None and slot in row_of}


def local_sampler(policy: Policy) -> PlainSampler:
    if not policy.uses_prefix_tree:
        return PlainSampler(policy)
    return TreeSampler(with_checked_kernels(policy, "sampling", _logprobs_of_samples))


def _logprobs_of_samples(policy: Policy, prompts: list[list[int]]) -> Tensor:
    """For the self-check: the distributions at three steps, after the same tokens on each side."""
    sampler = (TreeSampler if policy.uses_prefix_tree else PlainSampler)(policy)
    vocabulary = len(policy.lm_head.weight)
    params = SamplingParams(3, 1.0, frozenset(), top_logprobs=vocabulary)

    def overwrite(reply: Reply) -> bool:
        reply.tokens[-1] = len(reply.tokens)
        return False

    sampler.replies = replies = [Reply(p, random.Random(0), params, overwrite) for p in prompts]
    while sampler.step():
        pass
    steps = [sorted(step) for reply in replies for step in reply.top_logprobs]
    logprobs = torch.tensor(steps)[..., 1]
    return logprobs - logprobs.mean(-1, keepdim=True)
