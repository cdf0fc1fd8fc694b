"""The `Sampler` and the `Learner` that the driver uses when the model is in other processes."""

import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from stemloop.learner.losses import CrossEntropy, PolicyLoss
from stemloop.model.stop_tokens import save_tokenizer
from stemloop.protocols import Loss, Weights
from stemloop.records import AdamParams, Datum, ForwardBackwardOutput, SamplingParams, Turn
from stemloop.workers import messages
from stemloop.workers.load_balancing import Router, partition_batch
from stemloop.workers.transport import Deliver, Transport, merge_outputs


class SamplingWorkers(Protocol):
    """What `WorkerSampler` needs. Every `Transport` has it, and so do Ray's sampler replicas."""

    size: int

    def generate(self, prompts: list[list[messages.PromptGroup]], deliver: Deliver) -> bool:
        """Give each worker its new prompts. Return whether this thread had any work to do."""

    def sync(self, version: int) -> None: ...


class WorkerSampler:
    """Routes each prompt to a worker, and resolves its future when the reply comes back."""

    def __init__(self, workers: SamplingWorkers) -> None:
        self._workers, self._router, self._ids = workers, Router(), itertools.count()
        self._pending: list[dict[int, tuple[Sequence[int], Future[Turn]]]] = [
            {} for _ in range(workers.size)
        ]
        # The replies not sent yet, as (id, seed), by worker, prompt and sampling parameters.
        self._queued: dict[tuple[int, tuple[int, ...], SamplingParams], list[tuple[int, int]]] = {}

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        worker = self._router.pick(prompt, [len(pending) for pending in self._pending])
        reply_id, future = next(self._ids), Future[Turn]()
        self._pending[worker][reply_id] = prompt, future
        self._queued.setdefault((worker, tuple(prompt), params), []).append((reply_id, seed))
        return future

    def step(self) -> bool:
        """Send all queued prompts at once, so that a group is sampled in one batch."""
        if not any(self._pending):
            return False
        queued, self._queued = self._queued, {}
        prompts: list[list[messages.PromptGroup]] = [[] for _ in self._pending]
        for (worker, tokens, params), replies in queued.items():
            prompts[worker].append(messages.PromptGroup(tokens, params, replies))
        return self._workers.generate(prompts, self._deliver)

    def load(self, weights: Weights) -> None:
        if not any(self._pending):  # new weights empty the caches, so prompts may go anywhere
            self._router = Router()
        self._workers.sync(weights.version)

    def _deliver(self, worker: int, result: messages.Generated | Exception) -> None:
        pending = self._pending[worker]
        if isinstance(result, Exception):
            for reply_id in list(pending):
                pending.pop(reply_id)[1].set_exception(result)
            return
        for reply_id, turn in result.items():
            prompt, future = pending.pop(reply_id)
            future.set_result(replace(turn, prompt=prompt))


@dataclass(frozen=True)
class WorkerLearner:
    """Splits each batch among the workers, and merges their results."""

    transport: Transport
    tokenizer: Any  # saved with each checkpoint
    uses_prefix_tree: bool = True

    def forward_backward(
        self, data: Sequence[Datum], loss: Loss, temperature: float
    ) -> ForwardBackwardOutput:
        if isinstance(loss, PolicyLoss):
            return self._run(messages.ForwardBackward(data, temperature, "grpo", algo=loss.algo))
        assert isinstance(loss, CrossEntropy)
        return self._run(messages.ForwardBackward(data, temperature))

    def logprobs(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardBackwardOutput:
        return self._run(messages.Logprobs(data, temperature, reference))

    def _run(self, request: messages.Batch) -> ForwardBackwardOutput:
        if self.transport.size == 1:
            return self.transport.query(request, ForwardBackwardOutput)
        inputs = [datum.tokens[: datum.targets[-1]] for datum in request.data]
        parts = partition_batch(inputs, self.transport.size, self.uses_prefix_tree)
        requests = [replace(request, data=[request.data[i] for i in part]) for part in parts]
        merged = merge_outputs(self.transport.call(requests, ForwardBackwardOutput))
        by_index = dict(zip(itertools.chain(*parts), merged.logprobs, strict=True))
        return replace(merged, logprobs=[by_index[i] for i in range(len(inputs))])

    def optim_step(self, adam: AdamParams) -> float:
        return self.transport.query(messages.OptimStep(**vars(adam)), float)

    def snapshot(self) -> Weights:
        return Weights(0, {})  # the tensors reach the samplers without passing through the driver

    def save(self, folder: Path, optimizer: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.transport.send(messages.SaveFolder(folder.absolute(), optimizer))
        save_tokenizer(self.tokenizer, folder)

    def restore(self, folder: Path) -> None:
        self.transport.send(messages.RestoreFolder(folder.absolute()))
