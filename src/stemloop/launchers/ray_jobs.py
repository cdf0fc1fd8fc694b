"""The `ray` target: a Ray cluster that is already running, reached through its Jobs API."""

import itertools
import logging
import os
import re
import shlex
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from anyio.from_thread import start_blocking_portal

from stemloop.errors import InputError, StemloopError, first_line, require
from stemloop.launchers import bundle, transfer
from stemloop.launchers.local_models import model_files
from stemloop.launchers.log_sync import MARK
from stemloop.launchers.polling import NotReady, split_lines, wait_until
from stemloop.launchers.spec import STOP_SECONDS, Handle, JobSpec, JobStatus
from stemloop.records import Json
from stemloop.utils.retry import RetryPolicy

log = logging.getLogger("stemloop")

ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
MAX_UPLOAD = 100 * 2**20  # the dashboard's largest request
MODEL_FOLDER, NAME_LABEL = "model", "stemloop_job"
SUBMIT_RETRIES = RetryPolicy(retries=11, first_wait=0)  # Ray itself waits ten seconds each time


class RayHandle(Handle):
    address: str
    id: str
    out: str  # the run's folder on the cluster
    host: str | None = None  # `host` and `port` are where a `serve` job listens
    port: int | None = None


class RayTarget:
    handle_type = RayHandle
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
        _check_size(sum(file.stat().st_size for file in model_files(spec.model).values()))
        if job.image:
            log.warning("job.image is not used: a Ray cluster's nodes must have Stemloop already")
        if job.nodes > 1 and "ray_runs" not in job.model_fields_set:
            raise InputError(
                "each node writes a part of a checkpoint: set job.ray_runs to a folder that all of "
                f"them share ({job.ray_runs}, if they share their home)"
            )
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS), **job.variables}
        variables |= {name: f"${{{source}}}" for name, source in job.secrets.items()}
        model = MODEL_FOLDER if spec.model else None
        command = spec.command(bundle.ARCHIVE_FILE, _run_folder(spec), model)
        request = {
            "submission_id": spec.name,
            "entrypoint": shlex.join(command),
            "runtime_env": {"working_dir": f"{spec.digest[:16]}.zip", "env_vars": variables},
            "metadata": {NAME_LABEL: spec.name},
        }
        # With kind=ray the driver stays on the head, and its actors ask for the GPUs.
        driver_needs_gpus = spec.backend.kind != "ray" and job.gpus
        return [request | ({"entrypoint_num_gpus": job.gpus} if driver_needs_gpus else {})]

    def submit(self, spec: JobSpec) -> RayHandle:
        (request,) = self.manifest(spec)
        runtime = request["runtime_env"]
        given = spec.job.ray_address or next(filter(None, map(os.getenv, ADDRESS_VARIABLES)), None)
        with tempfile.TemporaryDirectory() as scratch:
            package = Path(scratch, runtime["working_dir"])
            _write_package(spec, package)
            runtime["working_dir"] = str(package)
            with _connect(given or "http://127.0.0.1:8265") as client:
                address = client.get_address()
                request["submission_id"] = _unused_id(client, spec.name)
                if not _check_gpus(address, spec):
                    request.pop("entrypoint_num_gpus", None)
                runtime["env_vars"] = _local_python_path(address) | runtime["env_vars"]
                job_id = _submit(client, request)
        server = {key: spec.config[key] for key in ("host", "port") if spec.job.command == "serve"}
        return RayHandle(address=address, id=job_id, out=_run_folder(spec), **server)

    def status(self, handle: RayHandle) -> JobStatus:
        with _connect(handle.address) as client:
            info = client.get_job_info(handle.id)
        state: Any = info.status.value.lower()
        lines = (info.message or "").strip().split("\n")
        if state == "running" and handle.host and handle.port:
            return JobStatus(state, _describe_server(info, handle.host, handle.port))
        if state != "failed":
            return JobStatus(state, lines[0] if state == "pending" else "")
        if info.driver_exit_code is None:
            return JobStatus(state, lines[0][:300])
        if info.driver_exit_code == 127 or "No module named 'stemloop'" in lines[-1]:
            return JobStatus(state, "the `python` of the cluster's nodes needs Stemloop installed")
        errors = [line for line in lines if line.startswith("error: ") and MARK not in line]
        return JobStatus(state, ", ".join([f"exit code {info.driver_exit_code}", *errors[-1:]]))

    def logs(self, handle: RayHandle, follow: bool) -> Iterator[str]:
        with _connect(handle.address) as client:
            if follow:
                yield from _stream_log(client, handle.id)
            else:
                yield from split_lines([client.get_job_logs(handle.id).encode()])

    def stop(self, handle: RayHandle) -> None:
        with _connect(handle.address) as client:
            _stop(client, handle.id)

    def fetch(self, handle: RayHandle, folder: Path) -> None:
        """Run a helper job that prints the folder, on the job's own node if that is still up."""
        with _connect(handle.address) as client:
            node = None
            with suppress(RuntimeError):  # a new head has forgotten the job, but not its files
                node = client.get_job_info(handle.id).driver_node_id
            workers = [n.node_id for n in _list_nodes(handle.address) if not n.is_head_node]
            helper = client.submit_job(
                submission_id=f"fetch-{uuid.uuid4().hex}",
                entrypoint=shlex.join(["python", "-m", transfer.__name__, handle.out]),
                runtime_env={"env_vars": _local_python_path(handle.address)},
                entrypoint_label_selector={"ray.io/node-id": node} if node in workers else None,
            )
            try:
                with closing(_stream_log(client, helper)) as lines:
                    transfer.receive(lines, folder)
            finally:
                _stop(client, helper)


