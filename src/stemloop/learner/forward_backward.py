"""The forward and backward pass over a batch: on the prefix tree, or plainly, as a padded batch.

Both passes call `loss_of(index, scores)` once for each datum, and backpropagate its result unless
that is None. `scores` is [targets, 2]: the log-prob and the entropy at each trained token. Both
return the number of tokens that they ran through the model.
"""

import inspect
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from stemloop.learner.memory import plan_memory
from stemloop.model.layers.longrope import longest_short, marked
from stemloop.model.lm_head import ChunkedLMHead, apply_masks, cast_weight, score_logits
from stemloop.model.path_cache import PathCache, PrefixStates
from stemloop.model.policy import Policy
from stemloop.model.prefix_tree import MicroBatch, split_tree
from stemloop.model.token_masks import TargetMasks
from stemloop.model.tree_attention import TreeAttention
from stemloop.records import Datum

LossOf = Callable[[int, Tensor], Tensor | None]
T = TypeVar("T")
DUMMY_BATCH = MicroBatch(0, False, tokens=[0], positions=[0], subtree_end=[1])


class RankSync:
    """Keeps FSDP ranks in lockstep. This base class is for a single process, and does nothing.

    All ranks must run the same sequence of forward and backward passes, though each has different
    data. So a rank that has no work runs `DUMMY_BATCH`, with a gradient of zero.
    """

    lockstep = False

    def any_rank(self, has_work: bool) -> bool:
        """Whether this or any other rank has a forward pass to run."""
        return has_work

    def forward(self, run: Callable[[], T]) -> T:
        """Run one forward pass. FSDP gathers the embeddings and the LM head around it."""
        return run()


@dataclass
class _Activations:
    """The outputs of a micro-batch that has run forward, but not yet backward.

    Losses use a detached copy of the scores, so their backward passes stop there, where the
    gradients add up. Those of the keys and values add up in the `PathCache`. `backward` then sends
    the sums through the model.
    """

    batch: MicroBatch
    kept_tokens: int  # on the path down to here, whose activations are not checkpointed
    score_rows: dict[int, list[int]]  # datum index -> its rows of `scores`
    outputs: Tensor | None  # [distinct predictions, 2]
    handles: list[Tensor]  # of a shared prefix's keys and values
    states: PrefixStates

    def __post_init__(self) -> None:
        self.scores = self.outputs
        if self.outputs is not None and self.outputs.requires_grad:
            self.scores = self.outputs.detach().requires_grad_()
            self.scores.grad = torch.zeros_like(self.outputs)  # all ranks must run backward

    def is_prefix_of(self, batch: MicroBatch) -> bool:
        return self.batch.is_shared_prefix and self.batch.prefix_length < batch.prefix_length

    def backward(self) -> None:
        used = [(handle, handle.detach()) for handle in self.handles if handle.requires_grad]
        used += self.states.gradients()
        if self.outputs is not None and self.scores is not None and self.scores.grad is not None:
            used.append((self.outputs, self.scores.grad))
        if used:
            outputs, gradients = zip(*used, strict=True)
            torch.autograd.backward(outputs, gradients)


def tree_pass(
    policy: Policy,
    data: Sequence[Datum],
    loss_of: LossOf,
    temperature: float,
    entropy: bool,
    sync: RankSync,
) -> int:
    """Run each shared prefix forward once and backward once, however many sequences continue it.

    It walks the micro-batches depth first. For a shared prefix P that is continued by A and B:

        forward P, forward A, backward A, forward B, backward B, backward P

    Only the micro-batches on the path from the root hold activations, so memory is bounded by the
    token budget plus the longest sequence, whatever the size of the batch. Those that don't fit in
    the free memory are checkpointed.
    """
    targets, masks = [datum.targets for datum in data], TargetMasks(policy, data)
    inputs = [datum.tokens[: positions[-1]] for datum, positions in zip(data, targets, strict=True)]
    limit, layout = longest_short(policy.config), policy.layout
    inputs = [marked(tokens, len(tokens) > limit) for tokens in inputs]
    memory = plan_memory(policy, max(map(len, inputs), default=0))
    tree, attention_class = list(split_tree(inputs, memory.token_budget)), _attention_class(policy)
    nodes = max((batch.prefix_length + len(batch.tokens) for batch in tree), default=0)
    cache = PathCache(nodes + attention_class.padding)
    stack: list[_Activations] = []  # the path from the root

    def forward(batch: MicroBatch) -> _Activations:
        own_cache = PathCache(1 + attention_class.padding) if batch is DUMMY_BATCH else cache
        states = PrefixStates(stack[-1].states if batch.prefix_length else None)
        attention = attention_class(batch, own_cache, policy.device, states)
        of_datum = {
            i: _predictions(data[i], targets[i], masks.ids[i], batch, path)
            for i, path in batch.paths.items()
        }
        predictions = sorted({each for own in of_datum.values() for each in own})
        if sync.lockstep and not predictions:  # every rank must run the LM head
            predictions = [(0, 0, 0)]
        # A prefix leaves room for the micro-batches below it, since those are many.
        above, below = stack[-1].kept_tokens if stack else 0, memory.token_budget
        keep = above + len(batch.tokens) + below * batch.is_shared_prefix <= memory.max_kept
        policy.set_checkpointing(not keep)
        handles: list[Tensor] = []

        def run_model() -> Tensor | None:
            with policy.autocast():
                hidden, handles[:] = attention.run(policy.decoder)
            if not predictions:
                return None
            weight = cast_weight(policy.lm_head.weight, policy.dtype)
            head = ChunkedLMHead(
                weight, layout.logit_cap, temperature / layout.logit_scale, entropy
            )
            nodes, _, tokens = torch.tensor(predictions).T.contiguous().to(hidden.device)
            return head.score(hidden, nodes, tokens, masks[[mask for _, mask, _ in predictions]])

        scores = sync.forward(run_model)
        row_of = {each: row for row, each in enumerate(predictions)}
        rows = {i: [row_of[each] for each in own] for i, own in of_datum.items()}
        kept = above + len(batch.tokens) * keep
        return _Activations(batch, kept, rows, scores, handles * batch.is_shared_prefix, states)

    batches, computed_tokens = iter(tree), 0
    upcoming = next(batches, None)
    while True:
        # Go down if the next micro-batch continues the top of the stack, and otherwise back up.
        batch = upcoming if upcoming and (not stack or stack[-1].is_prefix_of(upcoming)) else None
        if sync.any_rank(batch is not None):
            stack.append(forward(batch or DUMMY_BATCH))
            _backward([loss_of(i, _gather_scores(stack, i)) for i in stack[-1].batch.ends])
        elif stack:
            stack.pop().backward()
        else:
            return computed_tokens
        if batch:
            computed_tokens += len(batch.tokens)
            upcoming = next(batches, None)


