"""A Ray cluster that is already running, through its Jobs API."""

import asyncio
import itertools
import logging
import os
import re
import shlex
import sys
import tempfile
import time
import uuid
import zipfile
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stemloop.errors import InputError, StemloopError, first_line, require
from stemloop.launchers import bundle, transfer
from stemloop.launchers.local_models import model_files
from stemloop.launchers.log_sync import MARK
from stemloop.launchers.spec import STOP_SECONDS, JobSpec, JobStatus
from stemloop.records import Json

log = logging.getLogger("stemloop")

ADDRESSES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
MAX_UPLOAD = 100 * 2**20  # the dashboard's largest request
ARCHIVE, MODEL, LABEL = "bundle.tar.gz", "model", "stemloop_job"


class RayJobs:
    starts_ray = True

    def manifest(self, spec: JobSpec) -> list[Json]:
        job = spec.job
        for name, value in job.variables.items():
            if re.search(r"\$\w|\$\{\w+\}", value):
                raise InputError(f"job.variables.{name}: Ray would expand its $NAME; use env_args")
        for name, source in job.secrets.items():
            if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", source):
                raise InputError(
                    f"job.secrets.{name}: on Ray, name a variable that the cluster's nodes have, "
                    f"as in {name}: {name.upper()}"
                )
        if not job.ray_runs.startswith(("/", "~")):
            raise InputError("job.ray_runs should be an absolute path on the cluster")
        weights = model_files(spec.model) if spec.model else []
        if (size := sum(file.stat().st_size for file in weights)) > MAX_UPLOAD:
            raise _too_large(size)
        if job.image:
            log.warning("job.image is not used: a Ray cluster's nodes must have Stemloop already")
        if job.nodes > 1 and "ray_runs" not in job.model_fields_set:
            raise InputError(
                "each node writes a part of a checkpoint: set job.ray_runs to a folder that all of "
                f"them share ({job.ray_runs}, if they share their home)"
            )
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS), **job.variables}
        variables |= {name: f"${{{source}}}" for name, source in job.secrets.items()}
        command = spec.command(ARCHIVE, _out(spec), MODEL if spec.model else None)
        request = {
            "submission_id": spec.name,
            "entrypoint": shlex.join(command),
            "runtime_env": {"working_dir": f"{spec.digest[:16]}.zip", "env_vars": variables},
            "metadata": {LABEL: spec.name},
        }
        # With kind=ray the driver stays on the head, and its actors ask for the GPUs.
        own_gpus = spec.config.get("backend", {}).get("kind") != "ray" and job.gpus
        return [request | ({"entrypoint_num_gpus": job.gpus} if own_gpus else {})]

    def submit(self, spec: JobSpec) -> Json:
        (request,) = self.manifest(spec)
        given = spec.job.ray_address or next(filter(None, map(os.getenv, ADDRESSES)), None)
        with tempfile.TemporaryDirectory() as scratch:
            package = Path(scratch, request["runtime_env"]["working_dir"])
            _pack(spec, package)
            request["runtime_env"]["working_dir"] = str(package)
            with _client(given or "http://127.0.0.1:8265") as client:
                address = client.get_address()
                request["submission_id"] = _free_id(client, spec.name)
                if not _has_gpus(address, spec):
                    request.pop("entrypoint_num_gpus", None)
                request["runtime_env"]["env_vars"] = (
                    _own_python(address) | request["runtime_env"]["env_vars"]
                )
                handle = {"address": address, "id": _submit(client, request), "out": _out(spec)}
        serves = spec.job.command == "serve"
        return handle | ({key: spec.config[key] for key in ("host", "port")} if serves else {})

    def status(self, handle: Json) -> JobStatus:
        with _client(handle["address"]) as client:
            info = client.get_job_info(handle["id"])
        state: Any = info.status.value.lower()
        lines = (info.message or "").strip().split("\n")
        if state == "running" and "port" in handle:
            return JobStatus(state, _where(info, handle["host"], handle["port"]))
        if state != "failed":
            return JobStatus(state, lines[0] if state == "pending" else "")
        if info.driver_exit_code is None:
            return JobStatus(state, lines[0][:300])
        if info.driver_exit_code == 127 or "No module named 'stemloop'" in lines[-1]:
            return JobStatus(state, "the `python` of the cluster's nodes needs Stemloop installed")
        errors = [line for line in lines if line.startswith("error: ") and MARK not in line]
        return JobStatus(state, ", ".join([f"exit code {info.driver_exit_code}", *errors[-1:]]))

    def logs(self, handle: Json, follow: bool) -> Iterator[str]:
        with _client(handle["address"]) as client:
            if follow:
                yield from _tail(client, handle["id"])
            elif text := client.get_job_logs(handle["id"]):
                yield from text.removesuffix("\n").split("\n")

    def stop(self, handle: Json) -> None:
        with _client(handle["address"]) as client:
            _stop(client, handle["id"])

    def fetch(self, handle: Json, folder: Path) -> None:
        """A second job prints the folder. It runs where the first did, if that node is still up."""
        with _client(handle["address"]) as client:
            node = None
            with suppress(RuntimeError):  # a new head has forgotten the job, but not its files
                node = client.get_job_info(handle["id"]).driver_node_id
            workers = [n.node_id for n in _nodes(handle["address"]) if not n.is_head_node]
            helper = client.submit_job(
                submission_id=f"fetch-{uuid.uuid4().hex}",
                entrypoint=shlex.join(["python", "-m", transfer.__name__, handle["out"]]),
                runtime_env={"env_vars": _own_python(handle["address"])},
                entrypoint_label_selector={"ray.io/node-id": node} if node in workers else None,
            )
            try:
                with closing(_tail(client, helper)) as lines:
                    transfer.receive(lines, folder)
            finally:
                _stop(client, helper)


