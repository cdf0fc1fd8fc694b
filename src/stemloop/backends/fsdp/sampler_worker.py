"""A sampler in a process of its own, or beside a rank."""

import time
from concurrent.futures import Future
from typing import Any

from stemloop.backends.fsdp.rpc import Recipe
from stemloop.model.loading import load_policy
from stemloop.records import Json, SamplingParams, Turn
from stemloop.sampler.sampler import local_sampler


class Hosted:
    def __init__(self, recipe: Recipe) -> None:
        backend = recipe.backend.model_copy(update={"gradient_checkpointing": False})
        if recipe.lora and not recipe.lora.rank:  # every tensor will come from the learner
            policy = load_policy(recipe.source.root, None, backend, None)
            policy.model.requires_grad_(True)
        else:
            policy = load_policy(recipe.source, None, backend, recipe.lora, recipe.seed)
        self.sampler = local_sampler(policy)
        self._open: dict[int, Future[Turn]] = {}

    def work(self, requests: list[list[Any]], seconds: float) -> list[tuple[int, Json]]:
        """Take these in, sample for about so long, and give the replies that have ended."""
        for key, prompt, seed, params in requests:
            how = SamplingParams(**params | {"stop": frozenset(params["stop"])})
            self._open[key] = self.sampler.submit(prompt, seed, how)
        began = time.monotonic()
        while self.sampler.step() and time.monotonic() - began < seconds:
            pass
        ended = [key for key, reply in self._open.items() if reply.done()]
        return [(key, vars(self._open.pop(key).result()) | {"prompt": ()}) for key in ended]