def _predictions(
    datum: Datum, targets: Sequence[int], mask_ids: list[int], batch: MicroBatch, path: list[int]
) -> list[tuple[int, int, int]]:
    """(node, mask, token) for each target. The node at position t - 1 predicts the token at t."""
    depth = batch.prefix_length
    here = targets[bisect_right(targets, depth) : bisect_right(targets, depth + len(path))]
    return [(path[t - 1 - depth], mask_ids[t], datum.label_tokens[t]) for t in here]


def _attention_class(policy: Policy) -> type[TreeAttention]:
    if not policy.gpu_kernels:
        return TreeAttention
    from stemloop.model.flex_attention import FlexTreeAttention  # slow to import

    return FlexTreeAttention


def _gather_scores(path: list[_Activations], index: int) -> Tensor:
    """[targets, 2]: one datum's scores, from all the micro-batches that it passes through."""
    return torch.cat([out.scores[out.score_rows[index]] for out in path if out.scores is not None])


def plain_pass(
    policy: Policy,
    data: Sequence[Datum],
    loss_of: LossOf,
    temperature: float,
    entropy: bool,
    sync: RankSync,
) -> int:
    """The model's own forward pass on right-padded batches. It is the reference for `tree_pass`."""
    targets, masks = [datum.targets for datum in data], TargetMasks(policy, data)
    lengths = [positions[-1] for positions in targets]
    memory = plan_memory(policy, max(lengths, default=0))
    can_skip_logits = "logits_to_keep" in inspect.signature(policy.hf_model.forward).parameters

    def logits_of(rows: list[Sequence[int]], last: int) -> Tensor:
        """[rows, positions, vocabulary], for at least the `last` positions."""
        ids = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.long)
        mask = torch.zeros_like(ids)
        for i, row in enumerate(rows):
            ids[i, : len(row)], mask[i, : len(row)] = torch.tensor(row), 1
        with policy.autocast():
            logits: Tensor = policy.hf_model(
                input_ids=ids.to(policy.device),
                attention_mask=mask.to(policy.device),
                use_cache=False,
                **({"logits_to_keep": last} if can_skip_logits else {}),
            ).logits
        return logits

    def run(batch: list[int]) -> None:
        width = max(lengths[i] for i in batch)
        last = width + 1 - min(targets[i][0] for i in batch)
        rows = [data[i].tokens[: lengths[i]] for i in batch]
        policy.set_checkpointing(width * len(rows) > memory.max_kept)
        losses = []
        for logits, i in zip(sync.forward(lambda: logits_of(rows, last)), batch, strict=True):
            picked = logits[[t - 1 - width for t in targets[i]]].float() / temperature
            picked = apply_masks(picked, masks[[masks.ids[i][t] for t in targets[i]]])
            labels = [data[i].label_tokens[t] for t in targets[i]]
            tokens = torch.tensor(labels, device=policy.device)
            each_row = torch.arange(len(tokens), device=policy.device)
            losses.append(loss_of(i, score_logits(picked, each_row, tokens, entropy)))
        _backward(losses)

    batches = _batch_by_length(lengths, memory.token_budget, longest_short(policy.config))
    while sync.any_rank(bool(batch := next(batches, []))):
        if batch:
            run(batch)
        elif (dummy := sync.forward(lambda: logits_of([DUMMY_BATCH.tokens], 1))).requires_grad:
            torch.autograd.backward(dummy, torch.zeros_like(dummy))
    return sum(lengths)


def _batch_by_length(lengths: list[int], budget: int, short: int) -> Iterator[list[int]]:
    """LongRoPE would give a `short` sequence the frequencies of a longer one in its batch."""
    ranked = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    for _, alike in groupby(ranked, lambda i: lengths[i] > short):
        order = list(alike)
        while order:
            rows = max(budget // lengths[order[0]], 1)
            yield order[:rows]
            order = order[rows:]


def _backward(losses: list[Tensor | None]) -> None:
    if tensors := [loss for loss in losses if loss is not None]:
        torch.autograd.backward(torch.stack(tensors).sum())