def _run_folder(spec: JobSpec) -> str:
    return f"{spec.job.ray_runs.rstrip('/')}/{spec.name}"


def _describe_server(info: Any, host: str, port: int) -> str:
    node = urlsplit(info.driver_agent_http_address).netloc.rpartition(":")[0]
    if host in ("0.0.0.0", "::", node):
        return f"its address is http://{node}:{port}"
    return f"it listens on port {port} of {host}, on the node {node}"


def _check_size(size: int) -> None:
    if size >= MAX_UPLOAD:
        raise InputError(
            f"the job's files and model take {size / 2**20:.0f} MB, and Ray accepts "
            f"{MAX_UPLOAD // 2**20}: use hub ids, or put them on the cluster and list their folder "
            "in job.cluster_paths"
        )


def _write_package(spec: JobSpec, package: Path) -> None:
    """Upload a zip, because from a folder Ray would leave out the files that git ignores."""
    with zipfile.ZipFile(package, "w", strict_timestamps=False) as zipped:
        zipped.writestr(zipfile.ZipInfo(bundle.ARCHIVE_FILE), bundle.make_archive(spec.files))
        for name, file in model_files(spec.model).items():
            zipped.write(file, f"{MODEL_FOLDER}/{name}")
    _check_size(package.stat().st_size)


@contextmanager
def _hide_address_variables() -> Iterator[None]:
    """Ray's clients prefer these variables to their argument, and would reach another cluster."""
    hidden = {name: os.environ.pop(name) for name in ADDRESS_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    """Yield a JobSubmissionClient, and translate Ray's errors into ours."""
    jobs = require("ray.job_submission", "ray", "the target ray")
    auth_error = require("ray.exceptions", "ray", "the target ray").AuthenticationError
    http_error = require("aiohttp", "ray", "the target ray").ClientError
    for logger in ("dashboard_sdk", "job.sdk"):  # they announce each upload and closed socket
        logging.getLogger(f"ray.dashboard.modules.{logger}").setLevel(logging.WARNING)
    if "@" in address:
        raise InputError("Ray's address holds a password; set RAY_AUTH_TOKEN in its place")
    try:
        with _hide_address_variables():
            client = jobs.JobSubmissionClient(address)
    except auth_error as error:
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
    except (RuntimeError, OSError, auth_error, http_error) as error:
        raise StemloopError(f"Ray at {address}: {first_line(error)}") from error


def _unused_id(client: Any, name: str) -> str:
    """Ray accepts each id only once, so a job that is launched again gets a numbered one."""
    known = client.list_jobs()
    active = (job for job in known if not job.status.is_terminal())
    if any((job.metadata or {}).get(NAME_LABEL) == name for job in active):
        raise InputError(f"{name} is still running: `stemloop jobs stop {name}`, or use --name")
    taken = {job.submission_id for job in known}
    ids = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(each for each in ids if each not in taken)


def _submit(client: Any, request: Json) -> str:
    def send() -> str:
        try:
            return str(client.submit_job(**request))
        except RuntimeError as error:
            if "No available agent" in str(error):  # a new head answers before it can take jobs
                raise NotReady(f"Ray at {client.get_address()}: {first_line(error)}") from error
            raise

    return SUBMIT_RETRIES.retrying(on=NotReady)(send)


def _list_nodes(address: str) -> list[Any]:
    state = require("ray.util.state", "ray", "the target ray")
    failed = require("ray.util.state.exception", "ray", "the target ray").RayStateApiException
    try:
        with _hide_address_variables():
            return list(state.list_nodes(address, filters=[("state", "=", "ALIVE")], limit=10_000))
    except failed as error:
        raise StemloopError(f"can't list the nodes of {address}: {first_line(error)}") from error


def _check_gpus(address: str, spec: JobSpec) -> bool:
    """False if the job falls back to CPUs. Raises at too few GPUs, for which Ray would wait."""
    job = spec.job
    if job.ray_autoscale or not job.gpus:
        return True
    counts = [int(node.resources_total.get("GPU", 0)) for node in _list_nodes(address)]
    if not any(counts) and spec.backend.device != "cuda":
        log.warning("the cluster has no GPU, so the job runs on its CPUs")
        return False
    spread = spec.backend.kind == "ray"
    if (have := sum(counts) if spread else max(counts, default=0)) < job.nodes * job.gpus:
        raise InputError(
            f"the job needs {job.nodes * job.gpus} GPUs{'' if spread else ' on one node'}, and the "
            f"cluster has {have}: lower --gpus, or set job.ray_autoscale=true if it adds nodes"
        )
    return True


def _local_python_path(address: str) -> dict[str, str]:
    """A head on this machine may have been started without activating the virtual environment."""
    here = urlsplit(address).hostname in ("127.0.0.1", "localhost", "::1")
    if here and sys.prefix != sys.base_prefix and os.name == "posix":
        return {"PATH": f"{Path(sys.executable).parent}:${{PATH}}"}
    return {}


def _stop(client: Any, job: str) -> None:
    client.stop_job(job)
    failure = f"Ray was asked to stop {job}, but it is still running"
    wait_until(lambda: client.get_job_status(job).is_terminal(), 2 * STOP_SECONDS, failure)


def _stream_log(client: Any, job: str) -> Generator[str, None, None]:
    """Ray streams logs only to async code. A notebook has an event loop, so ours gets a thread."""
    client.get_job_info(job)  # for an unknown job, this fails more clearly than the stream
    chunks = client.tail_job_logs(job)
    with start_blocking_portal() as portal:  # on leaving, it cancels and closes the stream
        texts = iter(lambda: portal.call(anext, chunks, None), None)
        yield from split_lines(text.encode() for text in texts)
