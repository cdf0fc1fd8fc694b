"""The backend that samples with vLLM or SGLang, and trains with another backend's learner."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stemloop.backends.base import Backend, scratch_folder
from stemloop.backends.engines.commands import find_python
from stemloop.backends.engines.process import AttachedServer, Server, ServerProcess
from stemloop.backends.gpu_layout import count_gpus
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.model.config import JobConfig
from stemloop.protocols import Learner, Sampler
from stemloop.rollout.env_runner import EnvRunner
from stemloop.utils.files import read_json

if TYPE_CHECKING:
    from stemloop.backends.engines.sampler import EngineSampler


class EngineBackend(Backend):
    def __init__(self, inner: Backend) -> None:
        super().__init__(inner.source, inner.config, inner.lora)
        self.inner = self.stack.enter_context(closing(inner))
        self.disaggregated = not self.config.backend.colocate
        self._sampler: EngineSampler | None = None

    def load(self, tokenizer: Any) -> str:
        from stemloop.backends.engines.compatibility import check_servable, without_experts

        config = self.config.backend
        check_servable(self.source, self.lora, config.engine)
        self.inner.lora = without_experts(self.source, self.lora, config.engine)
        if not config.engine_urls and not (config.engine_python and config.kind == "ray"):
            find_python(config)  # fail before the model loads; on Ray, only the nodes need it
        loads_model = self.lora or config.kind == "ray"
        prefix = f"{self.inner.load(tokenizer)}; " if loads_model else ""
        return f"{prefix}{config.engine} samples"

    def learner(self, keep_reference: bool = False) -> Learner:
        learner = self._start(self.inner.learner(keep_reference)).learner
        assert learner is not None
        return learner

    def sampler(self) -> Sampler:
        return self._sampler or self._start(None)

    def env_runner(self, env: Env, config: EnvConfig, steps: int = 0) -> EnvRunner:
        return self.inner.env_runner(env, config, steps)

    def _start(self, learner: Learner | None) -> "EngineSampler":
        from stemloop.backends.engines.sampler import EngineSampler

        config, rank = self.config.backend, self._lora_rank()
        folder = Path(self.stack.enter_context(scratch_folder(self.config)))  # for new weights
        servers: list[Server] = [AttachedServer(url) for url in config.engine_urls or ()]
        if not servers:
            servers = [self._create_server(i, rank, self._log(i)) for i in range(config.samplers)]
        sampler = EngineSampler(config, servers, self.source, learner, rank, folder)
        self._sampler = self.stack.enter_context(closing(sampler))
        return sampler

    def _create_server(self, number: int, lora_rank: int | None, log: Path | None) -> Server:
        config, width = self.config.backend, self.config.backend.tensor_parallel
        first = number * width + (config.workers if self.lora and not config.colocate else 0)
        gpus = range(first, first + width) if count_gpus(config) else None
        return ServerProcess(config, self.source.root.address, lora_rank, gpus, log=log)

    def _lora_rank(self) -> int | None:
        """An existing adapter keeps its rank, whatever the options say."""
        if self.source.base and not (self.lora and not self.lora.rank):
            settings = read_json(self.source.folder / "adapter_config.json")
            return int(max([settings["r"], *(settings.get("rank_pattern") or {}).values()]))
        return self.lora.rank if self.lora else None

    def _log(self, number: int) -> Path | None:
        if not isinstance(config := self.config, JobConfig):
            return None
        folder = Path(config.out).expanduser().absolute() / "logs"
        return folder / f"{config.backend.engine}-{number}.log"
