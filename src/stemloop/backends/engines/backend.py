"""A part of the backends."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stemloop.backends.base import Backend, scratch_folder
from stemloop.backends.engines.commands import interpreter
from stemloop.backends.gpu_layout import count_gpus
from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.errors import InputError
from stemloop.model.config import JobConfig
from stemloop.protocols import Learner, Sampler
from stemloop.rollout.env_runner import EnvRunner
from stemloop.utils.files import read_json

if TYPE_CHECKING:
    from stemloop.backends.engines.sampler import EngineSampler, Replica


class EngineBackend(Backend):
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
        needed = self.lora or config.kind == "ray"
        how = f"{self.inner.load(tokenizer)}; " if needed else ""
        return f"{how}{config.engine} samples"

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

        config, rank = self.config, self._rank()
        folder = Path(
            self.stack.enter_context(scratch_folder(config))
        )  # for the servers' new weights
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

        config = self.config.backend
        what = config, self.source.root.address, self._rank()
        if config.engine_urls:
            return [Attached(url) for url in config.engine_urls]
        logs = [self._log(number) for number in range(config.samplers)]
        width = config.tensor_parallel
        first = config.workers if self.lora and not config.colocate else 0
        starts = range(first, first + config.samplers * width, width)
        return [
            Server(*what, range(start, start + width) if count_gpus(config) else None, log=file)
            for start, file in zip(starts, logs, strict=True)
        ]

    def _log(self, number: int) -> Path | None:
        if not isinstance(config := self.config, JobConfig):
            return None
        folder = Path(config.out).expanduser().absolute() / "logs"
        return folder / f"{config.backend.engine}-{number}.log"