def _out(spec: JobSpec) -> str:
    return f"{spec.job.ray_runs.rstrip('/')}/{spec.name}"


def _where(info: Any, host: str, port: int) -> str:
    node = urlsplit(info.driver_agent_http_address).netloc.rpartition(":")[0]
    if host in ("0.0.0.0", "::", node):
        return f"its address is http://{node}:{port}"
    return f"it listens on port {port} of {host}, on the node {node}"


def _too_large(size: int) -> InputError:
    return InputError(
        f"the job's files and model take {size / 2**20:.0f} MB, and Ray accepts "
        f"{MAX_UPLOAD // 2**20}: use hub ids, or put them on the cluster and list their folder "
        "in job.cluster_paths"
    )


def _pack(spec: JobSpec, package: Path) -> None:
    """As a zip, which Ray takes whole: of a folder, it would leave out what git ignores."""
    with zipfile.ZipFile(package, "w", strict_timestamps=False) as zipped:
        zipped.writestr(zipfile.ZipInfo(ARCHIVE), bundle.make_archive(spec))
        for file in model_files(spec.model) if spec.model else []:
            zipped.write(file, f"{MODEL}/{file.name}")
    if (size := package.stat().st_size) >= MAX_UPLOAD:
        raise _too_large(size)


@contextmanager
def _only_given_address() -> Iterator[None]:
    """Ray's clients prefer these variables to their argument, and would ask another cluster."""
    hidden = {name: os.environ.pop(name) for name in ADDRESSES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _client(address: str) -> Iterator[Any]:
    jobs = require("ray.job_submission", "ray", "the target ray")
    denied = require("ray.exceptions", "ray", "the target ray").AuthenticationError
    broken = require("aiohttp", "ray", "the target ray").ClientError
    for chatty in ("dashboard_sdk", "job.sdk"):  # they announce each upload and closed socket
        logging.getLogger(f"ray.dashboard.modules.{chatty}").setLevel(logging.WARNING)
    if "@" in address:
        raise InputError("Ray's address holds a password; set RAY_AUTH_TOKEN in its place")
    try:
        with _only_given_address():
            client = jobs.JobSubmissionClient(address)
    except denied as error:
        raise InputError(
            f"Ray at {address} wants its token: set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN, "
            "or RAY_AUTH_MODE=disabled if the cluster has none"
        ) from error
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        raise InputError(
            f"no Ray Jobs API answers at {address}: forward the head's dashboard port, "
            "and set job.ray_address or RAY_ADDRESS to http://HOST:PORT"
        ) from error
    try:
        yield client
    except (RuntimeError, OSError, denied, broken) as error:
        raise StemloopError(f"Ray at {address}: {first_line(error)}") from error


def _free_id(client: Any, name: str) -> str:
    """Ray takes an id once, so a job that is launched again gets a number."""
    known = client.list_jobs()
    if any((j.metadata or {}).get(LABEL) == name and not j.status.is_terminal() for j in known):
        raise InputError(f"{name} is still running: `stemloop jobs stop {name}`, or use --name")
    taken = {job.submission_id for job in known}
    ids = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in ids if each not in taken)


