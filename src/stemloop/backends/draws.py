"""Drawing tokens. Each reply has its own random stream, so batching can't change it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stemloop.errors import StemloopError
from stemloop.records import Sampling, Turn


@dataclass
class Reply:
    """A reply being sampled."""

    prompt: Sequence[int]
    rng: random.Random
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def done(self, params: Sampling) -> bool:
        return len(self.tokens) >= params.max_new_tokens or self._stopped(params)

    def turn(self, params: Sampling, version: int) -> Turn:
        if self._stopped(params):
            return Turn(self.prompt, self.tokens, self.logprobs, "stop", version)
        return Turn(self.prompt, self.tokens, self.logprobs, "length", version)

    def _stopped(self, params: Sampling) -> bool:
        return bool(self.tokens) and self.tokens[-1] in params.stop


def draw(logits: Tensor, rows: Sequence[Sequence[Reply]], temperature: float) -> None:
    """Add a token to each reply, from the [rows, vocabulary] logits of its row.

    The recorded log-prob is that of the distribution drawn from: after temperature.
    """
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
            reply.tokens.append(token)
            reply.logprobs.append(logprob)
