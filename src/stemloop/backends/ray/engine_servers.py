"""vLLM and SGLang servers, each started by a Ray actor on that actor's GPUs."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from stemloop.backends.engines.process import Server
from stemloop.backends.ray.placement_groups import Placement
from stemloop.backends.ray.samplers import see_only
from stemloop.errors import StemloopError, first_line
from stemloop.model.config import BackendConfig
from stemloop.records import Json
from stemloop.workers.errors import capture_errors, unwrap


class ServerKeeper:
    def __init__(
        self, config: BackendConfig, model: str, rank: int | None, gpus: list[str], log: Path | None
    ) -> None:
        see_only(gpus)
        host = ray.util.get_node_ip_address()
        # Ray would bury an error that is raised here in one of its own.
        self.made = capture_errors(lambda: Server(config, model, rank, host=host, log=log))

    def start(self) -> Json:
        return capture_errors(lambda: unwrap(self.made).start())

    def close(self) -> None:
        if server := self.made.get("result"):
            server.close()


class RayReplica:
    def __init__(self, place: Placement, config: BackendConfig, *rest: Any) -> None:
        self.actor = place.actor(ServerKeeper, config, *rest, max_restarts=-1, max_task_retries=3)
        self.seconds = 2 * config.timeout + 60  # for a lost node's replacement, then for the server

    def start(self) -> str:
        try:
            return str(unwrap(ray.get(self.actor.start.remote(), timeout=self.seconds)))
        except RayError as error:
            raise StemloopError(f"a server could not be started: {first_line(error)}") from error

    def close(self) -> None:
        with suppress(RayError):
            ray.get(self.actor.close.remote(), timeout=60)
        ray.kill(self.actor)