def _submit(client: Any, request: Json) -> str:
    """A head that has just started answers before it can take jobs. Each try waits ten seconds."""
    for _ in range(11):
        try:
            return str(client.submit_job(**request))
        except RuntimeError as error:
            if "No available agent" not in str(error):
                raise
    return str(client.submit_job(**request))


def _nodes(address: str) -> list[Any]:
    state = require("ray.util.state", "ray", "the target ray")
    failed = require("ray.util.state.exception", "ray", "the target ray").RayStateApiException
    try:
        with _only_given_address():
            alive = [("state", "=", "ALIVE")]
            return list(state.list_nodes(address=address, filters=alive, limit=10_000))
    except failed as error:
        raise StemloopError(f"can't list the nodes of {address}: {first_line(error)}") from error


def _has_gpus(address: str, spec: JobSpec) -> bool:
    """Ray would keep a job waiting for GPUs that never come."""
    job = spec.job
    if job.ray_autoscale or not job.gpus:
        return True
    counts = [int(node.resources_total.get("GPU", 0)) for node in _nodes(address)]
    backend = spec.config.get("backend", {})
    if not any(counts) and backend.get("device") != "cuda":
        log.warning("the cluster has no GPU, so the job runs on its CPUs")
        return False
    spread = backend.get("kind") == "ray"
    if (have := sum(counts) if spread else max(counts, default=0)) < job.nodes * job.gpus:
        raise InputError(
            f"the job needs {job.nodes * job.gpus} GPUs{'' if spread else ' on one node'}, and the "
            f"cluster has {have}: lower --gpus, or set job.ray_autoscale=true if it adds nodes"
        )
    return True


def _own_python(address: str) -> dict[str, str]:
    """A head on this machine may have been started without activating the virtual environment."""
    here = urlsplit(address).hostname in ("127.0.0.1", "localhost", "::1")
    if here and sys.prefix != sys.base_prefix and os.name == "posix":
        return {"PATH": f"{Path(sys.executable).parent}:${{PATH}}"}
    return {}


def _stop(client: Any, job: str) -> None:
    client.stop_job(job)
    deadline = time.monotonic() + 2 * STOP_SECONDS
    while not client.get_job_status(job).is_terminal():
        if time.monotonic() > deadline:
            raise StemloopError(f"Ray was asked to stop {job}, but it still runs")
        time.sleep(0.5)


def _tail(client: Any, job: str) -> Generator[str, None, None]:
    """Ray streams logs only to async code. A notebook has a loop already, so ours gets a thread."""
    client.get_job_info(job)  # fails more clearly than the stream
    loop, chunks, rest = asyncio.new_event_loop(), client.tail_job_logs(job), ""

    async def next_chunk() -> str | None:
        return await anext(chunks, None)

    async def finish() -> None:
        waiting = asyncio.all_tasks() - {asyncio.current_task()}
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        await chunks.aclose()

    with closing(loop), ThreadPoolExecutor(1) as thread:
        thread.submit(loop.run_forever)
        try:
            while (
                text := asyncio.run_coroutine_threadsafe(next_chunk(), loop).result()
            ) is not None:
                *lines, rest = (rest + text).split("\n")
                yield from lines
            yield from filter(None, [rest])
        finally:
            try:
                asyncio.run_coroutine_threadsafe(finish(), loop).result()
            finally:
                loop.call_soon_threadsafe(loop.stop)
