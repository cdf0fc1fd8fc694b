"""Backends of several processes, and the choice among all backends."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stemloop.backends import gpu_layout as layout
from stemloop.backends.base import Backend, Local, Remote
from stemloop.backends.engines.commands import interpreter
from stemloop.backends.fsdp.rpc import Recipe, Team, to_all
from stemloop.backends.fsdp.worker_group import TeamLearner, TeamSampler
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.errors import InputError, RankLost, StemloopError
from stemloop.model.config import BackendConfig, JobConfig, LoraConfig, ModelOptions
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Learner, Sampler
from stemloop.rollout.config import RolloutConfig
from stemloop.rollout.scorer import Scorer
from stemloop.train.config import TrainConfig
from stemloop.utils.files import read_json

if TYPE_CHECKING:
    from stemloop.backends.engines.sampler import EngineSampler, Replica

log = logging.getLogger("stemloop")

T = TypeVar("T")


def join_torchrun(config: BackendConfig) -> Team | None:
    """The ranks that a launcher started with this command. Only the first of them returns."""
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdecimal() or int(size) < 2:
        return None
    if lacking := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
        raise InputError(f"WORLD_SIZE is {size} but {min(lacking)} is not set: set it, or neither")
    if config.kind != "local":
        raise InputError(f"backend.kind={config.kind} starts once: run it without torchrun")
    from stemloop.backends.fsdp.torchrun import join

    return join(config.device, config.timeout)


def run_with_restarts(config: BackendConfig, train: Callable[[], T]) -> T:
    """`train` resumes from the last checkpoint, so it is simply called again."""
    for _ in range(config.max_restarts):
        try:
            return train()
        except RankLost as error:
            log.warning("%s; going back to the last checkpoint", error)
    try:
        return train()
    except RankLost as error:
        raise StemloopError(
            f"{error}, and backend.max_restarts ({config.max_restarts}) is used up. "
            "A rank that keeps dying is usually short of memory: see stemloop plan"
        ) from error


def _scratch(config: ModelOptions) -> tempfile.TemporaryDirectory[str]:
    """In a run's own storage, which all nodes share. A later start sweeps up one that is left."""
    parent = Path(config.out).expanduser() if isinstance(config, TrainConfig) else None
    return tempfile.TemporaryDirectory(prefix=".scratch-", suffix=".partial", dir=parent)


class Ranks(Backend):
    team: Team

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.source, self.config.backend, self.lora, self.config.seed)

    def load(self, tokenizer: Any) -> str:
        from stemloop.backends.fsdp.spawn import Spawned

        config = self.config.backend
        return self._load(join_torchrun(config) or Spawned(config), tokenizer)

    def _load(self, team: Team, tokenizer: Any) -> str:
        self.team = self.stack.enter_context(closing(team))
        with _scratch(self.config) as folder:  # now, and not at the first checkpoint
            to_all(team, "see", folder=os.path.abspath(folder))
        for source in {self.source, self.source.root}:
            source.with_weights()  # fetched once here, not by each rank
        self._learner = TeamLearner(team, self.recipe, tokenizer)
        return f"{team.size} rank{'s' * (team.size > 1)}, {self._learner.how}"

    def learner(self, keep_reference: bool = False) -> Learner:
        if keep_reference:
            to_all(self.team, "keep_reference")
        return self._learner

    def sampler(self) -> Sampler:
        return TeamSampler(self.team)


