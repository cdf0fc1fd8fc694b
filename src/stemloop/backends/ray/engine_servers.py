"""vLLM and SGLang servers, each started by a Ray actor on that actor's GPUs."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import ray
from ray.exceptions import RayError

from stemloop.backends.engines.process import ServerProcess
from stemloop.backends.ray.placement_groups import Placement, use_gpus
from stemloop.errors import StemloopError, first_line
from stemloop.workers.errors import WorkerFailure, capture_errors, unwrap


class ServerActor:
    def __init__(self, create: Callable[..., ServerProcess], borrowed_gpus: Sequence[str]) -> None:
        use_gpus(borrowed_gpus)
        host = ray.util.get_node_ip_address()
        # Ray would wrap an error from a constructor in its own, so `start` reports it.
        self.server = capture_errors(lambda: create(host=host))

    def start(self) -> str | WorkerFailure:
        return capture_errors(lambda: unwrap(self.server).start())

    def close(self) -> None:
        if isinstance(self.server, ServerProcess):
            self.server.close()


class RayServer:
    """The driver's handle on a `ServerActor`, which calls `create` with its node's `host`."""

    def __init__(
        self, placement: Placement, create: Callable[..., ServerProcess], timeout: float
    ) -> None:
        options = {"max_restarts": -1, "max_task_retries": 3}
        self._actor = placement.start_actor(ServerActor, create, placement.borrowed_gpus, **options)
        self._timeout = 2 * timeout + 60  # to replace a lost node, then to start the server

    def start(self) -> str:
        try:
            return str(unwrap(ray.get(self._actor.start.remote(), timeout=self._timeout)))
        except RayError as error:
            raise StemloopError(f"a server could not be started: {first_line(error)}") from error

    def close(self) -> None:
        with suppress(RayError):
            ray.get(self._actor.close.remote(), timeout=60)
        ray.kill(self._actor)
