"""Which GPUs go to the learner and which to the samplers, and the layouts that can't work."""

from stemloop.errors import InputError
from stemloop.model.config import BackendConfig


def sampler_gpus(backend: BackendConfig, samples: bool) -> int:
    """The GPUs under the replicas that a run starts. With `colocate` they are the learner's."""
    apart = backend.kind == "ray" or backend.engine != "stemloop"
    starts = samples and apart and not backend.engine_urls
    return backend.samplers * backend.tensor_parallel if starts else 0


def gpus_needed(backend: BackendConfig, samples: bool) -> int:
    return backend.workers + (0 if backend.colocate else sampler_gpus(backend, samples))


def check_layout(
    backend: BackendConfig,
    gpus: int | None,
    samples: bool,
    max_staleness: int,
    heads: tuple[int, int] | None,
) -> None:
    """Raise InputError, with the fix, unless `backend.workers` ranks and the samplers can run.

    `gpus` counts all that are at hand, and `heads` the model's attention and key-value heads.
    Either is None where it is unknown.
    """
    if backend.kind == "remote":
        return
    if samples:
        _check_samplers(backend, max_staleness, heads)
    if gpus is None or (needed := gpus_needed(backend, samples)) <= gpus:
        return
    own, each = needed - backend.workers, backend.tensor_parallel
    if not own:
        raise InputError(
            f"backend.workers={backend.workers} needs a GPU for each, and there are {gpus}: "
            f"set backend.workers={max(gpus, 1)}, or add GPUs"
        )
    if own < gpus:
        raise InputError(
            f"{backend.workers} learner ranks and the samplers' {own} GPUs make {needed}, and "
            f"there are {gpus}: set backend.workers={gpus - own}, or add GPUs"
        )
    fewer = min((gpus - backend.workers) // each, backend.samplers)
    fixes = [f"backend.samplers={fewer}"] if fewer > 0 else []
    if own <= gpus and not (max_staleness and backend.engine != "stemloop"):
        fixes.append(f"backend.colocate=true with backend.workers={gpus}")
    raise InputError(
        f"no GPU is left for the learner: backend.samplers x backend.tensor_parallel is {own}, "
        f"and there are {gpus}. "
        + (f"Set {' or '.join(fixes)}" if fixes else f"Lower those, or use {needed} GPUs")
    )


def _check_samplers(
    backend: BackendConfig, max_staleness: int, heads: tuple[int, int] | None
) -> None:
    engine, size = backend.engine, backend.tensor_parallel
    if engine == "stemloop" and size > 1:
        raise InputError(
            "the built-in sampler runs on one GPU: set backend.tensor_parallel=1, "
            "or backend.engine=vllm or sglang"
        )
    if engine != "stemloop" and backend.colocate and max_staleness:
        raise InputError(
            f"with backend.colocate, {engine} sleeps while the learner runs, so it can't sample "
            "ahead: set max_staleness=0, or backend.colocate=false"
        )
    taken = sampler_gpus(backend, True)
    if taken and heads and not _divides(size, *heads):
        valid = [str(n) for n in range(1, 17) if _divides(n, *heads)]
        raise InputError(
            f"backend.tensor_parallel={size} does not divide the model's {heads[0]} attention "
            f"heads and {heads[1]} key-value heads: use one of {', '.join(valid)}"
        )
    if backend.colocate and taken > backend.workers:
        fewer = backend.workers // size
        fix = f"backend.samplers={fewer}" if fewer else "backend.colocate=false"
        raise InputError(
            f"with backend.colocate the samplers need {taken} of the learner's GPUs, and it has "
            f"{backend.workers}: set {fix}, or backend.workers={taken}"
        )


def _divides(size: int, heads: int, kv_heads: int) -> bool:
    """Both engines split the heads evenly, and copy key-value heads when there are too few."""
    return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)


def fit_to_nodes(backend: BackendConfig, nodes: int, gpus: int, samples: bool) -> BackendConfig:
    """The backend as a job on `nodes` machines of `gpus` runs it, with `workers` as it will be.

    Refuses what does not fit the machines one by one; `check` looks at their sum.
    """
    if backend.kind == "remote":
        return backend
    taken, size = sampler_gpus(backend, samples), backend.tensor_parallel
    if taken and gpus and size > gpus:
        raise InputError(
            f"a sampler's {size} GPUs must be on one machine, and each has {gpus}: "
            f"lower backend.tensor_parallel, or set job.gpus={size}"
        )
    if backend.kind == "ray":
        if 0 < taken <= nodes * gpus and backend.samplers > (most := nodes * (gpus // size)):
            raise InputError(
                f"{nodes} machines of {gpus} GPUs have room for {most} samplers of {size} GPUs: "
                f"set backend.samplers={most}"
            )
        return backend
    if taken and nodes > 1 and (not backend.colocate or taken > gpus):
        raise InputError(
            f"{backend.engine} is started on several machines only by Ray: set backend.kind=ray, "
            "or give backend.engine_urls"
        )
    if (taken and not backend.colocate) or (nodes == 1 and not gpus):
        return backend
    ranks = nodes * max(gpus, 1)
    if backend.workers > ranks:
        raise InputError(
            f"backend.workers is {backend.workers}, but the job starts {ranks} "
            "(job.nodes x job.gpus): raise those, or leave backend.workers out"
        )
    return backend.model_copy(update={"workers": ranks})


def count_gpus(config: BackendConfig) -> int | None:
    import torch

    return None if config.device in ("cpu", "mps") else torch.cuda.device_count() or None
