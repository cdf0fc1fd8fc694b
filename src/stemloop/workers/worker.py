"""The worker: it holds a learner, a sampler or both, and answers messages."""

import math
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, get_type_hints

import msgspec

from stemloop.learner.learner import LocalLearner
from stemloop.learner.losses import CrossEntropy, PolicyLoss, RatioLoss
from stemloop.model.loading import load_policy
from stemloop.protocols import Loss
from stemloop.records import ForwardBackwardOutput, Turn
from stemloop.sampler.sampler import PlainSampler, local_sampler
from stemloop.workers import messages
from stemloop.workers.errors import capture_errors
from stemloop.workers.transport import decode, encode_reply
from stemloop.workers.validation import Message


class Worker:
    """Has a method for each request, named by `Message.operation`. Subclasses add more."""

    learner: LocalLearner
    sampler: PlainSampler

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        self._unfinished: dict[int, Future[Turn]] = {}

    def handle(self, request: Message) -> Any:
        return getattr(self, request.operation())(request)

    def handle_bytes(self, payload: bytes) -> bytes:
        """Answer an encoded request from our own driver. An error becomes part of the reply."""

        def run() -> Any:
            operation, body = decode(payload, tuple[str, msgspec.Raw])
            return self.handle(decode(body, get_type_hints(getattr(self, operation))["request"]))

        return encode_reply(capture_errors(run))

    def load_sampler(self, request: messages.LoadSampler) -> None:
        spec = request.spec.localize(self.device)
        backend = spec.backend.model_copy(update={"gradient_checkpointing": False})
        if spec.lora and not spec.lora.rank:  # every tensor will come from the learner
            policy = load_policy(spec.source.root, None, backend, None)
            policy.model.requires_grad_(True)
        else:
            policy = load_policy(spec.source, None, backend, spec.lora, spec.seed)
        self.sampler, self._unfinished = local_sampler(policy), {}

    def generate(self, request: messages.Generate) -> messages.Generated:
        for group in request.prompts:
            for reply_id, seed in group.replies:
                self._unfinished[reply_id] = self.sampler.submit(group.tokens, seed, group.params)
        deadline = time.monotonic() + (request.seconds or math.inf)
        while self.sampler.step() and time.monotonic() < deadline:
            pass
        finished = [reply_id for reply_id, future in self._unfinished.items() if future.done()]
        return {i: replace(self._unfinished.pop(i).result(), prompt=()) for i in finished}

    def sync(self, request: messages.Sync) -> int:
        weights = self.learner.snapshot()
        version = weights.version if request.version is None else request.version
        self.sampler.load(replace(weights, version=version))
        return version

    def logprobs(self, request: messages.Logprobs) -> ForwardBackwardOutput:
        return self.learner.logprobs(request.data, request.temperature, request.reference)

    def forward_backward(self, request: messages.ForwardBackward) -> ForwardBackwardOutput:
        return self.learner.forward_backward(request.data, build_loss(request), request.temperature)

    def optim_step(self, request: messages.OptimStep) -> float:
        return self.learner.optim_step(request)


def build_loss(request: messages.ForwardBackward) -> Loss:
    if request.loss == "cross_entropy":
        return CrossEntropy()
    if request.loss == "grpo":
        return PolicyLoss(request.algo)
    return RatioLoss(request.loss, request.clip_low, request.clip_high)
