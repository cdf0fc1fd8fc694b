"""The worker in each FSDP rank."""

import gc
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from stemloop.backends.fsdp import worker_group as requests
from stemloop.backends.fsdp.learner import ShardedLearner
from stemloop.errors import InputError
from stemloop.model.hardware import pick_device
from stemloop.workers.messages import (
    ForwardBackward,
    RestoreFolder,
    SaveFolder,
    check_shared_folder,
)
from stemloop.workers.validation import Message
from stemloop.workers.worker import Worker


class RankWorker(Worker):
    """Holds a shard of the learner and, if it samples too, a whole copy of the model."""

    learner: ShardedLearner
    _colocated = False

    def __init__(self, device: str, gpu: int, timeout: float, **rendezvous: Any) -> None:
        """Join the process group. `gpu` is an index among the GPUs that this process sees."""
        on_cuda = pick_device(device).type == "cuda"
        if on_cuda:
            if device not in ("auto", "cuda"):
                raise InputError("each rank takes its own GPU: choose with CUDA_VISIBLE_DEVICES")
            torch.cuda.set_device(pick_device(f"cuda:{gpu}"))
        super().__init__(f"cuda:{gpu}" if on_cuda else "cpu")  # FSDP has no MPS
        libraries = "cpu:gloo,cuda:nccl" if on_cuda else "gloo"
        dist.init_process_group(libraries, timeout=timedelta(seconds=timeout), **rendezvous)

    def handle(self, request: Message) -> Any:
        if self.device != "cpu":
            torch.cuda.set_device(self.device)  # torch keeps the current device per thread
        result = super().handle(request)
        if self._colocated and not isinstance(request, ForwardBackward):
            torch.cuda.empty_cache()  # a sampler on the same GPU may be next
        return result

    def check_folder(self, request: requests.CheckFolder) -> None:
        check_shared_folder(request.folder)

    def load_learner(self, request: requests.LoadLearner) -> tuple[str, bool]:
        """Return a description of the model, and whether it uses the prefix tree."""
        spec = request.spec.localize(self.device)
        assert spec.lora is not None
        self.learner = ShardedLearner(spec.source, spec.backend, spec.lora, spec.seed)
        self._colocated = spec.backend.colocate
        return str(self.learner.policy), self.learner.policy.uses_prefix_tree

    def keep_reference(self, request: requests.KeepReference) -> None:
        self.learner.keep_reference()

    def save_folder(self, request: SaveFolder) -> None:
        check_shared_folder(request.folder)
        self.learner.save(request.folder, request.optimizer)

    def restore_folder(self, request: RestoreFolder) -> None:
        check_shared_folder(request.folder)
        self.learner.restore(request.folder)

    def unload(self, request: requests.Unload) -> None:
        for name in ("learner", "sampler"):
            vars(self).pop(name, None)
        gc.collect()
        torch.cuda.empty_cache()
