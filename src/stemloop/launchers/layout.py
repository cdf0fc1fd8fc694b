"""Fitting a config's `backend` and the machines of its `job` to one another."""

import math

from stemloop.backends.gpu_layout import gpus_needed
from stemloop.errors import InputError
from stemloop.launchers.config import LaunchConfig
from stemloop.launchers.spec import starts_servers
from stemloop.model.config import BackendConfig
from stemloop.records import Json

GPUS_PER_NODE = 8


def fit(
    values: Json, job: LaunchConfig, starts_ray: bool, existing: bool = False
) -> tuple[Json, LaunchConfig, list[str]]:
    """The machines that were asked for win. If none were, the config says how many it needs.

    `existing` machines were not made for the job, and may lack GPUs.
    Returns a note for each change.
    """
    given = values.get("backend", {})
    backend = BackendConfig(**given)
    alone = _needs_one_node(job, backend, starts_servers(values) and not starts_ray)
    sized = _sized(job, backend, bool(alone))
    if sized.nodes > 1 and alone:
        raise InputError(f"{alone}, so the job needs --nodes 1")
    promised = not existing or job.ray_autoscale or "gpus" in job.model_fields_set
    changes = _placement(backend, sized, starts_ray and promised) | _ranks(
        values, sized, starts_ray
    )
    changes = {key: value for key, value in changes.items() if getattr(backend, key) != value}
    machines = f"{sized.nodes} x {sized.gpus} GPUs" if sized.gpus else f"{sized.nodes} x CPU"
    notes = [f"asking for {machines}, as the config needs"] if sized != job else []
    notes += [
        f"for {machines}, backend.{key} is {value!r}, not {getattr(backend, key)!r}"
        for key, value in changes.items()
    ]
    return values | ({"backend": given | changes} if changes else {}), sized, notes


def _sampler_gpus(job: LaunchConfig, backend: BackendConfig) -> int:
    """Those that the learner can't use."""
    return gpus_needed(backend, job.command in ("grpo", "loop")) - backend.workers


def _sized(job: LaunchConfig, backend: BackendConfig, one_node: bool) -> LaunchConfig:
    """`model_fields_set` goes on saying what the user asked for."""
    if "gpus" in job.model_fields_set:
        return job
    nodes, gpus = job.nodes, 0
    if backend.device != "cpu" and backend.kind != "remote":
        needed = backend.workers + _sampler_gpus(job, backend)
        if "nodes" not in job.model_fields_set and not one_node:
            nodes = math.ceil(needed / GPUS_PER_NODE)
        if (gpus := math.ceil(needed / nodes)) > 2 * GPUS_PER_NODE:
            raise InputError(f"the config needs {needed} GPUs, too many for {nodes} machines")
    return job.model_construct(job.model_fields_set, **dict(job) | {"nodes": nodes, "gpus": gpus})


def _needs_one_node(job: LaunchConfig, backend: BackendConfig, own_servers: bool) -> str | None:
    if job.command == "serve":
        return "a server is one process"
    if backend.kind == "remote":
        return "with backend.kind=remote the server does the work"
    if own_servers:
        return f"without Ray or backend.engine_urls, {backend.engine} starts beside the learner"
    return None


def _placement(backend: BackendConfig, job: LaunchConfig, waits: bool) -> Json:
    """A laptop's device, and the address of its Ray, mean nothing on the cluster.

    A job that `waits` for its GPUs names them: `auto` would take the CPUs until they have joined.
    """
    fitting = ["auto", "cpu"] if not job.gpus else ["cuda"] if waits else ["auto", "cuda"]
    return {"address": None} | ({} if backend.device in fitting else {"device": fitting[0]})


def _ranks(values: Json, job: LaunchConfig, starts_ray: bool) -> Json:
    given = values.get("backend", {})
    backend, total = BackendConfig(**given), job.nodes * max(job.gpus, 1)
    if job.command == "serve" or backend.kind == "remote" or (job.nodes, job.gpus) == (1, 0):
        return {}
    own_sampler = backend.engine == "stemloop" and job.command != "sft"
    if backend.kind == "ray" and job.nodes > 1 and not starts_ray:
        plain = {"kind": "local", "workers": total, "env_workers": 0, "colocate": False}
        return plain | ({"samplers": 1} if backend.engine == "stemloop" else {})
    if backend.kind == "local" and job.nodes > 1 and starts_ray and starts_servers(values):
        return {"kind": "ray"} | _ranks({"backend": given | {"kind": "ray"}}, job, True)
    if backend.kind == "local" and job.nodes > 1 and starts_ray:
        # As without Ray, every GPU both learns and samples.
        shared = {"samplers": total, "colocate": True} if own_sampler else {}
        return {"kind": "ray", "workers": total} | shared
    if backend.kind == "local" and not starts_servers(values):
        return {"workers": total}
    if not job.gpus:
        return {}
    spare = total - _sampler_gpus(job, backend)
    if spare < 1 and "colocate" not in given:
        return {"colocate": True, "workers": total}
    return {} if "workers" in given else {"workers": max(spare, 1)}
