"""A part of the backends."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from stemloop.backends.base import Backend, scratch_folder
from stemloop.backends.fsdp.rpc import Recipe, Team, to_all
from stemloop.backends.fsdp.worker_group import TeamLearner, TeamSampler
from stemloop.errors import InputError, RankLost, StemloopError
from stemloop.model.config import BackendConfig
from stemloop.protocols import Learner, Sampler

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


class FsdpBackend(Backend):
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
        with scratch_folder(self.config) as folder:  # now, and not at the first checkpoint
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
