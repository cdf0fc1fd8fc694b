"""Learner ranks as Ray actors."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from stemloop.backends.fsdp.rpc import Team
from stemloop.backends.ray.placement_groups import PlacementGroup
from stemloop.errors import RankLost, first_line
from stemloop.model.config import BackendConfig
from stemloop.records import Json
from stemloop.workers.errors import capture_errors, unwrap

Exported = dict[str, tuple[str, Any]]  # by name: a tensor's type, and its bytes as an array


def use_threads(count: int) -> None:
    import torch

    torch.set_num_threads(min(count, os.cpu_count() or 1))


def _use_interface_of(address: str) -> None:
    """gloo would look up the host's name, which often leads to loopback, or off it."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            if ip_address(address).is_loopback:
                os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class LearnerRank:
    def whereabouts(self) -> Json:
        """Holds a port, on the node's address alone, in case this rank is the meeting point."""
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.listener = socket.create_server((host, 0), family=family)
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        return {"result": {"host": host, "port": self.listener.getsockname()[1], "gpus": gpus}}

    def join(self, config: BackendConfig, rank: int, first: Json, threads: int) -> Json:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        from stemloop.backends.fsdp.worker import Rank

        def meet() -> None:
            own = None if rank else self.listener.detach()
            patience = timedelta(seconds=config.timeout)
            host, port, size = first["host"], first["port"], config.workers
            store = TCPStore(host, port, size, not rank, patience, master_listen_fd=own)
            meeting = {"store": store, "rank": rank, "world_size": size}
            self.rank = Rank(config.device, 0, config.timeout, **meeting)

        use_threads(threads)
        _use_interface_of(self.listener.getsockname()[0])
        with self.listener:
            return capture_errors(meet)

    def do(self, order: str, arguments: Json) -> Json:
        return self.rank.do(order, arguments)

    def export(self, first: bool) -> tuple[Json, Exported]:
        """As arrays, which a node's samplers read from the object store without a copy."""
        import torch

        def gather() -> None:
            learner = self.rank.learner
            kind = torch.float32 if learner.lora.rank else learner.policy.dtype
            for name, whole in learner.snapshot().tensors.items():
                if first:
                    array = whole.to("cpu", kind).view(torch.uint8).numpy()
                    tensors[name] = str(kind).removeprefix("torch."), array

        tensors: Exported = {}
        return capture_errors(gather), tensors


class RayTeam(Team):
    def __init__(self, config: BackendConfig, places: PlacementGroup) -> None:
        self.size = len(places.ranks)
        self.actors = [place.actor(LearnerRank) for place in places.ranks]
        found = self._results([actor.whereabouts.remote() for actor in self.actors])
        self.gpus: list[list[str]] = [each["gpus"] for each in found]
        joins = (actor.join for actor in self.actors)
        self._results([j.remote(config, i, found[0], places.threads) for i, j in enumerate(joins)])

    def _call(self, order: str, arguments: Sequence[Json]) -> list[Any]:
        pairs = zip(self.actors, arguments, strict=True)
        return self._results([actor.do.remote(order, own) for actor, own in pairs])

    def export(self) -> Any:
        """A reference to the trained tensors."""
        calls = (actor.export.options(num_returns=2) for actor in self.actors)
        answers, tensors = zip(*(c.remote(not i) for i, c in enumerate(calls)), strict=True)
        self._results(list(answers))
        return tensors[0]

    def _results(self, answers: list[Any]) -> list[Any]:
        """The first failure is raised at once: the other ranks may be waiting for that one."""
        results: dict[Any, Any] = {}
        waiting = answers
        while waiting:
            (answer,), waiting = ray.wait(waiting, num_returns=1)
            try:
                results[answer] = unwrap(ray.get(answer))
            except RayError as error:
                rank = answers.index(answer)
                raise RankLost(f"learner rank {rank} is gone: {first_line(error)}") from error
        return [results[answer] for answer in answers]

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)
