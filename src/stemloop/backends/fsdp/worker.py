"""A process that holds part of the model, and does as the driver says."""

import gc
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from stemloop.backends.fsdp.learner import ShardedLearner
from stemloop.backends.fsdp.rpc import Recipe, shared
from stemloop.backends.fsdp.sampler_worker import Hosted
from stemloop.errors import InputError
from stemloop.learner.config import AlgoConfig
from stemloop.learner.losses import CrossEntropy, PolicyLoss
from stemloop.model.hardware import pick_device
from stemloop.protocols import Weights
from stemloop.records import AdamParams, Datum, Json
from stemloop.workers.errors import capture_errors


class Rank:
    learner: ShardedLearner
    hosted: Hosted

    def __init__(self, device: str, gpu: int, seconds: float, **meeting: Any) -> None:
        """`gpu` is this rank's among those that it sees. `meeting` says how ranks find others."""
        kind = pick_device(device).type
        if kind == "cuda":
            if device not in ("auto", "cuda"):
                raise InputError("each rank takes its own GPU: choose with CUDA_VISIBLE_DEVICES")
            torch.cuda.set_device(pick_device(f"cuda:{gpu}"))
        self.device = f"cuda:{gpu}" if kind == "cuda" else "cpu"  # FSDP has no MPS
        libraries = "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"
        dist.init_process_group(libraries, timeout=timedelta(seconds=seconds), **meeting)

    def do(self, order: str, arguments: Json) -> Json:
        if self.device != "cpu":
            torch.cuda.set_device(self.device)  # it is kept per thread
        return capture_errors(lambda: getattr(self, f"_{order}")(**arguments))

    def _see(self, folder: str) -> None:
        shared(folder)

    def _load(self, recipe: Json) -> Json:
        recipe = recipe | {"backend": recipe["backend"] | {"device": self.device}}
        self.recipe = made = Recipe.of(recipe)
        assert made.lora is not None
        self.learner = ShardedLearner(made.source, made.backend, made.lora, made.seed)
        self._make_room()
        return {"how": str(self.learner.policy), "shares": self.learner.policy.uses_prefix_tree}

    def _unload(self) -> None:
        for held in ("learner", "hosted"):
            vars(self).pop(held, None)
        gc.collect()
        torch.cuda.empty_cache()

    def _keep_reference(self) -> None:
        self.learner.keep_reference()

    def _forward_backward(self, data: list[Json], algo: Json | None, temperature: float) -> Json:
        loss = PolicyLoss(AlgoConfig(**algo)) if algo else CrossEntropy()
        return vars(self.learner.forward_backward([Datum(**d) for d in data], loss, temperature))

    def _logprobs(self, data: list[Json], temperature: float, reference: bool) -> Json:
        done = self.learner.logprobs([Datum(**d) for d in data], temperature, reference)
        self._make_room()
        return vars(done)

    def _optim_step(self, betas: list[float], **adam: Any) -> float:
        norm = self.learner.optim_step(AdamParams(betas=(betas[0], betas[1]), **adam))
        self._make_room()
        return norm

    def _make_room(self) -> None:
        if self.recipe.backend.colocate:  # for a server that is about to wake
            torch.cuda.empty_cache()

    def _save(self, folder: str, optimizer: bool) -> None:
        self.learner.save(shared(folder), optimizer)
        self._make_room()

    def _restore(self, folder: str) -> None:
        self.learner.restore(shared(folder))
        self._make_room()

    def _host_sampler(self) -> None:
        self.hosted = Hosted(self.recipe)

    def _sync(self, version: int) -> None:
        self.hosted.sampler.load(Weights(version, self.learner.snapshot().tensors))

    def _sample(self, requests: list[list[Any]], seconds: float) -> list[tuple[int, Json]]:
        return self.hosted.work(requests, seconds)
