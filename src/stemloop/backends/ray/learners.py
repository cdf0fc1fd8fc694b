"""FSDP ranks as Ray actors."""

import os
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, NamedTuple

import psutil
import ray
from ray.exceptions import RayError

from stemloop.backends.fsdp.worker_group import WorkerGroup
from stemloop.backends.ray.placement_groups import PlacementGroup, limit_threads
from stemloop.errors import RankLost, first_line
from stemloop.model.config import BackendConfig
from stemloop.workers.errors import WorkerFailure, capture_errors, unwrap

TensorArrays = dict[str, tuple[str, Any]]  # by tensor name: its dtype, and its bytes as an array


class RankInfo(NamedTuple):
    host: str
    port: int
    gpus: list[str]


def _use_interface_of(address: str) -> None:
    """Pin gloo to the node's address. It would resolve the host name, often to another one."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            if ip_address(address).is_loopback:
                os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class LearnerRank:
    """The actor around a `RankWorker`."""

    def reserve_port(self) -> RankInfo:
        """Listen on the node's address only. Rank 0's port becomes the rendezvous point."""
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.listener = socket.create_server((host, 0), family=family)
        return RankInfo(host, self.listener.getsockname()[1], list(map(str, ray.get_gpu_ids())))

    def join(self, config: BackendConfig, rank: int, master: RankInfo, threads: int) -> Any:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        from stemloop.backends.fsdp.worker import RankWorker

        def start_worker() -> None:
            fd = None if rank else self.listener.detach()
            size, timeout = config.workers, timedelta(seconds=config.timeout)
            store = TCPStore(master.host, master.port, size, not rank, timeout, master_listen_fd=fd)
            rendezvous = {"store": store, "rank": rank, "world_size": size}
            self.worker = RankWorker(config.device, 0, config.timeout, **rendezvous)

        limit_threads(threads)
        _use_interface_of(self.listener.getsockname()[0])
        with self.listener:
            return capture_errors(start_worker)

    def handle_bytes(self, payload: bytes) -> bytes:
        return self.worker.handle_bytes(payload)

    def export_weights(self, rank: int) -> tuple[WorkerFailure | None, TensorArrays]:
        """Gather the weights on rank 0, as arrays: samplers read those from Ray without a copy."""
        import torch

        def gather() -> None:
            learner = self.worker.learner
            dtype = torch.float32 if learner.lora.rank else learner.policy.dtype
            for name, tensor in learner.snapshot().tensors.items():
                if not rank:
                    array = tensor.to("cpu", dtype).view(torch.uint8).numpy()
                    arrays[name] = str(dtype).removeprefix("torch."), array

        arrays: TensorArrays = {}
        return capture_errors(gather), arrays


class RayGroup(WorkerGroup):
    def __init__(self, config: BackendConfig, placements: PlacementGroup) -> None:
        self.size = len(placements.ranks)
        self._actors = [placement.start_actor(LearnerRank) for placement in placements.ranks]
        infos = dict(_as_completed([actor.reserve_port.remote() for actor in self._actors]))
        self.gpus: list[list[str]] = [infos[rank].gpus for rank in range(self.size)]
        joins = [
            actor.join.remote(config, rank, infos[0], placements.threads)
            for rank, actor in enumerate(self._actors)
        ]
        list(_as_completed(joins))

    def _exchange(self, payloads: list[bytes]) -> Iterator[tuple[int, bytes]]:
        pairs = zip(self._actors, payloads, strict=True)
        return _as_completed([actor.handle_bytes.remote(payload) for actor, payload in pairs])

    def export_weights(self) -> Any:
        """Return a Ray reference to the trained tensors, as `TensorArrays`."""
        methods = (actor.export_weights.options(num_returns=2) for actor in self._actors)
        failures, arrays = zip(*(m.remote(rank) for rank, m in enumerate(methods)), strict=True)
        list(_as_completed(failures))
        return arrays[0]

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)


def _as_completed(calls: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Yield (rank, result) as each rank's call ends, and raise the first failure at once."""
    waiting = list(calls)
    while waiting:
        (call,), waiting = ray.wait(waiting, num_returns=1)
        rank = calls.index(call)
        try:
            yield rank, unwrap(ray.get(call))
        except RayError as error:
            raise RankLost(f"learner rank {rank} is gone: {first_line(error)}") from error
