"""Sampling tokens from logits. Each reply has its own random stream, so batching can't alter it."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from stemloop.errors import StemloopError
from stemloop.records import SamplingParams, Turn

BLOCK = 64  # tokens; a draw first picks a block of the vocabulary, then a token in it
TOP_P_CANDIDATES = 256  # the likeliest tokens that `top_p` looks at first


@dataclass(eq=False)
class Reply:
    """A reply being sampled. Its length is that of its prompt and its tokens together.

    `watch` sees it after each token, and ends it by returning True. `allowed` gives the mask,
    [vocabulary], of the tokens that may come next. Replies with the same `request` share one turn
    in a server's queue, and fail together. Any thread may set `abandoned`.
    """

    prompt: Sequence[int]
    rng: random.Random
    params: SamplingParams
    watch: Callable[[Any], bool] | None = None
    allowed: Callable[[Any], Tensor] | None = None
    request: object = None
    abandoned: bool = False
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    outcome: Future[Turn] = field(default_factory=Future)
    done: bool = False

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def span(self, start: int, stop: int) -> list[int]:
        """A slice of the prompt followed by the tokens."""
        size = len(self.prompt)
        return [*self.prompt[start:stop], *self.tokens[max(start - size, 0) : max(stop - size, 0)]]

    def add(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        if (self.watch and self.watch(self)) or token in self.params.stop:
            self.end("stop")
        elif len(self.tokens) >= self.params.max_new_tokens:
            self.end("length")

    def end(self, finish: Literal["stop", "length"]) -> None:
        self.done, version = True, min(self.versions[:1], default=0)
        self.outcome.set_result(
            Turn(self.prompt, self.tokens, self.logprobs, finish, version, self.versions)
        )

    def fail(self, error: Exception) -> None:
        self.done = True
        self.outcome.set_exception(error)


def draw(logits: Tensor, rows: dict[Reply, int], version: int) -> None:
    """Add a token to each reply, from its row of the [rows, vocabulary] logits.

    The recorded log-prob is that after temperature and the reply's mask.
    """
    groups: dict[object, dict[Reply, int]] = {}
    for reply, row in rows.items():
        groups.setdefault(reply if reply.allowed else reply.params.distribution, {})[reply] = row
    for group in groups.values():
        distinct = {row: i for i, row in enumerate(sorted(set(group.values())))}
        part = logits if len(distinct) == len(logits) else logits[list(distinct)]
        if allowed := (first := next(iter(group))).allowed:
            part = part.masked_fill(~allowed(first).to(part.device), -torch.inf)
        _draw(part, list(group), [distinct[row] for row in group.values()], version)


def _draw(logits: Tensor, replies: list[Reply], rows: list[int], version: int) -> None:
    temperature, top_p, top_k = replies[0].params.distribution
    if temperature not in (0, 1):
        logits = logits / temperature
    probs, index = logits.softmax(-1), torch.tensor(rows, device=logits.device)
    if probs[:, 0].isnan().any():
        raise StemloopError("the model's outputs are not finite; if it was training, lower --lr")
    if temperature == 0:
        blocks = _in_blocks(probs)
        block = blocks.amax(-1).argmax(-1)[index]
        tokens = block * BLOCK + blocks[index, block].argmax(-1)
    else:
        uniform = logits.new_tensor([reply.rng.getrandbits(24) / 2**24 for reply in replies])
        tokens = _invert_cdf(_top_k_top_p(probs, top_p, top_k), index, uniform)
    picked = zip(replies, rows, tokens.tolist(), probs[index, tokens].log().tolist(), strict=True)
    for reply, row, token, logprob in picked:
        if count := min(reply.params.top_logprobs, logits.shape[1]):
            values, likeliest = logits[row].log_softmax(-1).topk(count)
            top = dict(zip(likeliest.tolist(), values.tolist(), strict=True))
            logprob = top.get(token, logprob)  # the same to the last bit
            reply.top_logprobs.append(list(top.items()))
        reply.add(token, logprob, version)


def _in_blocks(probs: Tensor) -> Tensor:
    """[rows, blocks, BLOCK]. Sums and maxima of blocks are far faster than a scan of a row."""
    padding = -probs.shape[1] % BLOCK
    return (F.pad(probs, (0, padding)) if padding else probs).view(len(probs), -1, BLOCK)


def _invert_cdf(weights: Tensor, rows: Tensor, uniform: Tensor) -> Tensor:
    """For each of `rows`, the token at which its cumulative share first exceeds `uniform`."""

    def search(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The index, and how far into that entry the share falls."""
        # A GPU's parallel scan can fall, or rise at an entry without weight.
        cdf = F.pad(weights.cumsum(-1).where(weights > 0, 0).cummax(-1).values, (1, 0))
        # Rounding must not reach the total, or an entry without weight could be picked.
        points = shares.clamp(max=1 - 2**-23)[:, None] * cdf[:, -1:]
        after = torch.searchsorted(cdf, points, right=True)
        low, high = cdf.gather(1, after - 1), cdf.gather(1, after)
        return after[:, 0] - 1, ((points - low) / (high - low))[:, 0]

    blocks = _in_blocks(weights)
    block, rest = search(blocks.sum(-1)[rows], uniform)
    return block * BLOCK + search(blocks[rows, block], rest)[0]


def _top_k_top_p(probs: Tensor, top_p: float, top_k: int) -> Tensor:
    """Keep the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of the mass."""
    if top_p >= 1 and not top_k:
        return probs
    vocabulary = probs.shape[1]
    ranked, tokens = probs.topk(min(top_k or TOP_P_CANDIDATES, vocabulary))
    while not top_k and ranked.shape[1] < vocabulary and ranked.sum(-1).min() < top_p:
        ranked, tokens = probs.topk(min(8 * ranked.shape[1], vocabulary))
    if top_p < 1:
        mass = ranked.cumsum(-1)
        ranked[:, 1:].masked_fill_(mass[:, :-1] >= top_p * (mass[:, -1:] if top_k else 1), 0)
    return torch.zeros_like(probs).scatter_(1, tokens, ranked)
