"""Backends of several processes, and the choice among all backends."""

from stemloop.backends import gpu_layout as layout
from stemloop.backends.base import Backend
from stemloop.backends.engines.backend import EngineBackend
from stemloop.backends.fsdp.backend import FsdpBackend, join_torchrun
from stemloop.backends.fsdp.rpc import Team
from stemloop.backends.gpu_layout import count_gpus
from stemloop.backends.local import LocalBackend
from stemloop.backends.ray.backend import RayBackend, RayEngineBackend
from stemloop.backends.remote import RemoteBackend
from stemloop.errors import InputError
from stemloop.model.config import LoraConfig, ModelOptions
from stemloop.model.resolve import ModelSource
from stemloop.rollout.config import RolloutConfig
from stemloop.utils.files import read_json


def _check_layout(
    source: ModelSource, options: ModelOptions, trains: bool, team: Team | None
) -> None:
    config, samples = options.backend, isinstance(options, RolloutConfig)
    if config.env_workers and getattr(options, "agent", None):
        raise InputError("an agent runs in the driver: leave out backend.env_workers")
    taken = layout.sampler_gpus(config, samples)
    if taken and ":" in config.device:
        raise InputError(
            f"backend.device={config.device} can't say which GPUs the samplers get: set "
            "backend.device=cuda, and choose with CUDA_VISIBLE_DEVICES"
        )
    # Without Ray, every server is started on this machine.
    if (
        taken
        and config.kind == "local"
        and (team or not trains)
        and taken > (count_gpus(config) or taken)
    ):
        raise InputError(
            f"backend.samplers x backend.tensor_parallel is {taken}, and this machine has "
            f"{count_gpus(config)} GPUs: lower those, give backend.engine_urls, "
            "or set backend.kind=ray"
        )
    if team:
        if taken and not config.colocate:
            raise InputError(
                f"under torchrun every GPU is a learner's: give backend.engine_urls, set "
                f"backend.colocate=true, or let kind=ray start {config.engine}"
            )
        config = config.model_copy(update={"workers": team.size})
    if not trains:
        return
    settings = read_json(source.root.folder / "config.json")
    settings = settings.get("text_config", settings)
    heads = settings.get("num_attention_heads")
    here = config.kind == "local" and not team and layout.gpus_needed(config, samples) > 1
    layout.check_layout(
        config,
        count_gpus(config) if here else None,
        samples,
        getattr(options, "max_staleness", 0),
        heads and (heads, settings.get("num_key_value_heads") or heads),
    )


def create_backend(source: ModelSource, options: ModelOptions, lora: LoraConfig | None) -> Backend:
    config = options.backend
    if config.kind == "remote":
        return RemoteBackend(source, options, lora)
    team = join_torchrun(config) if lora else None
    _check_layout(source, options, lora is not None, team)
    sharded = lora and (team or config.workers > 1 or config.cpu_offload)
    backend = (RayBackend if config.kind == "ray" else FsdpBackend if sharded else LocalBackend)(
        source, options, lora
    )
    served = config.engine != "stemloop" and isinstance(options, RolloutConfig)
    if not served:
        return backend
    return RayEngineBackend(backend) if isinstance(backend, RayBackend) else EngineBackend(backend)
