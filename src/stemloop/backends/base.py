"""The interface of a backend."""

import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.model.config import LoraConfig, ModelConfig
from stemloop.model.resolve import ModelSource
from stemloop.protocols import Learner, Sampler
from stemloop.rollout.env_runner import EnvRunner
from stemloop.train.config import TrainConfig


class Backend(ABC):
    """Loads a run's model, and provides its `Learner`, `Sampler` and `EnvRunner`.

    Call `load` first, then `learner` if the run trains, then the rest. `lora` is None for a model
    that is only sampled from.
    """

    disaggregated = False  # whether sampling can go on during an update

    def __init__(self, source: ModelSource, config: ModelConfig, lora: LoraConfig | None) -> None:
        self.source, self.config, self.lora = source, config, lora
        self.stack = ExitStack()

    @abstractmethod
    def load(self, tokenizer: Any) -> str:
        """Load the model, and return a few words for the log on how it runs."""

    @abstractmethod
    def learner(self, keep_reference: bool = False) -> Learner: ...

    @abstractmethod
    def sampler(self) -> Sampler: ...

    def env_runner(self, env: Env, config: EnvConfig, steps: int = 0) -> EnvRunner:
        return EnvRunner(env, config, steps)

    def close(self) -> None:
        self.stack.close()


def scratch_folder(config: ModelConfig) -> tempfile.TemporaryDirectory[str]:
    """Create it in the run folder, which all nodes share. The next start removes a leftover."""
    parent = Path(config.out).expanduser() if isinstance(config, TrainConfig) else None
    return tempfile.TemporaryDirectory(prefix=".scratch-", suffix=".partial", dir=parent)
