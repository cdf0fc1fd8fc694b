"""Where and how the model runs."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from stemloop.config import Float, Int, Location, Section
from stemloop.model.engine_config import EngineOptions

# For a Ray head. Without the second, it reports that usage statistics are off.
UNREPORTED = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}


class BackendConfig(EngineOptions):
    kind: Literal["local", "ray", "remote"] = "local"
    """Where the model runs. With remote, the server's own settings replace those below."""
    url: str | None = None
    """For remote: the address of `stemloop serve --train`. Its key is $STEMLOOP_API_KEY."""
    address: str | None = None
    """For ray: the cluster, as HOST:PORT or auto. Default: $RAY_ADDRESS, else a new local one."""
    workers: Int = Field(default=1, ge=1, le=4096)
    """Learner ranks, with a GPU each, that share the model by FSDP2. torchrun's count wins."""
    samplers: Int = Field(default=1, ge=1, le=4096)
    """Sampler replicas: Ray actors, or servers that are started for the run."""
    colocate: bool = False
    """Those replicas share the learner's GPUs. Otherwise they need their own."""
    env_workers: Int = Field(default=0, ge=0, le=4096)
    """For ray: actors that run tools and rewards. 0 runs them in the driver."""
    max_restarts: Int = Field(default=3, ge=0)
    """How often a run goes back to its last checkpoint after losing a learner rank."""
    timeout: Float = Field(default=600, gt=0, le=86400)
    """Seconds to wait for a cluster's resources, or for another rank within an update."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """cpu, cuda, cuda:N or mps. auto takes CUDA, then MPS, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Type to compute in. auto is bfloat16 on a CUDA device that has it, else float32."""
    quantize: Literal["none", "4bit"] = "none"
    """Hold a LoRA run's frozen layers in 4 bits (NF4). Needs the `quant` extra."""
    prefix_tree: bool = True
    """Compute shared prefixes once. false selects the plain pass."""
    gpu_kernels: bool = False
    """On CUDA, use FlexAttention for the tree and CUDA graphs for decoding."""
    token_budget: Int | None = Field(default=None, ge=1)
    """Tokens per forward pass, which bounds training memory. Default: 4096 on CUDA, else 512."""
    cache_tokens: Int | None = Field(default=None, ge=1)
    """Tokens that the sampler caches at once. Default: an eighth of a CUDA device, else 1 GB."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass: slower, in far less memory."""
    cpu_offload: bool = False
    """Keep the learner's weights and optimizer in host memory, and bring each layer as needed."""

    @property
    def precision(self) -> str:
        """What, besides the weights, decides the model's answers."""
        return self.dtype if self.quantize == "none" else self.quantize

    @model_validator(mode="after")
    def _each_option_has_its_kind(self) -> Self:
        if (self.kind == "remote") != bool(self.url):
            raise ValueError("kind=remote and url go together")
        if self.kind != "ray" and (self.address or self.env_workers):
            raise ValueError("address and env_workers need kind=ray")
        if self.kind == "remote" and (self.workers > 1 or self.engine != "stemloop"):
            raise ValueError("with kind=remote the server does the work: leave out workers, engine")
        if self.kind == "local" and self.engine == "stemloop" and self.samplers > 1:
            raise ValueError("samplers needs kind=ray or an engine; here, every rank samples")
        if self.quantize != "none" and (self.cpu_offload or self.engine != "stemloop"):
            raise ValueError("quantize goes with neither cpu_offload nor another engine")
        return self


class ModelOptions(Section):
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as {enable_thinking: false}."""
    seed: Int = Field(default=0, ge=0, lt=2**63)
    """Fixes task order, samples and the adapter's first values."""
    registry: Location | None = None
    """The registry's folder. Default: $STEMLOOP_REGISTRY, else runs/registry."""
    backend: BackendConfig = BackendConfig()


class JobConfig(ModelOptions):
    model: Location
    """A hub id; a model, adapter, checkpoint or run folder; or a registry name, as support@prod."""
    out: Location
    """The folder to write."""


class LoraConfig(Section):
    rank: Int = Field(default=16, ge=0, le=1024)
    """Rank of the adapter. 0 trains the full weights."""
    alpha: Float = Field(default=32, gt=0)
    """The update is scaled by alpha / rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Layers to adapt, such as [q_proj, v_proj]. Default: all linear layers but the output."""
