"""A team of ranks as the run's Learner, and as its Sampler."""

import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from stemloop.backends.fsdp.rpc import Recipe, Team, request, to_all
from stemloop.learner.losses import CrossEntropy, PolicyLoss
from stemloop.model.stop_tokens import save_tokenizer
from stemloop.protocols import Loss, Weights
from stemloop.records import AdamParams, Datum, ForwardBackwardOutput, SamplingParams, Turn
from stemloop.workers.partition import spread
from stemloop.workers.routing import Router

SLICE = 2  # seconds of sampling between looks for new requests, and for an interrupt


class TeamLearner:
    def __init__(self, team: Team, recipe: Recipe, tokenizer: Any) -> None:
        self.team, self.tokenizer = team, tokenizer
        loaded = to_all(team, "load", recipe=recipe.packed())
        self.how, self.shares = loaded["how"], loaded["shares"]

    def forward_backward(
        self, data: Sequence[Datum], loss: Loss, temperature: float
    ) -> ForwardBackwardOutput:
        assert isinstance(loss, PolicyLoss | CrossEntropy)
        algo = loss.algo.model_dump() if isinstance(loss, PolicyLoss) else None
        return self._run("forward_backward", data, algo=algo, temperature=temperature)

    def logprobs(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardBackwardOutput:
        return self._run("logprobs", data, temperature=temperature, reference=reference)

    def _run(self, order: str, data: Sequence[Datum], **rest: Any) -> ForwardBackwardOutput:
        shares = spread([d.tokens[: d.targets[-1]] for d in data], self.team.size, self.shares)
        orders = [rest | {"data": [vars(data[i]) for i in share]} for share in shares]
        passes = [ForwardBackwardOutput(**done) for done in self.team.call(order, orders)]
        found: dict[int, list[float]] = {}
        for share, done in zip(shares, passes, strict=True):
            found |= zip(share, done.logprobs, strict=True)
        return ForwardBackwardOutput(
            loss=sum(done.loss for done in passes),
            logprobs=[found[i] for i in range(len(data))],
            flat_tokens=sum(done.flat_tokens for done in passes),
            computed_tokens=sum(done.computed_tokens for done in passes),
        )

    def optim_step(self, adam: AdamParams) -> float:
        return float(to_all(self.team, "optim_step", **vars(adam)))

    def snapshot(self) -> Weights:
        return Weights(0, {})  # the tensors go to samplers without passing through the driver

    def save(self, folder: Path, optimizer: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        to_all(self.team, "save", folder=str(folder.absolute()), optimizer=optimizer)
        save_tokenizer(self.tokenizer, folder)

    def restore(self, folder: Path) -> None:
        to_all(self.team, "restore", folder=str(folder.absolute()))


class TeamSampler:
    """Every rank samples, between updates, from its own whole copy of the model."""

    def __init__(self, team: Team) -> None:
        self.team, self.router = team, Router()
        self._keys = itertools.count()
        self._queued: list[list[Any]] = [[] for _ in range(team.size)]
        self._open: list[dict[int, tuple[Sequence[int], Future[Turn]]]] = [{} for _ in self._queued]
        to_all(team, "host_sampler")

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        rank = self.router.pick(prompt, [len(own) for own in self._open])
        key, reply = next(self._keys), Future[Turn]()
        self._open[rank][key] = prompt, reply
        self._queued[rank].append(request(key, prompt, seed, params))
        return reply

    def step(self) -> bool:
        if not any(self._open):
            return False
        orders = [{"requests": requests, "seconds": SLICE} for requests in self._queued]
        self._queued = [[] for _ in orders]
        for own, ended in zip(self._open, self.team.call("sample", orders), strict=True):
            for key, turn in ended:
                prompt, reply = own.pop(key)
                reply.set_result(Turn(**turn | {"prompt": prompt}))
        return True

    def load(self, weights: Weights) -> None:
        self.router = Router()  # the caches are emptied, so the load can be spread anew
        to_all(self.team, "sync", version=weights.version)
