"""Choose the backend that a run's options ask for."""

from stemloop.backends.base import Backend
from stemloop.backends.engines.backend import EngineBackend
from stemloop.backends.fsdp.backend import FsdpBackend, join_torchrun
from stemloop.backends.gpu_layout import check_run_layout, count_gpus
from stemloop.backends.local import LocalBackend
from stemloop.backends.ray.backend import RayBackend, RayEngineBackend
from stemloop.backends.ray.cluster import connect_to_ray
from stemloop.backends.remote import RemoteBackend
from stemloop.model.config import BackendConfig, LoraConfig, ModelConfig
from stemloop.model.resolve import ModelSource
from stemloop.rollout.config import RolloutConfig


def create_backend(source: ModelSource, options: ModelConfig, lora: LoraConfig | None) -> Backend:
    """`lora` is None for a model that is only sampled from."""
    config, samples = options.backend, isinstance(options, RolloutConfig)
    if config.kind == "remote":
        return RemoteBackend(source, options, lora)
    torchrun = join_torchrun(config) if lora else None
    check_run_layout(source, options, samples, lora is not None, torchrun.size if torchrun else 0)
    uses_engine = samples and config.engine != "stemloop"
    if config.kind == "ray":
        on_ray = RayBackend(source, options, lora)
        return RayEngineBackend(on_ray) if uses_engine else on_ray
    sharded = lora and (torchrun or config.workers > 1 or config.cpu_offload)
    backend = (FsdpBackend if sharded else LocalBackend)(source, options, lora)
    return EngineBackend(backend) if uses_engine else backend


def uses_gpus(config: BackendConfig) -> bool:
    if config.device != "auto":
        return config.device.startswith("cuda")
    if config.kind != "ray":
        return bool(count_gpus(config))
    with connect_to_ray(config.address):
        import ray

        return "GPU" in ray.cluster_resources()
