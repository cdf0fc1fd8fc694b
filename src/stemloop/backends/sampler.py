"""Samplers in this process: on the prefix tree, or plainly, through `generate`."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from stemloop.backends.cohort import Cohort, DecodeLayout
from stemloop.backends.draws import Reply, draw
from stemloop.model.attention import KeyValues, PackLayout, hidden_states
from stemloop.model.head import softcap
from stemloop.model.linear import PackedLinear, has_onednn, pack_linears
from stemloop.model.policy import Policy
from stemloop.protocols import Weights
from stemloop.records import Request, Sampling, Turn
from stemloop.tree.packs import split


class PlainSampler:
    """The reference, for any causal model. It has its own copy of the trained tensors."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy.replica()
        self.tensors = self.policy.trained()
        self.version = 0
        self.max_rows = 64 if policy.device.type == "cpu" else 512
        # The checkpoint's own top-k or repetition penalty would bias the samples.
        self.policy.core.generation_config = GenerationConfig()

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(weights.tensors[name])
        self.version = weights.version

    def sample(self, requests: Sequence[Request], params: Sampling) -> list[list[Turn]]:
        groups = [[Reply(r.prompt, random.Random(seed)) for seed in r.seeds] for r in requests]
        with torch.inference_mode():
            self._complete(groups, params)
        return [[reply.turn(params, self.version) for reply in group] for group in groups]

    def _complete(self, groups: list[list[Reply]], params: Sampling) -> None:
        waiting = sorted((r for group in groups for r in group), key=lambda r: -len(r.prompt))
        while waiting:
            fit = self.policy.cache_tokens // (len(waiting[0].prompt) + params.max_new_tokens)
            rows = max(min(fit, self.max_rows), 1)
            self._generate(waiting[:rows], params)
            waiting = waiting[rows:]

    def _generate(self, replies: list[Reply], params: Sampling) -> None:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            live = [i for i, reply in enumerate(replies) if not reply.done(params)]
            draw(logits[live].float(), [[replies[i]] for i in live], params.temperature)
            forced = torch.full_like(logits, -torch.inf)
            forced[range(len(replies)), [reply.tokens[-1] for reply in replies]] = 0
            return forced

        def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([reply.done(params) for reply in replies], device=ids.device)

        width = max(len(reply.prompt) for reply in replies)
        padded = [[-1] * (width - len(reply.prompt)) + list(reply.prompt) for reply in replies]
        ids = torch.tensor(padded, device=self.policy.device)
        self.policy.core.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=params.max_new_tokens,
            do_sample=False,
            logits_processor=[choose],
            stopping_criteria=[finished],
        )


class TreeSampler(PlainSampler):
    """Runs each distinct prefix once, in the prompts and in the replies."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.computed_tokens = 0
        self.packed = pack_linears(self.policy.decoder)
        self.head = self.policy.head
        if has_onednn(self.head.weight):
            self.head = PackedLinear(self.head)
            self.packed += [self.head] if self.policy.head.weight.requires_grad else []
        self._head_fp32: Tensor | None = None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self._head_fp32 = None
        for layer in self.packed:
            layer.forget()

    def _complete(self, groups: list[list[Reply]], params: Sampling) -> None:
        waiting = self._prefill(groups, params)
        upcoming = next(waiting, None)
        live: list[Cohort] = []
        while live or upcoming:
            while upcoming and (not live or self._fits(live, upcoming)):
                live.append(upcoming)
                upcoming = next(waiting, None)
            self._decode(live, params)
            live = [cohort for cohort in live if cohort.rows]

    def _fits(self, live: list[Cohort], new: Cohort) -> bool:
        return (
            sum(len(cohort.rows) for cohort in live) < self.max_rows
            and sum(cohort.size for cohort in live) + new.size <= self.policy.cache_tokens
        )

    def _prefill(self, groups: list[list[Reply]], params: Sampling) -> Iterator[Cohort]:
        """Run the prompts, pack by pack as they are asked for, and draw the first tokens."""
        device = self.policy.device
        chain: KeyValues = {}  # of the latest stem, which holds the context of any later pack
        for pack in split([group[0].prompt for group in groups], self.policy.token_budget):
            context = {i: (k[:, : pack.depth], v[:, : pack.depth]) for i, (k, v) in chain.items()}
            layout = PackLayout(pack, context, device, keep=True)
            hidden = layout.run(self.policy.decoder)
            self.computed_tokens += len(pack.tokens)
            prompts = {i: (k.contiguous(), v.contiguous()) for i, (k, v) in layout.seen.items()}
            if pack.is_stem:
                chain = prompts
            ending = [(pack.paths[i][-1], reply) for i in pack.ends for reply in groups[i]]
            nodes = torch.arange(len(layout.positions), device=device)
            room = (self.policy.cache_tokens - len(nodes)) // params.max_new_tokens
            lanes = max(min(room, 4 * self.max_rows), 1)
            for start in range(0, len(ending), lanes):
                rows: dict[int, list[Reply]] = {}
                for node, reply in ending[start : start + lanes]:
                    rows.setdefault(node, []).append(reply)
                last = torch.tensor(list(rows), device=device)
                visible = layout.visible(last + pack.depth, nodes)
                cohort = Cohort(prompts, layout.positions, visible, list(rows.values()), params)
                draw(self._logits(hidden[last]), cohort.rows, params.temperature)
                cohort.advance()
                if cohort.rows:
                    yield cohort

    def _decode(self, cohorts: list[Cohort], params: Sampling) -> None:
        rows = [row for cohort in cohorts for row in cohort.rows]
        tokens = [row[0].tokens[-1] for row in rows]
        positions = [position for cohort in cohorts for position in cohort.next_positions()]
        ids, places = torch.tensor([tokens, positions], device=self.policy.device)
        hidden = hidden_states(self.policy.decoder, ids, places, DecodeLayout(cohorts))
        self.computed_tokens += len(rows)
        draw(self._logits(hidden), rows, params.temperature)
        for cohort in cohorts:
            cohort.length += 1
            cohort.advance()

    def _logits(self, hidden: Tensor) -> Tensor:
        if isinstance(self.head, PackedLinear):
            return softcap(self.head(hidden), self.policy.logit_cap)
        if self._head_fp32 is None:
            self._head_fp32 = self.policy.head.weight.float()
        return softcap(hidden.float() @ self._head_fp32.T, self.policy.logit_cap)


def local_sampler(policy: Policy) -> PlainSampler:
    return TreeSampler(policy) if policy.shares else PlainSampler(policy)
