"""The backend whose ranks, samplers and environment workers are Ray actors."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from stemloop.backends.engines.backend import EngineBackend
from stemloop.backends.engines.process import Server, ServerProcess
from stemloop.backends.fsdp.backend import FsdpBackend
from stemloop.backends.ray.cluster import connect_to_ray
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.protocols import Sampler
from stemloop.rollout.config import RolloutConfig
from stemloop.rollout.env_runner import EnvRunner
from stemloop.workers.client import WorkerSampler


class RayBackend(FsdpBackend):
    """Imports Ray only once `load` has checked that it is installed."""

    disaggregated = True

    def load(self, tokenizer: Any) -> str:
        config, samples = self.config.backend, isinstance(self.config, RolloutConfig)
        self.stack.enter_context(connect_to_ray(config.address))
        from stemloop.backends.ray.learners import RayGroup
        from stemloop.backends.ray.placement_groups import PlacementGroup

        samplers = config.samplers if samples and not config.engine_urls else 0
        counts = config.workers if self.lora else 0, samplers, config.env_workers * samples
        self.placements = self.stack.enter_context(closing(PlacementGroup(config, *counts)))
        if not self.lora:
            return "on Ray"
        self._ranks = RayGroup(config, self.placements)
        self.placements.lend_gpus(self._ranks.gpus)
        return f"on Ray, {self._load_ranks(self._ranks, tokenizer)}"

    def sampler(self) -> Sampler:
        from stemloop.backends.ray.samplers import RaySamplers

        samplers = RaySamplers(self.spec, self.placements, lambda: self._ranks.export_weights())
        return WorkerSampler(self.stack.enter_context(closing(samplers)))

    def env_runner(self, env: Env, config: EnvConfig, steps: int = 0) -> EnvRunner:
        from stemloop.backends.ray.env_workers import RayEnvRunner

        if not self.placements.workers:
            return super().env_runner(env, config, steps)
        return RayEnvRunner(env, config, steps, self.placements.workers)


class RayEngineBackend(EngineBackend):
    """Starts each vLLM or SGLang server in a Ray actor."""

    inner: RayBackend

    def _create_server(self, number: int, lora_rank: int | None, log: Path | None) -> Server:
        from stemloop.backends.ray.engine_servers import RayServer

        config = self.config.backend
        create = partial(ServerProcess, config, self.source.root.address, lora_rank, log=log)
        return RayServer(self.inner.placements.samplers[number], create, config.timeout)
