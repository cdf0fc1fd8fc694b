"""Starting and stopping trackers. Each runs in its own process, so training never waits."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from stemloop.errors import InputError, require
from stemloop.runs.run_dir import Run
from stemloop.runs.trackers.base import RunStatus, TrackerState, state_file
from stemloop.runs.trackers.config import TrackConfig

log = logging.getLogger("stemloop")

TITLES = {"mlflow": "MLflow", "tensorboard": "TensorBoard", "wandb": "W&B"}
WAIT_AFTER_INTERRUPT = 3.0
WORKER_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the worker retries, and avoids duplicates
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SERVICE": "",  # don't share the service of the user's own wandb.init
    "OMP_NUM_THREADS": "1",
}


def check_trackers(track: TrackConfig, run: Path) -> None:
    for name in track.to:
        spec = find_spec(name)  # an import takes seconds
        if not (spec and spec.origin):  # a folder named wandb is not the library
            require(f"{__package__}.to_{name}", name, f"tracking in {TITLES[name]}")
        TrackerState.read(state_file(run, name))
    if "mlflow" in track.to and not (track.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI")):
        raise InputError(
            "tracking in MLflow needs a server: --set track.mlflow_uri=URL, or MLFLOW_TRACKING_URI"
        )
    if track.mlflow_uri and "mlflow" not in track.to:
        log.warning("track.mlflow_uri has no effect without --set track.to=mlflow")


def reset_trackers(run: Path) -> None:
    """Make the trackers start a new run, because this folder starts training afresh."""
    for name in TITLES:
        state_file(run, name).unlink(missing_ok=True)


@contextmanager
def tracking(track: TrackConfig, run: Path) -> Iterator[None]:
    """Copy the run to its trackers during the block, then wait up to `track.wait` for them."""
    workers = []
    for name in dict.fromkeys(track.to):
        try:
            workers.append(_Worker(name, run, track))
        except OSError as error:
            log.warning("going on without %s: %s", TITLES[name], error)
    status: RunStatus = "FAILED"
    wait = track.wait
    try:
        yield
        status = "FINISHED"
    except KeyboardInterrupt:
        status, wait = "KILLED", min(wait, WAIT_AFTER_INTERRUPT)
        raise
    finally:
        deadline = time.monotonic() + wait
        try:
            for worker in workers:
                worker.send(status, last=True)
            for worker in workers:
                worker.wait(deadline)
        finally:
            for worker in workers:
                worker.process.kill()
                worker.process.wait()


class _Worker:
    def __init__(self, name: str, run: Path, track: TrackConfig) -> None:
        self.title, self.warned = TITLES[name], False
        # Read here: by the time the process is up, training may have gone on.
        start = max((row["step"] for row in Run(run).metrics), default=-1)
        server = {"MLFLOW_TRACKING_URI": track.mlflow_uri} if track.mlflow_uri else {}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stemloop.runs.trackers.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | WORKER_ENVIRONMENT | server,
            start_new_session=True,  # Ctrl-C is for us to handle
        )
        options = track.model_dump(exclude={"mlflow_uri"})
        request = {"name": name, "run": os.path.abspath(run), "track": options, "start": start}
        self.send(json.dumps(request))
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def send(self, line: str, last: bool = False) -> None:
        assert self.process.stdin
        with suppress(OSError):  # it has died, which `wait` reports
            self.process.stdin.write(line.encode() + b"\n")
            self.process.stdin.close() if last else self.process.stdin.flush()

    def _listen(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            if cause := lines.readline().decode().strip():
                self._warn(f"failed ({cause})")

    def wait(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(deadline - time.monotonic(), 0))
            self.listener.join(1)
        if self.process.returncode != 0:
            self._warn("did not finish within track.wait")

    def _warn(self, what: str) -> None:
        if not self.warned:
            self.warned = True
            log.warning(
                "%s %s. The run folder has everything: the tracker catches up when it can, "
                "or when you repeat the command",
                *(self.title, what),
            )
