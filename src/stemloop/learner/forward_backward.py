"""The learner's pass over a batch: on the prefix tree, or plainly, sequence by sequence.

Both call `finish(index, scores)` once per datum, with a [targets, 2] tensor of log-probs and
entropies, and back-propagate what it returns. Both return the number of tokens that they ran.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from stemloop.model.lm_head import Head, score_logits
from stemloop.model.policy import Policy
from stemloop.model.prefix_tree import Pack, split
from stemloop.model.tree_attention import KeyValues, PackLayout
from stemloop.records import Datum

Finish = Callable[[int, Tensor], Tensor | None]
T = TypeVar("T")
IDLE = Pack(0, False, [0], [0], [1])  # what a rank runs while another has work


class Pace:
    """When the model runs. Ranks that share it must all run it, forward and back, in step."""

    in_step = False

    def more(self, mine: bool) -> bool:
        """Whether there is another forward pass to make, given whether this rank has one."""
        return mine

    def forward(self, run: Callable[[], T]) -> T:
        return run()


@dataclass
class _Open:
    """A pack whose graph is kept while its losses, and packs below it, add up gradients."""

    pack: Pack
    context: KeyValues = field(default_factory=dict)
    scores: Tensor | None = None
    rows: dict[int, list[int]] = field(default_factory=dict)
    _cuts: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def cut(self, output: Tensor) -> Tensor:
        leaf = output.detach().requires_grad_(output.requires_grad)
        self._cuts.append((output, leaf))
        return leaf

    def holds(self, pack: Pack) -> bool:
        return self.pack.is_stem and self.pack.depth < pack.depth

    def backward(self) -> None:
        reached = [(output, leaf.grad) for output, leaf in self._cuts if leaf.grad is not None]
        if reached:
            outputs, gradients = zip(*reached, strict=True)
            torch.autograd.backward(outputs, gradients)


def tree_pass(
    policy: Policy,
    data: Sequence[Datum],
    finish: Finish,
    temperature: float,
    entropy: bool,
    pace: Pace,
) -> int:
    targets = [datum.targets for datum in data]
    inputs = [datum.tokens[: spots[-1]] for datum, spots in zip(data, targets, strict=True)]
    above: list[_Open] = []

    def run(pack: Pack) -> _Open:
        context = above[-1].context if pack.depth else {}
        layout = layout_for(pack, context, policy.device, pack.is_stem, policy.gpu_kernels)
        wanted = {
            i: [
                (path[t - 1 - pack.depth], data[i].label_tokens[t])
                for t in targets[i]
                if 0 < t - pack.depth <= len(path)
            ]
            for i, path in pack.paths.items()
        }
        # Each distinct (node, token) pair is scored once. In step, the head must always run.
        pairs = sorted({pair for mine in wanted.values() for pair in mine})
        pairs = pairs or [(0, 0)] * pace.in_step

        def forward() -> Tensor | None:
            with policy.autocast():
                hidden = layout.run(policy.decoder)
            head = Head(policy.head.weight, policy.logit_cap, temperature, entropy)
            return (
                head.score(hidden, *torch.tensor(pairs, device=hidden.device).T) if pairs else None
            )

        row = {pair: i for i, pair in enumerate(pairs)}
        made = _Open(pack, rows={i: [row[pair] for pair in mine] for i, mine in wanted.items()})
        if (scores := pace.forward(forward)) is not None:
            made.scores = made.cut(scores)
            if pace.in_step and scores.requires_grad:
                made.scores.grad = torch.zeros_like(scores)
        made.context = {i: (made.cut(k), made.cut(v)) for i, (k, v) in layout.seen.items()}
        layout.seen.clear()
        _backward([finish(i, _gather([*above, made], i)) for i in pack.ends])
        return made

    packs, computed = split(inputs, policy.token_budget), 0
    due = next(packs, None)
    while True:
        mine = due if due and (not above or above[-1].holds(due)) else None
        if pace.more(mine is not None):
            above.append(run(mine or IDLE))
        elif above:
            above.pop().backward()
        else:
            return computed
        if mine:
            computed, due = computed + len(mine.tokens), next(packs, None)


def _gather(chain: list[_Open], index: int) -> Tensor:
    return torch.cat([link.scores[link.rows[index]] for link in chain if link.scores is not None])


def plain_pass(
    policy: Policy,
    data: Sequence[Datum],
    finish: Finish,
    temperature: float,
    entropy: bool,
    pace: Pace,
) -> int:
    """The reference: the model's own forward pass, padded on the right."""
    targets = [datum.targets for datum in data]
    lengths = [spots[-1] for spots in targets]
    can_skip = "logits_to_keep" in inspect.signature(policy.core.forward).parameters

    def logits_of(rows: list[Sequence[int]], keep: int) -> Tensor:
        ids = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.long)
        mask = torch.zeros_like(ids)
        for i, row in enumerate(rows):
            ids[i, : len(row)], mask[i, : len(row)] = torch.tensor(row), 1
        with policy.autocast():
            logits: Tensor = policy.core(
                input_ids=ids.to(policy.device),
                attention_mask=mask.to(policy.device),
                use_cache=False,
                **({"logits_to_keep": keep} if can_skip else {}),
            ).logits
        return logits

    def run(batch: list[int]) -> None:
        width = max(lengths[i] for i in batch)
        keep = width + 1 - min(targets[i][0] for i in batch)
        rows = [data[i].tokens[: lengths[i]] for i in batch]
        losses = []
        for own, i in zip(pace.forward(lambda: logits_of(rows, keep)), batch, strict=True):
            picked = own[[t - 1 - width for t in targets[i]]].float() / temperature
            tokens = torch.tensor(
                [data[i].label_tokens[t] for t in targets[i]], device=policy.device
            )
            places = torch.arange(len(tokens), device=policy.device)
            losses.append(finish(i, score_logits(picked, places, tokens, entropy)))
        _backward(losses)

    batches = _micro_batches(lengths, policy.token_budget)
    while pace.more(bool(batch := next(batches, []))):
        if batch:
            run(batch)
        elif (idle := pace.forward(lambda: logits_of([IDLE.tokens], 1))).requires_grad:
            torch.autograd.backward(idle, torch.zeros_like(idle))
    return sum(lengths)


def _micro_batches(lengths: list[int], budget: int) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    while order:
        rows = max(budget // lengths[order[0]], 1)
        yield order[:rows]
        order = order[rows:]


def _backward(losses: list[Tensor | None]) -> None:
    if real := [loss for loss in losses if loss is not None]:
        torch.autograd.backward(torch.stack(real).sum())


def layout_for(
    pack: Pack, context: KeyValues, device: torch.device, keep: bool, flex: bool = False
) -> PackLayout:
    """How a pack attends: in tiles or, with `flex`, by FlexAttention."""
    if not flex:
        return PackLayout(pack, context, device, keep)
    from stemloop.model.flex_attention import FlexLayout  # slow to import

    return FlexLayout(pack, context, device, keep)
