"""Making a config's `backend` agree with the machines in its `job` section."""

import math

from stemloop.backends.gpu_layout import gpus_needed
from stemloop.errors import InputError
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.spec import starts_engine
from stemloop.model.config import BackendConfig
from stemloop.records import Json

GPUS_PER_NODE = 8


def fit_layout(
    backend: BackendConfig, job: LaunchConfig, starts_ray: bool, shared: bool = False
) -> tuple[LaunchConfig, Json, list[str]]:
    """Fit the backend to the job's machines or, if it names none, the machines to the backend.

    Returns the job with its nodes and GPUs decided, the options of `backend` to override, and a
    note on each change. A `shared` cluster was not created for this job, so it may have no GPUs.
    """
    reason = _reason_for_one_node(job, backend, starts_ray)
    sized = _choose_machines(job, backend, one_node=bool(reason))
    if sized.nodes > 1 and reason:
        raise InputError(f"{reason}, so the job needs --nodes 1")
    expects_gpus = not shared or job.ray_autoscale or "gpus" in job.model_fields_set
    changes = _device_changes(backend, sized, waits_for_gpus=starts_ray and expects_gpus)
    changes |= _worker_changes(backend, sized, starts_ray)
    changes = {key: value for key, value in changes.items() if getattr(backend, key) != value}
    machines = sized.describe_machines()
    notes = [f"asking for {machines}, as the config needs"] if sized != job else []
    notes += [
        f"for {machines}, backend.{key} is {value!r}, not {getattr(backend, key)!r}"
        for key, value in changes.items()
    ]
    return sized, changes, notes


def _sampler_only_gpus(job: LaunchConfig, backend: BackendConfig) -> int:
    return gpus_needed(backend, job.command in ("grpo", "loop")) - backend.workers


def _choose_machines(job: LaunchConfig, backend: BackendConfig, one_node: bool) -> LaunchConfig:
    if "gpus" in job.model_fields_set:
        return job
    nodes, gpus = job.nodes, 0
    if backend.device != "cpu" and backend.kind != "remote":
        needed = backend.workers + _sampler_only_gpus(job, backend)
        if "nodes" not in job.model_fields_set and not one_node:
            nodes = math.ceil(needed / GPUS_PER_NODE)
        if (gpus := math.ceil(needed / nodes)) > 2 * GPUS_PER_NODE:
            raise InputError(f"the config needs {needed} GPUs, too many for {nodes} machines")
    # Unlike model_copy, this keeps the record of which options the user set.
    return job.model_construct(job.model_fields_set, **dict(job) | {"nodes": nodes, "gpus": gpus})


def _reason_for_one_node(job: LaunchConfig, backend: BackendConfig, starts_ray: bool) -> str | None:
    if job.command == "serve":
        return "a server is one process"
    if backend.kind == "remote":
        return "with backend.kind=remote the server does the work"
    if starts_engine(backend) and not starts_ray:
        return f"without Ray or backend.engine_urls, {backend.engine} runs on the learner's node"
    return None


def _device_changes(backend: BackendConfig, job: LaunchConfig, waits_for_gpus: bool) -> Json:
    """Drop a device or a Ray address that only makes sense on the user's machine.

    If the GPU nodes may join late, the device is cuda: auto would start on the CPUs without them.
    """
    valid = ["auto", "cpu"] if not job.gpus else ["cuda"] if waits_for_gpus else ["auto", "cuda"]
    return {"address": None} | ({} if backend.device in valid else {"device": valid[0]})


def _worker_changes(backend: BackendConfig, job: LaunchConfig, starts_ray: bool) -> Json:
    """Choose between Ray and plain ranks, and the number of ranks and samplers, to use each GPU."""
    total, is_built_in = job.nodes * max(job.gpus, 1), backend.engine == "stemloop"
    if job.command == "serve" or backend.kind == "remote" or (job.nodes, job.gpus) == (1, 0):
        return {}
    if backend.kind == "ray" and job.nodes > 1 and not starts_ray:
        plain = {"kind": "local", "workers": total, "env_workers": 0, "colocate": False}
        return plain | ({"samplers": 1} if is_built_in else {})
    if backend.kind == "local" and job.nodes > 1 and starts_ray:
        on_ray: Json = {"kind": "ray"}
        if starts_engine(backend):
            return on_ray | _worker_changes(backend.model_copy(update=on_ray), job, starts_ray)
        # Every GPU both learns and samples, as it would without Ray.
        colocated = {"samplers": total, "colocate": True}
        samples = is_built_in and job.command != "sft"
        return on_ray | {"workers": total} | (colocated if samples else {})
    if backend.kind == "local" and not starts_engine(backend):
        return {"workers": total}
    if not job.gpus:
        return {}
    spare = total - _sampler_only_gpus(job, backend)
    if spare < 1 and "colocate" not in backend.model_fields_set:
        return {"colocate": True, "workers": total}
    return {} if "workers" in backend.model_fields_set else {"workers": max(spare, 1)}
