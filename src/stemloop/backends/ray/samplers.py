"""Samplers as Ray actors. Ray starts a dead one again, and its replies are asked for again."""

import itertools
import logging
import os
import queue
import threading
import uuid
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from stemloop.backends.fsdp.rpc import Recipe, request
from stemloop.backends.ray.learners import Exported, use_threads
from stemloop.backends.ray.placement_groups import Placement
from stemloop.errors import StemloopError, first_line
from stemloop.protocols import Weights
from stemloop.records import Json, SamplingParams, Turn
from stemloop.workers.errors import capture_errors, unwrap
from stemloop.workers.routing import Router

log = logging.getLogger("stemloop")

SLICE = 0.05  # seconds of sampling between looks for new requests and weights
MOST_DEATHS = 3  # in a row, with no reply ended in between


def see_only(gpus: Sequence[str]) -> None:
    """For an actor that uses GPUs which Ray has given to learner ranks."""
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)


class SamplerReplica:
    def __init__(self) -> None:
        self.life: str | None = None

    def begin(self, recipe: Json, gpus: list[str], threads: int) -> Json:
        see_only(gpus)
        from stemloop.backends.fsdp.sampler_worker import Hosted

        def load() -> str:
            self.hosted, self.life = Hosted(Recipe.of(recipe)), uuid.uuid4().hex
            return self.life

        use_threads(threads)
        return capture_errors(load)

    def work(self, life: str, version: int, tensors: Exported | None, requests: list[Any]) -> Json:
        """The result is None if this is no longer the process that the caller knew."""
        import torch

        def work() -> list[tuple[int, Json]]:
            if tensors is not None:
                with warnings.catch_warnings(action="ignore"):  # that the arrays are read-only
                    own = {
                        name: torch.from_numpy(array).view(getattr(torch, kind))
                        for name, (kind, array) in tensors.items()
                    }
                self.hosted.sampler.load(Weights(version, own))
            return self.hosted.work(requests, SLICE)

        return capture_errors(work) if life == self.life else {"result": None}


class _Line:
    """A thread that keeps one replica busy, whatever the driver is doing."""

    def __init__(self, place: Placement, recipe: Recipe, gpus: list[str], threads: int) -> None:
        self.actor = place.actor(SamplerReplica, max_restarts=-1, max_task_retries=MOST_DEATHS)
        self.begin = partial(self.actor.begin.remote, recipe.packed(), gpus, threads)
        self.seconds = recipe.backend.timeout
        self.inbox: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self.open: dict[int, Future[Turn]] = {}
        self.weights: tuple[int, Any] = 0, None
        self.failure: Exception | None = None
        self.closed = False

    def run(self, life: str) -> None:
        try:
            self._run(life)
        except RayError as error:
            self.failure = StemloopError(f"a sampler could not be replaced: {first_line(error)}")
        except Exception as error:
            self.failure = error
        while self.failure:
            for key in list(self.open):
                self.open.pop(key).set_exception(self.failure)
            if self.closed or self.inbox.get() is None:
                return

    def _run(self, life: str) -> None:
        sent: dict[int, list[Any]] = {}
        fresh: list[Any] = []
        loaded, deaths = None, 0
        while True:
            while not (sent or fresh) or not self.inbox.empty():
                if (more := self.inbox.get()) is None:
                    return
                fresh += more
            version, tensors = weights = self.weights  # read last: no request gets older ones
            call = self.actor.work.remote(
                life, version, None if weights is loaded else tensors, fresh
            )
            sent |= {each[0]: each for each in fresh}
            if (ended := unwrap(ray.get(call, timeout=self.seconds))) is None:
                if (deaths := deaths + 1) > MOST_DEATHS:
                    raise StemloopError("a sampler keeps dying; it may be short of memory")
                log.warning("a sampler died; its %d replies are sampled again", len(sent))
                begun: Any = ray.get(self.begin(), timeout=self.seconds)
                life = unwrap(begun)
                loaded, fresh = None, list(sent.values())
                continue
            loaded, fresh = weights, []
            for key, turn in ended:
                deaths, prompt = 0, sent.pop(key)[1]
                self.open.pop(key).set_result(Turn(**turn | {"prompt": prompt}))


class RaySampler:
    """`export` gives a reference to the learner's tensors. `gpus` has each replica's, if shared."""

    def __init__(
        self,
        recipe: Recipe,
        places: Sequence[Placement],
        gpus: Sequence[list[str]],
        threads: int,
        export: Callable[[], Any],
    ) -> None:
        self.export, self.router, self._keys = export, Router(), itertools.count()
        self.lines = [_Line(p, recipe, own, threads) for p, own in zip(places, gpus, strict=True)]
        self._queued: dict[_Line, list[Any]] = {}
        self._threads = []
        try:
            begun = [unwrap(answer) for answer in ray.get([line.begin() for line in self.lines])]
        except RayError as error:
            raise StemloopError(f"a sampler died as it loaded: {first_line(error)}") from error
        for line, life in zip(self.lines, begun, strict=True):
            self._threads.append(threading.Thread(target=line.run, args=[life], daemon=True))
            self._threads[-1].start()

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        line = self.lines[self.router.pick(prompt, [len(line.open) for line in self.lines])]
        line.open[key := next(self._keys)] = reply = Future[Turn]()
        self._queued.setdefault(line, []).append(request(key, prompt, seed, params))
        return reply

    def step(self) -> bool:
        """Requests travel together, so that a group is sampled as one."""
        queued, self._queued = self._queued, {}
        for line, requests in queued.items():
            line.inbox.put(requests)
        return bool(queued)

    def load(self, weights: Weights) -> None:
        version, tensors = self.lines[0].weights
        if tensors is None or version != weights.version:
            tensors = self.export()
        for line in self.lines:
            line.weights = weights.version, tensors

    def close(self) -> None:
        for line in self.lines:
            line.closed = True
            line.inbox.put(None)
            ray.kill(line.actor)
        for thread in self._threads:
            thread.join()
