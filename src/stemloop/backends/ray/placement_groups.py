"""Reserving a place on the cluster for each actor."""

import math
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stemloop.errors import InputError
from stemloop.model.config import BackendConfig

CPU = 0.125  # reserved for each actor: so little that a laptop has room for a whole layout


@dataclass(frozen=True)
class Placement:
    group: Any
    bundle: int
    gpus: int

    def actor(self, kind: type, *arguments: Any, **options: Any) -> Any:
        where = PlacementGroupSchedulingStrategy(self.group, self.bundle)
        options |= {"num_cpus": 0, "num_gpus": self.gpus, "scheduling_strategy": where}
        return ray.remote(kind).options(**options).remote(*arguments)


class PlacementGroup:
    """All are reserved at once, so that two runs never each hold half of what they need."""

    def __init__(self, config: BackendConfig, ranks: int, samplers: int, workers: int) -> None:
        found = config.device == "auto" and "GPU" in ray.cluster_resources()
        gpu = int(found or config.device.startswith("cuda"))
        self.shared, width = bool(config.colocate and ranks), config.tensor_parallel
        # A sampler that shares GPUs lies in one bundle with the ranks that it shares them with.
        self.width = width if self.shared else 1
        gpus = [min(self.width, ranks - first) for first in range(0, ranks, self.width)]
        own = range(0) if self.shared else range(len(gpus), len(gpus) + samplers)
        gpus += [width] * len(own) + [0] * workers
        bundles = [{"CPU": CPU} | ({"GPU": float(n)} if n * gpu else {}) for n in gpus]
        # GPUs talk fastest within a machine; without GPUs, more machines mean more cores.
        self.group = group = placement_group(bundles, strategy="PACK" if gpu else "SPREAD")
        if not group.wait(math.ceil(config.timeout)):
            free = ray.available_resources()
            self.close()
            raise InputError(
                f"the Ray cluster gave no room for {sum(gpus) * gpu} GPUs and {CPU * len(gpus):g} "
                f"CPUs within backend.timeout; it has {free.get('GPU', 0):g} and "
                f"{free.get('CPU', 0):g} free. Lower backend.workers or backend.samplers"
            )
        self.ranks = [Placement(group, rank // self.width, gpu) for rank in range(ranks)]
        self.samplers = [Placement(group, i, 0) for i in range(samplers)]
        if not self.shared:
            self.samplers = [Placement(group, i, width * gpu) for i in own]
        self.workers = [Placement(group, i, 0) for i in range(len(gpus) - workers, len(gpus))]
        cores = ray.cluster_resources().get("CPU", 0)  # only now, since the cluster may have grown
        self.threads = max(int(cores) // max(ranks + len(own), 1), 1)

    def close(self) -> None:
        remove_placement_group(self.group)  # which ends its actors
