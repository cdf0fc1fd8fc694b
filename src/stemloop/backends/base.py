"""Where a job's model runs: in this process, or on a server."""

import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.model.config import LoraConfig, ModelOptions
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Learner, Sampler
from stemloop.rollout.env_runner import EnvRunner
from stemloop.train.config import TrainConfig


class Backend(ABC):
    """`lora` is None for a model that is only sampled from.

    Call `load`, then `learner` if there is one, then the rest.
    """

    disaggregated = False  # whether sampling can go on during an update

    def __init__(self, source: ModelSource, config: ModelOptions, lora: LoraConfig | None) -> None:
        self.source, self.config, self.lora = source, config, lora
        self.stack = ExitStack()

    @abstractmethod
    def load(self, tokenizer: Any) -> str:
        """Returns a few words on how the model runs."""

    @abstractmethod
    def learner(self, keep_reference: bool = False) -> Learner: ...

    @abstractmethod
    def sampler(self) -> Sampler: ...

    def env_runner(self, env: Env, config: EnvConfig, steps: int = 0) -> EnvRunner:
        return EnvRunner(env, config, steps)

    def close(self) -> None:
        self.stack.close()


def scratch_folder(config: ModelOptions) -> tempfile.TemporaryDirectory[str]:
    """In a run's own storage, which all nodes share. A later start sweeps up one that is left."""
    parent = Path(config.out).expanduser() if isinstance(config, TrainConfig) else None
    return tempfile.TemporaryDirectory(prefix=".scratch-", suffix=".partial", dir=parent)
