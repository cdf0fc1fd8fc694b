"""Sampler replicas as Ray actors. When one dies, Ray restarts it and its replies start over."""

import logging
import queue
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from stemloop.backends.ray.learners import TensorArrays
from stemloop.backends.ray.placement_groups import PlacementGroup, limit_threads, use_gpus
from stemloop.errors import StemloopError, first_line
from stemloop.protocols import Weights
from stemloop.workers.errors import capture_errors
from stemloop.workers.messages import Generate, Generated, LoadSampler, ModelSpec, PromptGroup
from stemloop.workers.transport import Deliver, decode_reply, encode_reply, encode_request

log = logging.getLogger("stemloop")

SAMPLING_SECONDS = 0.05  # between looks for new prompts and weights
MAX_DEATHS = 3  # in a row, with no reply finished in between


class SamplerReplica:
    """The actor around a `Worker` that only samples."""

    def load(self, payload: bytes, gpus: list[str], threads: int) -> bytes:
        use_gpus(gpus)
        limit_threads(threads)
        from stemloop.workers.worker import Worker

        self.worker = Worker()
        return self.worker.handle_bytes(payload)

    def generate(self, payload: bytes, version: int, arrays: TensorArrays | None) -> bytes | None:
        """Load new weights, if any, and sample. Returns None if Ray has restarted this actor."""
        if not hasattr(self, "worker"):
            return None
        if arrays is not None and (failure := capture_errors(lambda: self._sync(version, arrays))):
            return encode_reply(failure)
        return self.worker.handle_bytes(payload)

    def _sync(self, version: int, arrays: TensorArrays) -> None:
        import torch

        with warnings.catch_warnings(action="ignore"):  # that the arrays are read-only
            tensors = {
                name: torch.from_numpy(array).view(getattr(torch, dtype))
                for name, (dtype, array) in arrays.items()
            }
        self.worker.sampler.load(Weights(version, tensors))


class RaySamplers:
    """The workers of a `WorkerSampler`. A thread keeps each busy, whatever the driver is doing."""

    def __init__(
        self, spec: ModelSpec, group: PlacementGroup, export_weights: Callable[[], Any]
    ) -> None:
        placements = group.samplers
        self.size, self._export_weights = len(placements), export_weights
        self._timeout, payload = spec.backend.timeout, encode_request(LoadSampler(spec))
        self._load_args = [(payload, each.borrowed_gpus, group.threads) for each in placements]
        options = {"max_restarts": -1, "max_task_retries": MAX_DEATHS}
        self._actors = [each.start_actor(SamplerReplica, **options) for each in placements]
        self._weights: tuple[int, Any] = 0, None  # the version, and a reference to the tensors
        self._inboxes = [queue.SimpleQueue[list[PromptGroup] | None]() for _ in placements]
        self._threads: list[threading.Thread] = []
        self._closed = False
        try:
            for reply in ray.get([self._load(worker) for worker in range(self.size)]):
                decode_reply(reply, object)
        except RayError as error:
            raise StemloopError(f"a sampler died as it loaded: {first_line(error)}") from error

    def generate(self, prompts: list[list[PromptGroup]], deliver: Deliver) -> bool:
        for worker in range(len(self._threads), self.size):
            thread = threading.Thread(target=self._run, args=[worker, deliver], daemon=True)
            self._threads.append(thread)
            thread.start()
        for inbox, groups in zip(self._inboxes, prompts, strict=True):
            if groups:
                inbox.put(groups)
        return any(prompts)

    def sync(self, version: int) -> None:
        if self._weights[1] is None or self._weights[0] != version:
            self._weights = version, self._export_weights()

    def close(self) -> None:
        self._closed = True
        for inbox, actor in zip(self._inboxes, self._actors, strict=True):
            inbox.put(None)
            ray.kill(actor)
        for thread in self._threads:
            thread.join()

    def _load(self, worker: int) -> Any:
        return self._actors[worker].load.remote(*self._load_args[worker])

    def _run(self, worker: int, deliver: Deliver) -> None:
        try:
            return self._keep_sampling(worker, deliver)
        except RayError as error:
            failure: Exception = StemloopError(
                f"a sampler could not be replaced: {first_line(error)}"
            )
        except Exception as error:
            failure = error
        deliver(worker, failure)
        while not self._closed and self._inboxes[worker].get() is not None:
            deliver(worker, failure)

    def _keep_sampling(self, worker: int, deliver: Deliver) -> None:
        inbox, actor = self._inboxes[worker], self._actors[worker]
        unfinished: dict[int, tuple[PromptGroup, int]] = {}  # by id: the reply's group and seed
        unsent: list[PromptGroup] = []
        loaded, deaths = None, 0
        while True:
            while not (unfinished or unsent) or not inbox.empty():
                if (groups := inbox.get()) is None:
                    return
                unsent += groups
            version, tensors = weights = self._weights  # read last, so no prompt gets older ones
            payload = encode_request(Generate(unsent, SAMPLING_SECONDS))
            call = actor.generate.remote(payload, version, None if weights is loaded else tensors)
            unfinished |= {i: (group, seed) for group in unsent for i, seed in group.replies}
            if (reply := ray.get(call, timeout=self._timeout)) is None:
                if (deaths := deaths + 1) > MAX_DEATHS:
                    raise StemloopError("a sampler keeps dying; it may be short of memory")
                log.warning("a sampler died; its %d replies are sampled again", len(unfinished))
                decode_reply(ray.get(self._load(worker), timeout=self._timeout), object)
                loaded = None
                unsent = [replace(g, replies=[(i, seed)]) for i, (g, seed) in unfinished.items()]
                continue
            loaded, unsent, generated = weights, [], decode_reply(reply, Generated)
            for reply_id in generated:
                del unfinished[reply_id]
                deaths = 0
            deliver(worker, generated)