class OnRay(Ranks):
    disaggregated = True

    def load(self, tokenizer: Any) -> str:
        from stemloop.backends.ray.cluster import connected

        config, samples = self.config.backend, isinstance(self.config, RolloutConfig)
        self.stack.enter_context(connected(config.address))
        from stemloop.backends.ray.learners import RayTeam
        from stemloop.backends.ray.placement_groups import Places

        samplers = config.samplers if samples and not config.engine_urls else 0
        counts = config.workers if self.lora else 0, samplers, config.env_workers * samples
        self.places = places = self.stack.enter_context(closing(Places(config, *counts)))
        self.lent: list[list[str]] = [[] for _ in places.samplers]  # the ranks' GPUs, by sampler
        if not self.lora:
            return "on Ray"
        self._team = RayTeam(config, places)
        for rank, gpus in enumerate(self._team.gpus[: samplers * places.width * places.shared]):
            self.lent[rank // places.width] += gpus
        return f"on Ray, {self._load(self._team, tokenizer)}"

    def sampler(self) -> Sampler:
        from stemloop.backends.ray.samplers import RaySampler

        places = self.places
        sampler = RaySampler(
            self.recipe, places.samplers, self.lent, places.threads, lambda: self._team.export()
        )
        return self.stack.enter_context(closing(sampler))

    def scorer(self, env: Env, config: EnvConfig, steps: int = 0) -> Scorer:
        from stemloop.backends.ray.env_workers import RayScorer

        if not self.places.workers:
            return super().scorer(env, config, steps)
        return RayScorer(env, config, steps, self.places.workers)


class WithEngine(Backend):
    """vLLM or SGLang samples for another backend's learner."""

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner.source, inner.config, inner.lora)
        self.inner = self.stack.enter_context(closing(inner))
        self.disaggregated = not self.config.backend.colocate
        self._sampler: EngineSampler | None = None

    def load(self, tokenizer: Any) -> str:
        from stemloop.model.quantised import adapter_dtype

        config = self.config.backend
        if adapter_dtype(self.source):
            raise InputError(
                f"{self.source.name} was trained on 4-bit weights, and {config.engine} would run "
                "it on others: merge it first, with stemloop export"
            )
        if not config.engine_urls and not (config.engine_python and config.kind == "ray"):
            interpreter(config)  # before the model loads; on Ray, only the nodes need have it
        needed = self.lora or isinstance(self.inner, OnRay)
        how = f"{self.inner.load(tokenizer)}; " if needed else ""
        return f"{how}{config.engine} samples"

    def learner(self, keep_reference: bool = False) -> Learner:
        learner = self._start(self.inner.learner(keep_reference)).learner
        assert learner is not None
        return learner

    def sampler(self) -> Sampler:
        return self._sampler or self._start(None)

    def scorer(self, env: Env, config: EnvConfig, steps: int = 0) -> Scorer:
        return self.inner.scorer(env, config, steps)

    def _start(self, learner: Learner | None) -> "EngineSampler":
        from stemloop.backends.engines.sampler import EngineSampler

        config, rank = self.config, self._rank()
        folder = Path(self.stack.enter_context(_scratch(config)))  # for the servers' new weights
        made = EngineSampler(config.backend, self._replicas(), self.source, learner, rank, folder)
        self._sampler = self.stack.enter_context(closing(made))
        return made

    def _rank(self) -> int | None:
        """An adapter goes on with its own rank, whatever the options say."""
        if self.source.base and not (self.lora and not self.lora.rank):
            settings = read_json(self.source.folder / "adapter_config.json")
            return int(max([settings["r"], *(settings.get("rank_pattern") or {}).values()]))
        return self.lora.rank if self.lora else None

    def _replicas(self) -> list["Replica"]:
        from stemloop.backends.engines.process import Server
        from stemloop.backends.engines.sampler import Attached

        config, inner = self.config.backend, self.inner
        what = config, self.source.root.address, self._rank()
        if config.engine_urls:
            return [Attached(url) for url in config.engine_urls]
        logs = [self._log(number) for number in range(config.samplers)]
        if isinstance(inner, OnRay):
            from stemloop.backends.ray.engine_servers import RayReplica

            each = zip(inner.places.samplers, inner.lent, logs, strict=True)
            return [RayReplica(place, *what, gpus, file) for place, gpus, file in each]
        width = config.tensor_parallel
        first = config.workers if self.lora and not config.colocate else 0
        starts = range(first, first + config.samplers * width, width)
        return [
            Server(*what, range(start, start + width) if _gpus(config) else None, log=file)
            for start, file in zip(starts, logs, strict=True)
        ]

    def _log(self, number: int) -> Path | None:
        if not isinstance(config := self.config, JobConfig):
            return None
        folder = Path(config.out).expanduser().absolute() / "logs"
        return folder / f"{config.backend.engine}-{number}.log"


def _gpus(config: BackendConfig) -> int | None:
    import torch

    return None if config.device in ("cpu", "mps") else torch.cuda.device_count() or None


def _check_layout(
    source: ModelSource, options: ModelOptions, trains: bool, team: Team | None
) -> None:
    config, samples = options.backend, isinstance(options, RolloutConfig)
    if config.env_workers and getattr(options, "agent", None):
        raise InputError("an agent runs in the driver: leave out backend.env_workers")
    taken = layout.sampler_gpus(config, samples)
    if taken and ":" in config.device:
        raise InputError(
            f"backend.device={config.device} can't say which GPUs the samplers get: set "
            "backend.device=cuda, and choose with CUDA_VISIBLE_DEVICES"
        )
    # Without Ray, every server is started on this machine.
    if (
        taken
        and config.kind == "local"
        and (team or not trains)
        and taken > (_gpus(config) or taken)
    ):
        raise InputError(
            f"backend.samplers x backend.tensor_parallel is {taken}, and this machine has "
            f"{_gpus(config)} GPUs: lower those, give backend.engine_urls, or set backend.kind=ray"
        )
    if team:
        if taken and not config.colocate:
            raise InputError(
                f"under torchrun every GPU is a learner's: give backend.engine_urls, set "
                f"backend.colocate=true, or let kind=ray start {config.engine}"
            )
        config = config.model_copy(update={"workers": team.size})
    if not trains:
        return
    settings = read_json(source.root.folder / "config.json")
    settings = settings.get("text_config", settings)
    heads = settings.get("num_attention_heads")
    here = config.kind == "local" and not team and layout.gpus_needed(config, samples) > 1
    layout.check(
        config,
        _gpus(config) if here else None,
        samples,
        getattr(options, "max_staleness", 0),
        heads and (heads, settings.get("num_key_value_heads") or heads),
    )


def create_backend(source: ModelSource, options: ModelOptions, lora: LoraConfig | None) -> Backend:
    config = options.backend
    if config.kind == "remote":
        return Remote(source, options, lora)
    team = join_torchrun(config) if lora else None
    _check_layout(source, options, lora is not None, team)
    sharded = lora and (team or config.workers > 1 or config.cpu_offload)
    backend = (OnRay if config.kind == "ray" else Ranks if sharded else Local)(
        source, options, lora
    )
    served = config.engine != "stemloop" and isinstance(options, RolloutConfig)
    return WithEngine(backend) if served else backend
