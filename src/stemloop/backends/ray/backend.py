"""A part of the backends."""

from contextlib import closing
from typing import Any

from stemloop.backends.engines.backend import EngineBackend
from stemloop.backends.fsdp.backend import FsdpBackend
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.protocols import Sampler
from stemloop.rollout.config import RolloutConfig
from stemloop.rollout.env_runner import EnvRunner


class RayBackend(FsdpBackend):
    disaggregated = True

    def load(self, tokenizer: Any) -> str:
        from stemloop.backends.ray.cluster import connected

        config, samples = self.config.backend, isinstance(self.config, RolloutConfig)
        self.stack.enter_context(connected(config.address))
        from stemloop.backends.ray.learners import RayTeam
        from stemloop.backends.ray.placement_groups import PlacementGroup

        samplers = config.samplers if samples and not config.engine_urls else 0
        counts = config.workers if self.lora else 0, samplers, config.env_workers * samples
        self.places = places = self.stack.enter_context(closing(PlacementGroup(config, *counts)))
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

    def env_runner(self, env: Env, config: EnvConfig, steps: int = 0) -> EnvRunner:
        from stemloop.backends.ray.env_workers import RayEnvRunner

        if not self.places.workers:
            return super().env_runner(env, config, steps)
        return RayEnvRunner(env, config, steps, self.places.workers)


class RayEngineBackend(EngineBackend):
    inner: RayBackend

    def _replicas(self) -> list[Any]:
        from stemloop.backends.ray.engine_servers import RayReplica

        config = self.config.backend
        if config.engine_urls:
            return super()._replicas()
        what = config, self.source.root.address, self._rank()
        each = enumerate(zip(self.inner.places.samplers, self.inner.lent, strict=True))
        return [RayReplica(place, *what, gpus, self._log(i)) for i, (place, gpus) in each]
