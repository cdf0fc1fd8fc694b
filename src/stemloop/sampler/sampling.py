"""Sampling tokens from logits. Each reply has its own random stream, so batching can't alter it."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from stemloop.errors import StemloopError
from stemloop.records import SamplingParams, Turn


@dataclass
class Reply:
    """A reply being sampled. `watch` sees it after each token, and ends it by returning True."""

    prompt: Sequence[int]
    rng: random.Random
    params: SamplingParams
    watch: Callable[["Reply"], bool] | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    outcome: Future[Turn] = field(default_factory=Future)

    @property
    def done(self) -> bool:
        return self.outcome.done()

    def add(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        stopped = bool(self.watch and self.watch(self)) or token in self.params.stop
        if stopped or len(self.tokens) >= self.params.max_new_tokens:
            finish: Literal["stop", "length"] = "stop" if stopped else "length"
            self.outcome.set_result(
                Turn(
                    self.prompt, self.tokens, self.logprobs, finish, self.versions[0], self.versions
                )
            )


def draw(logits: Tensor, rows: Sequence[Sequence[Reply]], version: int) -> None:
    """Add a token to each reply, from the [rows, vocabulary] logits of its row.

    The recorded log-prob is that after temperature.
    """
    by_distribution: dict[object, list[int]] = {}
    for i, row in enumerate(rows):
        by_distribution.setdefault(row[0].params.distribution, []).append(i)
    for own in by_distribution.values():
        part = logits if len(by_distribution) == 1 else logits[own]
        _draw(part, [rows[i] for i in own], version)


def _draw(logits: Tensor, rows: list[Sequence[Reply]], version: int) -> None:
    temperature, top_p, top_k = rows[0][0].params.distribution
    if temperature not in (0, 1):
        logits = logits / temperature
    logprobs = logits.log_softmax(-1)
    width = max(map(len, rows))
    if temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True).expand(-1, width)
    else:
        # 24 bits are exact in fp32 and stay below 1, so the search never runs off the end.
        uniform = [
            [reply.rng.getrandbits(24) / 2**24 for reply in row] + [0.0] * (width - len(row))
            for row in rows
        ]
        cdf = _top_k_top_p(logits.softmax(-1), top_p, top_k).cumsum_(-1)
        points = cdf.new_tensor(uniform) * cdf[:, -1:]
        tokens = torch.searchsorted(cdf, points, right=True).clamp_(max=cdf.shape[1] - 1)
    picked = logprobs.gather(1, tokens)
    if picked.isnan().any():
        raise StemloopError("the model's outputs are not finite; if it was training, lower --lr")
    for row, own in zip(rows, logprobs, strict=True):
        for reply in row:
            if count := min(reply.params.top_logprobs, len(own)):
                values, likeliest = own.topk(count)
                reply.top_logprobs.append(
                    list(zip(likeliest.tolist(), values.tolist(), strict=True))
                )
    for row, own_tokens, own_logprobs in zip(rows, tokens.tolist(), picked.tolist(), strict=True):
        for reply, token, logprob in zip(row, own_tokens, own_logprobs, strict=False):
            reply.add(token, logprob, version)


def _top_k_top_p(probs: Tensor, top_p: float, top_k: int) -> Tensor:
    """Keep the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of the mass."""
    if top_p >= 1 and not top_k:
        return probs
    ranked, tokens = probs.topk(min(top_k or probs.shape[1], probs.shape[1]))
    if top_p < 1:
        mass = ranked.cumsum(-1)
        ranked[:, 1:].masked_fill_(mass[:, :-1] >= top_p * mass[:, -1:], 0)
    return torch.zeros_like(probs).scatter_(1, tokens, ranked)
