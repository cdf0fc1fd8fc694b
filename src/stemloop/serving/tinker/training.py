"""The server's side of a TrainingClient."""

import random
import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from tinker.proto.tinker_public_pb2 import ForwardBackwardRequest

from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.serving.engine import Engine
from stemloop.serving.session_routes import Opened
from stemloop.serving.tinker import checkpoints, schemas
from stemloop.serving.tinker.clients import Result, attempt, failure
from stemloop.serving.tinker.forward_backward import run_batch, settings_of
from stemloop.serving.tinker.request_order import Turns
from stemloop.sessions import protocol as wire
from stemloop.sessions.shared_model import SharedModel
from stemloop.sessions.state import Trainee

Work = ForwardBackwardRequest | Callable[[Trainee], Json]


@dataclass
class Job:
    work: Work
    result: Future[Result]


class Model(Opened):
    def __init__(
        self, model_id: str, trainee: Future[Trainee], engine: Engine, base_model: str
    ) -> None:
        super().__init__(trainee, checkpoints.autosave_of(model_id))
        self.engine, self.base_model, self.turns = engine, base_model, Turns(self._run)

    def _run(self, due: list[Job]) -> None:
        def batch(job: Job) -> object:
            return id(job) if callable(job.work) else settings_of(job.work)

        for _, alike in groupby(due, batch):
            if callable(work := (jobs := list(alike))[0].work):
                self.turns.seal()
                self.engine.call(partial(self._perform, work, jobs[0].result))
            else:
                self.engine.call(partial(self._learn, jobs))

    def _perform(self, work: Callable[[Trainee], Json], result: Future[Result]) -> None:
        result.set_result(attempt(lambda: work(self.trainee.result())))

    def _learn(self, jobs: list[Job]) -> None:
        chunks = [job.work for job in jobs if not callable(job.work)]
        try:
            answers: list[Result] = [*run_batch(self.trainee.result(), chunks)]
        except Exception as error:
            answers = [failure(error)] * len(jobs)
        for job, answer in zip(jobs, answers, strict=True):
            job.result.set_result(answer)


def new_trainee(host: SharedModel, asked: schemas.CreateModel | schemas.LoadWeights) -> Trainee:
    if asked.optimizer_config and asked.optimizer_config.type != "adamw":
        raise InputError(f"this server has only adamw, not {asked.optimizer_config.type[:80]}")
    if isinstance(asked, schemas.LoadWeights):
        name = checkpoints.folder_of(host, asked.path).name
        trainee = Trainee(host, wire.Open(model=asked.base_model, lora_rank=1))
        trainee.load(wire.Checkpoint(name=name, optimizer=asked.optimizer))
        return trainee
    lora = asked.lora_config
    seed = random.SystemRandom().getrandbits(63) if lora.seed is None else lora.seed
    own = {"lora_rank": lora.rank, "lora_targets": _targets(host, lora), "seed": seed}
    return Trainee(host, wire.checked(wire.Open, {"model": asked.base_model, **own}))


def _targets(host: SharedModel, lora: schemas.Lora) -> list[str] | None:
    if lora.train_attn and lora.train_mlp:
        return None
    if not (lora.train_attn or lora.train_mlp):
        raise InputError("the unembedding is never adapted here; set train_attn or train_mlp")
    part = "attn|attention" if lora.train_attn else "mlp|feed_forward|ffn"
    inside, outside = set[str](), set[str]()
    for name, module in host.base.model.named_modules():
        if type(module).__name__.endswith(("Linear", "Conv1D")):
            block, _, layer = name.rpartition(".")
            (inside if re.search(part, block) else outside).add(layer)
    if not inside or inside & outside:
        raise InputError("this model's attention and MLP can't be told apart by name; train both")
    return sorted(inside)


def optim_step(asked: schemas.OptimStep, trainee: Trainee) -> Json:
    if (adam := asked.adam_params) is None:
        raise InputError("this server has only adamw: give AdamParams")
    settings = adam.model_dump(include={"eps", "weight_decay"}) | {
        "lr": adam.learning_rate,
        "betas": (adam.beta1, adam.beta2),
        "grad_clip": wire.LARGEST if adam.grad_clip_norm == 0 else adam.grad_clip_norm,
    }
    metrics = trainee.optim_step(wire.checked(wire.OptimStep, settings))
    if metrics["grad_norm"] is None:
        raise InputError("the gradient's norm is not finite; it was thrown away, with no update")
    return {"metrics": metrics}


def save(model_id: str, kind: str, name: str, overwrite: bool, trainee: Trainee) -> Json:
    path = checkpoints.path_for(model_id, kind, name)
    own = checkpoints.name_of(path)
    trainee.save(wire.Save(name=own, optimizer=kind == "weights", overwrite=overwrite))
    return {"path": path}
