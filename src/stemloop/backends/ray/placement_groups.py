"""Reserve CPUs and GPUs on the Ray cluster for all of a run's actors."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stemloop.errors import InputError
from stemloop.model.config import BackendConfig

CPUS_PER_ACTOR = 0.125  # so little that a laptop has room for a whole layout


@dataclass(frozen=True)
class Placement:
    """Where one actor runs: a bundle of a Ray placement group."""

    group: Any
    bundle: int
    gpus: int
    borrowed_gpus: Sequence[str] = ()  # the ids of learner GPUs that a colocated sampler uses

    def start_actor(self, kind: type, *arguments: Any, **options: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle)
        options |= {"num_cpus": 0, "num_gpus": self.gpus, "scheduling_strategy": strategy}
        return ray.remote(kind).options(**options).remote(*arguments)


class PlacementGroup:
    """Reserves all placements at once, so that two runs never each hold half of what they need."""

    def __init__(self, config: BackendConfig, ranks: int, samplers: int, env_workers: int) -> None:
        has_gpus = config.device == "auto" and "GPU" in ray.cluster_resources()
        gpu = int(has_gpus or config.device.startswith("cuda"))
        self._colocated, width = bool(config.colocate and ranks), config.tensor_parallel
        # A colocated sampler is in one bundle with the ranks whose GPUs it uses.
        per_bundle = width if self._colocated else 1
        sizes = [min(per_bundle, ranks - first) for first in range(0, ranks, per_bundle)]
        separate = range(0) if self._colocated else range(len(sizes), len(sizes) + samplers)
        sizes += [width] * len(separate) + [0] * env_workers
        bundles = [{"CPU": CPUS_PER_ACTOR} | ({"GPU": float(n)} if n * gpu else {}) for n in sizes]
        # GPUs communicate fastest within a machine. Without GPUs, more machines mean more cores.
        self._group = group = placement_group(bundles, strategy="PACK" if gpu else "SPREAD")
        if not group.wait(math.ceil(config.timeout)):
            free = ray.available_resources()
            self.close()
            raise InputError(
                f"the Ray cluster gave no room for {sum(sizes) * gpu} GPUs and "
                f"{CPUS_PER_ACTOR * len(sizes):g} CPUs within backend.timeout; it has "
                f"{free.get('GPU', 0):g} and {free.get('CPU', 0):g} free. "
                "Lower backend.workers or backend.samplers"
            )
        self.ranks = [Placement(group, rank // per_bundle, gpu) for rank in range(ranks)]
        self.samplers = [Placement(group, i, width * gpu) for i in separate]
        if self._colocated:
            self.samplers = [Placement(group, i, 0) for i in range(samplers)]
        self.workers = [Placement(group, i, 0) for i in range(len(sizes) - env_workers, len(sizes))]
        cores = ray.cluster_resources().get("CPU", 0)  # read last: the cluster may have grown
        self.threads = max(int(cores) // max(ranks + len(separate), 1), 1)

    def lend_gpus(self, gpus_by_rank: list[list[str]]) -> None:
        """Give each colocated sampler the GPUs that Ray assigned to the ranks in its bundle."""
        for i, sampler in enumerate(self.samplers if self._colocated else []):
            pairs = zip(self.ranks, gpus_by_rank, strict=True)
            ids = [gpu for rank, gpus in pairs if rank.bundle == sampler.bundle for gpu in gpus]
            self.samplers[i] = replace(sampler, borrowed_gpus=ids)

    def close(self) -> None:
        remove_placement_group(self._group)  # this ends its actors too


def use_gpus(borrowed_gpus: Sequence[str]) -> None:
    """Call this in an actor, before CUDA starts there."""
    if borrowed_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(borrowed_gpus)


def limit_threads(count: int) -> None:
    import torch

    torch.set_num_threads(min(count, os.cpu_count() or 1))
