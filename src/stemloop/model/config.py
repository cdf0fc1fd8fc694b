"""The options that say where and how a model runs, and the `lora` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from stemloop.config import Float, Int, Location, Section

# Without the second variable, a Ray head would still report that usage statistics are off.
RAY_TELEMETRY_OFF = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
KEY_VARIABLE = "STEMLOOP_ENGINE_KEY"
_RESERVED_FLAGS = ("--host", "--port", "--api-key", "--admin-api-key")


class EngineConfig(Section):
    """The options of the `backend` section that concern vLLM and SGLang."""

    engine: Literal["stemloop", "vllm", "sglang"] = "stemloop"
    """The inference engine that samples rollouts."""
    engine_urls: list[str] = []
    """URLs of running engine servers (key: $STEMLOOP_ENGINE_KEY). Default: start new ones."""
    engine_python: Location | None = None
    """The Python executable of the environment in which vLLM or SGLang is installed."""
    engine_args: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = []
    """Extra command-line arguments for each engine server that Stemloop starts."""
    engine_memory: Float = Field(default=0.85, gt=0, lt=1)
    """The fraction of GPU memory for each engine server that Stemloop starts."""
    tensor_parallel: Int = Field(default=1, ge=1)
    """The number of GPUs for each engine server that Stemloop starts."""
    engine_tolerance: Float = Field(default=0.1, gt=0)
    """The largest mean difference allowed between an engine's log-probs and the learner's."""

    @field_validator("engine_urls")
    @classmethod
    def _check_urls(cls, urls: list[str]) -> list[str]:
        if any("@" in url for url in urls):
            raise ValueError(f"the key goes in ${KEY_VARIABLE}, not in an address")
        address = r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?"
        if not all(re.fullmatch(address, url) for url in urls):
            raise ValueError("each should look like http://HOST:PORT")
        if len(set(urls)) < len(urls):
            raise ValueError("a server is named twice")
        return urls

    @field_validator("engine_args")
    @classmethod
    def _check_flags(cls, arguments: list[str]) -> list[str]:
        for argument in arguments:
            if (flag := argument.partition("=")[0].replace("_", "-")) in _RESERVED_FLAGS:
                raise ValueError(f"leave out {flag}: each server gets its own address and key")
        return arguments

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        started = self.engine_python or self.engine_args
        if self.engine == "stemloop" and (started or self.engine_urls):
            raise ValueError("engine_urls, _python and _args need engine=vllm or sglang")
        if started and self.engine_urls:
            raise ValueError("with engine_urls, leave out engine_python and engine_args")
        return self


class BackendConfig(EngineConfig):
    kind: Literal["local", "ray", "remote"] = "local"
    """Where the model runs. With remote, the server's own backend settings apply."""
    url: str | None = None
    """For kind=remote: the URL of `stemloop serve --train`. Its key is $STEMLOOP_API_KEY."""
    address: str | None = None
    """The Ray cluster, as HOST:PORT or auto. Default: $RAY_ADDRESS, else a new local one."""
    workers: Int = Field(default=1, ge=1, le=4096)
    """The number of FSDP2 learner ranks, one per GPU. Under torchrun, its world size is used."""
    samplers: Int = Field(default=1, ge=1, le=4096)
    """The number of sampler replicas: Ray actors, or engine servers that Stemloop starts."""
    colocate: bool = False
    """Run the sampler replicas on the learner's GPUs. Otherwise they need their own."""
    env_workers: Int = Field(default=0, ge=0, le=4096)
    """The number of Ray actors that run tools and rewards. 0 runs them in the driver."""
    max_restarts: Int = Field(default=3, ge=0)
    """How many times a run may restart from its last checkpoint after losing a learner rank."""
    timeout: Float = Field(default=600, gt=0, le=86400)
    """Seconds to wait for a cluster's resources, or for another rank within an update."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """cpu, cuda, cuda:N or mps. auto takes CUDA, then MPS, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype to compute in.

    auto is bfloat16 on a GPU that has it. On a CPU that has it, the model must also be stored in
    bfloat16, share prefixes and not be quantised.
    """
    quantize: Literal["none", "4bit"] = "none"
    """Keep a LoRA run's frozen layers in 4-bit NF4 (QLoRA). Needs the `quant` extra."""
    prefix_tree: bool = True
    """Compute shared prefixes once. With false, every sequence is computed in full."""
    gpu_kernels: bool = True
    """On CUDA, run compiled kernels and CUDA graphs. With false, start sooner but run slower."""
    token_budget: Int | None = Field(default=None, ge=1)
    """Most tokens in a forward pass; fewer if memory is short. Default: 4096 on CUDA, else 1024."""
    cache_tokens: Int | None = Field(default=None, ge=1)
    """Most tokens in the KV cache. Default: 60% of a GPU's free memory, or 25% of a CPU's."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass. Default: only where memory is too short."""
    cpu_offload: bool = False
    """Keep the learner's weights and optimizer in CPU memory, and load each layer when needed."""

    @property
    def precision(self) -> str:
        """The dtype or quantisation. Like the weights, it affects the model's replies."""
        return self.dtype if self.quantize == "none" else self.quantize

    def tokens_per_pass(self, on_cuda: bool) -> int:
        return self.token_budget or (4096 if on_cuda else 1024)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.kind == "remote") != bool(self.url):
            raise ValueError("kind=remote and url go together")
        if self.kind != "ray" and (self.address or self.env_workers):
            raise ValueError("address and env_workers need kind=ray")
        if self.kind == "remote" and (self.workers > 1 or self.engine != "stemloop"):
            raise ValueError("with kind=remote the server does the work: leave out workers, engine")
        if self.kind == "local" and self.engine == "stemloop" and self.samplers > 1:
            raise ValueError("samplers needs kind=ray or an engine; otherwise every rank samples")
        if self.quantize != "none" and (self.cpu_offload or self.engine != "stemloop"):
            raise ValueError("quantize can't be combined with cpu_offload, vllm or sglang")
        return self


class ModelConfig(Section):
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as {enable_thinking: false}."""
    seed: Int = Field(default=0, ge=0, lt=2**63)
    """The random seed for task order, sampling and the adapter's initial weights."""
    registry: Location | None = None
    """The model registry's folder. Default: $STEMLOOP_REGISTRY, else runs/registry."""
    backend: BackendConfig = BackendConfig()


class JobConfig(ModelConfig):
    model: Location
    """A hub id; a model, adapter, checkpoint or run folder; or a registry name, as support@prod."""
    out: Location
    """The output folder."""


class LoraConfig(Section):
    rank: Int = Field(default=16, ge=0, le=1024)
    """The rank of the LoRA adapter. 0 trains the full weights."""
    alpha: Float = Field(default=32, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Layers to adapt, such as [q_proj, v_proj]. `experts` means a mixture's routed experts.

    Default: the language model's linear layers and experts, but not its LM head or routers.
    """
