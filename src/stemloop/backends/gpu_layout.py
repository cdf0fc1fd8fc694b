"""Divide GPUs between the learner and the samplers, and refuse layouts that can't work."""

from stemloop.errors import InputError
from stemloop.model.config import BackendConfig, ModelConfig
from stemloop.model.resolve import ModelSource
from stemloop.utils.files import read_json


def sampler_gpus(backend: BackendConfig, samples: bool) -> int:
    """Count the GPUs of the samplers that a run starts. With `colocate` they are the learner's."""
    separate = backend.kind == "ray" or backend.engine != "stemloop"
    starts = samples and separate and not backend.engine_urls
    return backend.samplers * backend.tensor_parallel if starts else 0


def gpus_needed(backend: BackendConfig, samples: bool) -> int:
    return backend.workers + (0 if backend.colocate else sampler_gpus(backend, samples))


def check_run_layout(
    source: ModelSource, options: ModelConfig, samples: bool, trains: bool, torchrun_ranks: int
) -> None:
    """Check a run that is starting against this machine, and against its model."""
    backend = options.backend
    if backend.env_workers and getattr(options, "agent", None):
        raise InputError("an agent runs in the driver: leave out backend.env_workers")
    if for_samplers := sampler_gpus(backend, samples):
        if ":" in backend.device:
            raise InputError(
                f"backend.device={backend.device} can't say which GPUs the samplers get: set "
                "backend.device=cuda, and choose with CUDA_VISIBLE_DEVICES"
            )
        # Without Ray, every server is started on this machine.
        starts_here = backend.kind == "local" and (torchrun_ranks or not trains)
        if starts_here and (gpus := count_gpus(backend)) and for_samplers > gpus:
            raise InputError(
                f"backend.samplers x backend.tensor_parallel is {for_samplers}, and this machine "
                f"has {gpus} GPUs: lower those, give backend.engine_urls, or set backend.kind=ray"
            )
        if torchrun_ranks and not backend.colocate:
            raise InputError(
                f"under torchrun every GPU is a learner's: give backend.engine_urls, set "
                f"backend.colocate=true, or let kind=ray start {backend.engine}"
            )
    if not trains:
        return
    backend = backend.model_copy(update={"workers": torchrun_ranks or backend.workers})
    model = read_json(source.root.folder / "config.json")
    model = model.get("text_config", model)
    if heads := model.get("num_attention_heads"):
        heads = heads, model.get("num_key_value_heads") or heads
    local = backend.kind == "local" and not torchrun_ranks and gpus_needed(backend, samples) > 1
    staleness = getattr(options, "max_staleness", 0)
    check_layout(backend, count_gpus(backend) if local else None, samples, staleness, heads)


def check_layout(
    backend: BackendConfig,
    gpus: int | None,
    samples: bool,
    max_staleness: int,
    heads: tuple[int, int] | None,
) -> None:
    """Raise InputError, with the fix, unless `backend.workers` ranks and the samplers can run.

    `gpus` is the number available, and `heads` the model's numbers of attention and key-value
    heads. Each is None if unknown. `samples` says whether the run samples at all.
    """
    if backend.kind == "remote":
        return
    if samples:
        _check_samplers(backend, max_staleness, heads)
    if gpus is None or (needed := gpus_needed(backend, samples)) <= gpus:
        return
    taken, width = needed - backend.workers, backend.tensor_parallel
    if not taken:
        raise InputError(
            f"backend.workers={backend.workers} needs a GPU for each, and there are {gpus}: "
            f"set backend.workers={max(gpus, 1)}, or add GPUs"
        )
    if taken < gpus:
        raise InputError(
            f"{backend.workers} learner ranks and the samplers' {taken} GPUs make {needed}, and "
            f"there are {gpus}: set backend.workers={gpus - taken}, or add GPUs"
        )
    fewer = min((gpus - backend.workers) // width, backend.samplers)
    fixes = [f"backend.samplers={fewer}"] if fewer > 0 else []
    if taken <= gpus and not (max_staleness and backend.engine != "stemloop"):
        fixes.append(f"backend.colocate=true with backend.workers={gpus}")
    raise InputError(
        f"no GPU is left for the learner: backend.samplers x backend.tensor_parallel is {taken}, "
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
    """Return the config with the `workers` that a job on `nodes` machines of `gpus` will have.

    Refuses a layout that does not fit the single machines. `check_layout` checks their total.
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
        if 0 < taken <= nodes * gpus and backend.samplers > (limit := nodes * (gpus // size)):
            raise InputError(
                f"{nodes} machines of {gpus} GPUs have room for {limit} samplers of {size} GPUs: "
                f"set backend.samplers={limit}"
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
