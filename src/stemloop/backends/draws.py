"""Drawing tokens. Each reply has its own random stream, so batching can't change it."""

import random
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from stemloop.errors import StemloopError
from stemloop.records import Sampling, Turn


@dataclass
class Reply:
    """A reply being sampled."""

    prompt: Sequence[int]
    rng: random.Random
    params: Sampling
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    outcome: Future[Turn] = field(default_factory=Future)

    @property
    def done(self) -> bool:
        return self.outcome.done()

    def add(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        stopped = token in self.params.stop
        if stopped or len(self.tokens) >= self.params.max_new_tokens:
            finish: Literal["stop", "length"] = "stop" if stopped else "length"
            self.outcome.set_result(
                Turn(
                    self.prompt, self.tokens, self.logprobs, finish, self.versions[0], self.versions
                )
            )


def draw(logits: Tensor, rows: Sequence[Sequence[Reply]], version: int) -> None:
    """Add a token to each reply, from the [rows, vocabulary] logits of its row.

    The recorded log-prob is that of the distribution drawn from: after temperature.
    """
    alike: dict[float, list[int]] = {}
    for i, row in enumerate(rows):
        alike.setdefault(row[0].params.temperature, []).append(i)
    for temperature, own in alike.items():
        part = logits if len(alike) == 1 else logits[own]
        _draw(part, [rows[i] for i in own], temperature, version)


def _draw(logits: Tensor, rows: list[Sequence[Reply]], temperature: float, version: int) -> None:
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
        cdf = logprobs.exp().cumsum_(-1)
        points = torch.tensor(uniform, device=cdf.device) * cdf[:, -1:]
        tokens = torch.searchsorted(cdf, points, right=True).clamp_(max=cdf.shape[1] - 1)
    picked = logprobs.gather(1, tokens)
    if picked.isnan().any():
        raise StemloopError("the model's outputs are not finite; if it was training, lower --lr")
    for row, own_tokens, own_logprobs in zip(rows, tokens.tolist(), picked.tolist(), strict=True):
        for reply, token, logprob in zip(row, own_tokens, own_logprobs, strict=False):
            reply.add(token, logprob, version)
