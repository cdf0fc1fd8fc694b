"""The server's side of a `TrainingClient`: it runs the model's requests in sequence order."""

import asyncio
import math
import random
import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from tinker.proto.tinker_public_pb2 import ForwardBackwardRequest

from stemloop.errors import InputError
from stemloop.model.lora_targets import EXPERTS, default_targets, linear_layers
from stemloop.records import Json
from stemloop.serving.engine import Engine
from stemloop.serving.session_routes import OpenSession
from stemloop.serving.tinker import checkpoints, schemas
from stemloop.serving.tinker.forward_backward import batch_settings, run_batch
from stemloop.serving.tinker.schemas import Result, error_result, result_or_error
from stemloop.sessions import messages
from stemloop.sessions.shared_model import SharedModel
from stemloop.sessions.worker import SessionWorker
from stemloop.workers.messages import MAX_FLOAT, OptimStep
from stemloop.workers.validation import validate

Work = ForwardBackwardRequest | Callable[[SessionWorker], Json]

GAP_TIMEOUT = 10.0  # seconds without a request, after which a missing number is skipped
MAX_AHEAD = 1024


@dataclass
class Job:
    work: Work
    result: Future[Result]


class RequestQueue:
    """Orders requests by sequence number, and passes those that become ready together to `run`.

    The SDK sends a batch's first chunk last, and nothing more until that one is accepted. So the
    requests that become ready together are the chunks of one batch.
    """

    def __init__(self, run: Callable[[list[Job]], None]) -> None:
        self._run, self._next = run, 1
        self._waiting: dict[int, Job] = {}
        self._skipped: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None

    def put(self, number: int, request: Job) -> None:
        if number in self._skipped:
            self._skipped.remove(number)
            return self._run([request])
        if not self._next <= number < self._next + MAX_AHEAD:
            raise InputError(f"seq_id {number} is out of turn: the next is {self._next}")
        self._waiting[number] = request
        self._release()

    def reject_skipped(self) -> None:
        """From now on, a skipped request that arrives late is out of order."""
        self._skipped.clear()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        ready = []
        while self._next in self._waiting:
            ready.append(self._waiting.pop(self._next))
            self._next += 1
        if ready:
            self._run(ready)
        if self._waiting:
            self._timer = asyncio.get_running_loop().call_later(GAP_TIMEOUT, self._skip_gap)

    def _skip_gap(self) -> None:
        """A request that failed inside the SDK, or was too large, used a number and never came."""
        first = min(self._waiting)
        self._skipped = set(range(self._next, first))
        self._next = first
        self._release()


class TrainingModel(OpenSession):
    """A session whose requests come from the SDK, through a `RequestQueue`."""

    def __init__(
        self, model_id: str, worker: Future[SessionWorker], engine: Engine, base_model: str
    ) -> None:
        super().__init__(worker, checkpoints.autosave_name(model_id))
        self.engine, self.base_model, self.queue = engine, base_model, RequestQueue(self._run)

    def _run(self, ready: list[Job]) -> None:
        def batch_key(job: Job) -> object:
            return id(job) if callable(job.work) else batch_settings(job.work)

        for _, batch_jobs in groupby(ready, batch_key):
            if callable(work := (jobs := list(batch_jobs))[0].work):
                self.queue.reject_skipped()
                self.engine.call(partial(self._run_function, work, jobs[0].result))
            else:
                self.engine.call(partial(self._run_batch, jobs))

    def _run_function(self, work: Callable[[SessionWorker], Json], result: Future[Result]) -> None:
        result.set_result(result_or_error(lambda: work(self.worker.result())))

    def _run_batch(self, jobs: list[Job]) -> None:
        chunks = [job.work for job in jobs if not callable(job.work)]
        try:
            results: list[Result] = [*run_batch(self.worker.result(), chunks)]
        except Exception as error:
            results = [error_result(error)] * len(jobs)
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)


def create_worker(
    shared: SharedModel, body: schemas.CreateModel | schemas.LoadWeights
) -> SessionWorker:
    if body.optimizer_config and body.optimizer_config.type != "adamw":
        raise InputError(f"this server has only adamw, not {body.optimizer_config.type[:80]}")
    if isinstance(body, schemas.LoadWeights):
        name = checkpoints.find_folder(shared, body.path).name
        worker = SessionWorker(shared, messages.Open(model=body.base_model, lora_rank=1))
        worker.load(messages.Load(name=name, optimizer=body.optimizer))
        return worker
    lora = body.lora_config
    seed = random.SystemRandom().getrandbits(63) if lora.seed is None else lora.seed
    targets = _lora_targets(shared, lora)
    request = messages.Open(body.base_model, lora.rank, lora_targets=targets, seed=seed)
    return SessionWorker(shared, validate(request))


def _lora_targets(shared: SharedModel, lora: schemas.Lora) -> list[str] | None:
    if lora.train_attn and lora.train_mlp:
        return None
    if not (lora.train_attn or lora.train_mlp):
        raise InputError("the unembedding is never adapted here; set train_attn or train_mlp")
    part = "attn|attention" if lora.train_attn else "mlp|feed_forward|ffn|expert"
    model = shared.base.hf_model
    inside, outside = set[str](), set[str]()
    for name in linear_layers(model):
        block, _, layer = name.rpartition(".")
        (inside if re.search(part, block) else outside).add(layer)
    inside = (inside | ({EXPERTS} if lora.train_mlp else set())) & set(default_targets(model))
    if not inside or inside & outside:
        raise InputError("this model's attention and MLP can't be told apart by name; train both")
    return sorted(inside)


def optim_step(body: schemas.OptimStep, worker: SessionWorker) -> Json:
    if (adam := body.adam_params) is None:
        raise InputError("this server has only adamw: give AdamParams")
    clip = MAX_FLOAT if adam.grad_clip_norm == 0 else adam.grad_clip_norm
    values: Any = adam.learning_rate, (adam.beta1, adam.beta2), adam.eps, adam.weight_decay, clip
    norm = worker.optim_step(validate(OptimStep(*values)))
    if math.isnan(norm):
        raise InputError("the gradient's norm is not finite; it was thrown away, with no update")
    return {"metrics": {"grad_norm": norm}}


def save(model_id: str, kind: str, name: str, overwrite: bool, worker: SessionWorker) -> Json:
    path = checkpoints.tinker_path(model_id, kind, name)
    worker.save(messages.Save(checkpoints.checkpoint_name(path), kind == "weights", overwrite))
    return {"path": path}
