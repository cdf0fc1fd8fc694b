"""The backend that shards the learner over several processes, and restarts after losing one."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from stemloop.backends.base import Backend, scratch_folder
from stemloop.backends.fsdp import worker_group as ranks
from stemloop.backends.fsdp.spawn import SpawnedGroup
from stemloop.errors import InputError, RankLost, StemloopError
from stemloop.model.config import BackendConfig
from stemloop.protocols import Learner, Sampler
from stemloop.workers.client import WorkerLearner, WorkerSampler
from stemloop.workers.messages import LoadSampler, ModelSpec

log = logging.getLogger("stemloop")

T = TypeVar("T")


class FsdpBackend(Backend):
    """Between updates, every rank also samples, from its own whole copy of the model."""

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(self.source, self.config.backend, self.lora, self.config.seed)

    def load(self, tokenizer: Any) -> str:
        config = self.config.backend
        return self._load_ranks(join_torchrun(config) or SpawnedGroup(config), tokenizer)

    def _load_ranks(self, group: ranks.WorkerGroup, tokenizer: Any) -> str:
        self.group = self.stack.enter_context(closing(group))
        with scratch_folder(self.config) as folder:  # fail now, not at the first checkpoint
            group.send(ranks.CheckFolder(Path(folder).absolute()))
        for source in {self.source, self.source.root}:
            source.fetch_weights()  # download once here, not in each rank
        description, uses_prefix_tree = group.query(ranks.LoadLearner(self.spec), tuple[str, bool])
        self._learner = WorkerLearner(group, tokenizer, uses_prefix_tree)
        return f"{group.size} rank{'s' * (group.size > 1)}, {description}"

    def learner(self, keep_reference: bool = False) -> Learner:
        if keep_reference:
            self.group.send(ranks.KeepReference())
        return self._learner

    def sampler(self) -> Sampler:
        self.group.send(LoadSampler(self.spec))
        return WorkerSampler(self.group)


def join_torchrun(config: BackendConfig) -> ranks.WorkerGroup | None:
    """Join the ranks that a launcher started, if there are any. Only rank 0 returns."""
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdecimal() or int(size) < 2:
        return None
    if missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
        raise InputError(f"WORLD_SIZE is {size} but {min(missing)} is not set: set it, or neither")
    if config.kind != "local":
        raise InputError(f"backend.kind={config.kind} starts once: run it without torchrun")
    from stemloop.backends.fsdp.torchrun import join_group

    return join_group(config.device, config.timeout)


def run_with_restarts(config: BackendConfig, train: Callable[[], T]) -> T:
    """Call `train` again whenever a rank is lost. It resumes from its last checkpoint."""
    restarts = 0
    while True:
        try:
            return train()
        except RankLost as error:
            if (restarts := restarts + 1) > config.max_restarts:
                raise StemloopError(
                    f"{error}, and backend.max_restarts ({config.max_restarts}) is used up. "
                    "A rank that keeps dying is usually short of memory: see stemloop plan"
                ) from error
            log.warning("%s; going back to the last checkpoint", error)
