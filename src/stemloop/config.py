"""Every option, with its default. docs/options.md is generated from this file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from stemloop.errors import InputError, unknown


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Int = Annotated[int, BeforeValidator(_not_bool)]
Float = Annotated[float, BeforeValidator(_not_bool)]
Place = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v), Field(min_length=1)
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class LoraConfig(Section):
    rank: Int = Field(default=16, ge=0, le=1024)
    """Rank of the adapter. 0 trains the full weights."""
    alpha: Float = Field(default=32, gt=0)
    """The update is scaled by alpha / rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Layers to adapt, such as [q_proj, v_proj]. Default: all linear layers but the output."""


class OptimConfig(Section):
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate moves after warm-up. The last two fall to 0 over `steps`."""
    warmup_steps: Int = Field(default=0, ge=0)
    """Steps over which the learning rate rises to `lr`."""
    beta1: Float = Field(default=0.9, ge=0, lt=1)
    """AdamW's first-moment decay."""
    beta2: Float = Field(default=0.999, ge=0, lt=1)
    """AdamW's second-moment decay."""
    eps: Float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: Float = Field(default=0.0, ge=0)
    """AdamW's weight decay."""
    grad_clip: Float = Field(default=1.0, gt=0)
    """Largest gradient norm that is applied."""


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "grpo": {"average": "reply", "clip_high": 0.2},
    "dr_grpo": {"scale": "none", "average": "constant", "clip_high": 0.2},
    "dapo": {"refill": 3, "mask_truncated": True, "overlong_share": 0.2},
    "gspo": {"objective": "gspo", "average": "reply", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"objective": "cispo", "clip_high": 4.0},
    "rloo": {"baseline": "others", "scale": "none", "average": "none", "clip_high": 0.2},
}


class AlgoConfig(Section):
    preset: Literal["default", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"] = "default"
    """A named set of the values below. Values that you give win."""
    baseline: Literal["group", "others"] = "group"
    """Subtract the mean reward of the whole group, or of its other replies."""
    scale: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the standard deviation of the group's or the batch's rewards."""
    objective: Literal["ppo", "gspo", "cispo"] = "ppo"
    """Clip a ratio per token, clip one per reply, or cap it and keep the gradient."""
    average: Literal["token", "reply", "constant", "none"] = "token"
    """Divide a reply's token sum by the step's mean length, its own, `max_new_tokens`, or 1."""
    clip_low: Float = Field(default=0.2, ge=0, le=1)
    """The ratio is clipped below at 1 - clip_low."""
    clip_high: Float = Field(default=0.28, ge=0)
    """The ratio is clipped above at 1 + clip_high."""
    updates: Int = Field(default=1, ge=1)
    """Optimizer updates on each batch. Clipping acts from the second on."""
    kl: Float = Field(default=0.0, ge=0)
    """Weight of the KL penalty towards the policy that the run started from."""
    entropy: Float = Field(default=0.0, ge=0)
    """Weight of the entropy bonus."""
    correction: Literal["truncate", "mask", "none"] = "truncate"
    """Weigh each token by learner / sampler probability: capped, zeroed outside a band, or not."""
    correction_cap: Float = Field(default=2.0, gt=1)
    """That cap. The band runs from 1 / cap to cap."""
    refill: Int = Field(default=0, ge=0)
    """Extra rounds of sampling per step, to replace groups whose rewards are all equal."""
    mask_truncated: bool = False
    """Don't train on replies that were cut off at `max_new_tokens`."""
    overlong_share: Float = Field(default=0.0, ge=0, le=1)
    """Over this last share of `max_new_tokens`, a length penalty grows from 0 to -1."""

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {**PRESETS.get(str(given.get("preset")), {}), **given}


class BackendConfig(Section):
    kind: Literal["local"] = "local"
    """Where the model runs."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """cpu, cuda, cuda:N or mps. auto takes CUDA, then MPS, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Type to compute in. auto is bfloat16 on a CUDA device that has it, else float32."""
    prefix_tree: bool = True
    """Compute shared prefixes once. false selects the plain pass."""
    token_budget: Int | None = Field(default=None, ge=1)
    """Tokens per forward pass, which bounds training memory. Default: 4096 on CUDA, else 512."""
    cache_tokens: Int | None = Field(default=None, ge=1)
    """Tokens that the sampler caches at once. Default: an eighth of a CUDA device, else 1 GB."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass: slower, in far less memory."""


class EnvConfig(Section):
    env: str | None = None
    """mcq, toolcall, math, triage, retail or file.py:name. Optional if `rewards` names files."""
    env_args: dict[str, Any] = {}
    """Options of the environment; `--env-arg key=value` on the command line."""
    rewards: dict[str, Float] = {}
    """Weights by name for the environment's rewards. A key file.py:name adds a reward."""
    reward_timeout: Float = Field(default=60, gt=0, le=86400)
    """Seconds that a reward may take on one reply."""
    reward_workers: Int = Field(default=0, ge=0, le=256)
    """Threads for plain reward functions. 0 calls them in turn, in the calling thread."""
    max_turns: Int | None = Field(default=None, ge=1, le=10000)
    """Most messages from the model in an episode. Default: the environment's own (10)."""
    tool_timeout: Float = Field(default=60, gt=0, le=86400)
    """Seconds that one call of a tool, or of `reset`, `step` or `score`, may take."""
    episode_timeout: Float | None = Field(default=None, gt=0)
    """Seconds in an episode's tools and methods, all told, after which it gets no more turns."""
    max_episodes: Int = Field(default=512, ge=1, le=16384)
    """Most episodes under way at once. Each has a thread for its tools."""
    data: Place | None = None
    """Tasks: a file, or hf:NAME[,config=C][,split=S]. Optional if the environment generates."""


class ScoreConfig(EnvConfig):
    out: Place
    """The file to write."""
    against: str | None = None
    """Another environment, to show what changes from its grades. Default: `env` itself."""
    against_args: dict[str, Any] = {}
    """Its options; `--against-arg key=value`."""


class ModelOptions(Section):
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as {enable_thinking: false}."""
    seed: Int = Field(default=0, ge=0, lt=2**63)
    """Fixes task order, samples and the adapter's first values."""
    backend: BackendConfig = BackendConfig()


class JobConfig(ModelOptions):
    model: Place
    """A hub id, or a model, adapter, checkpoint or run folder."""
    out: Place
    """The folder to write."""


class RolloutConfig(ModelOptions, EnvConfig):
    max_new_tokens: Int | None = Field(default=None, ge=1)
    """Longest reply, per turn. Default: 256; 512 for math, 32 for triage, 1536 for retail."""
    max_prompt_tokens: Int | None = Field(default=None, ge=1)
    """Longer prompts are dropped and counted. Default: what `max_episode_tokens` leaves."""
    max_episode_tokens: Int | None = Field(default=None, ge=2)
    """Longest conversation, prompt and tool results included. Default: the model's context."""


class EvalConfig(RolloutConfig, JobConfig):
    limit: Int | None = Field(default=None, ge=1)
    """Evaluate only the first N tasks."""
    temperature: Float = Field(default=0.0, ge=0)
    """Sampling temperature. 0 is greedy."""


class AuditConfig(RolloutConfig):
    eval_data: Place | None = None
    """Held-out tasks, to check for overlap with `data`."""
    limit: Int | None = Field(default=None, ge=1)
    """Audit only the first N tasks."""
    out: Place | None = None
    """A file for the result, as JSON."""
    model: Place | None = None
    """A model to sample groups from, to see whether it is ready for RL."""
    group_size: Int = Field(default=8, ge=2, le=4096)
    """Its episodes for each task."""
    temperature: Float = Field(default=1.0, ge=0.01)
    """Its sampling temperature."""


class TrainConfig(JobConfig):
    _default_lr: ClassVar[tuple[float, float]]  # with LoRA, and for full weights

    eval_data: Place | None = None
    """Held-out data, evaluated at the start, every `eval_every` steps and at the end."""
    holdout: Float = Field(default=0.0, ge=0, lt=1)
    """Instead of `eval_data`: the share of `data` to hold out, by whole conversations."""
    eval_limit: Int | None = Field(default=None, ge=1)
    """Evaluate only the first N held-out tasks."""
    lr: Float | None = Field(default=None, ge=0)
    """Peak learning rate. Default: 5e-5 (grpo) or 3e-4 (sft) with LoRA; else 2e-6 or 2e-5."""
    eval_every: Int = Field(default=15, ge=0)
    """Steps between evaluations. 0: only at the start and the end."""
    save_every: Int = Field(default=5, ge=0)
    """Steps between checkpoints. 0: only at the end, at a new best, and when interrupted."""
    keep_checkpoints: Int = Field(default=2, ge=1)
    """How many of the latest checkpoints stay. The best one stays too."""
    lora: LoraConfig = LoraConfig()
    optim: OptimConfig = OptimConfig()

    @model_validator(mode="after")
    def _one_source_of_held_out_tasks(self) -> Self:
        if self.holdout and self.eval_data:
            raise ValueError("give eval_data or holdout, not both")
        return self

    @property
    def peak_lr(self) -> float:
        return self._default_lr[not self.lora.rank] if self.lr is None else self.lr


class GrpoConfig(TrainConfig, RolloutConfig):
    _default_lr = (5e-5, 2e-6)

    steps: Int = Field(default=30, ge=1)
    """Batches to train on. Repeat the command with a larger number to extend a run."""
    prompts_per_step: Int = Field(default=8, ge=1, le=65536)
    """Tasks in a batch."""
    group_size: Int = Field(default=8, ge=2, le=4096)
    """Episodes sampled for each task."""
    temperature: Float = Field(default=1.0, ge=0.01)
    """Sampling temperature. The learner uses the same."""
    max_staleness: Int = Field(default=0, ge=0, le=64)
    """Steps that sampling may run ahead of training. 0 is synchronous."""
    algo: AlgoConfig = AlgoConfig()

    @model_validator(mode="after")
    def _stale_samples_are_corrected(self) -> Self:
        if self.max_staleness and self.algo.correction == "none":
            raise ValueError("max_staleness needs algo.correction, or the gradient is biased")
        return self


class SftConfig(TrainConfig):
    _default_lr = (3e-4, 2e-5)

    data: Place
    """Conversations: a file, or hf:NAME[,config=C][,split=S]."""
    epochs: Float = Field(default=1, gt=0, le=1e6)
    """Passes over the data, rounded up to whole batches."""
    steps: Int | None = Field(default=None, ge=1)
    """Batches to train on, in place of `epochs`."""
    batch_size: Int = Field(default=8, ge=1, le=65536)
    """Conversations in a batch."""
    turns: Literal["all", "last"] = "all"
    """Which of a row's assistant messages to learn."""
    max_episode_tokens: Int | None = Field(default=None, ge=2)
    """Longer conversations are dropped and counted. Default: the model's context."""
    tools: Place | None = None
    """A JSON file of tool schemas, for rows that have none."""
    env: str | None = None
    """An environment that gives its tools and system prompt to rows that have none."""
    env_args: dict[str, Any] = {}
    """Options of that environment."""


TRL_NAMES = {
    "model_name_or_path": "model",
    "output_dir": "out",
    "seed": "seed",
    "max_completion_length": "max_new_tokens",
    "max_prompt_length": "max_prompt_tokens",
    "learning_rate": "lr",
    "temperature": "temperature",
    "save_total_limit": "keep_checkpoints",
    "chat_template_kwargs": "template_args",
    "adam_beta1": "optim.beta1",
    "adam_beta2": "optim.beta2",
    "adam_epsilon": "optim.eps",
    "weight_decay": "optim.weight_decay",
    "max_grad_norm": "optim.grad_clip",
    "beta": "algo.kl",
    "entropy_coef": "algo.entropy",
    "mask_truncated_completions": "algo.mask_truncated",
    "gradient_checkpointing": "backend.gradient_checkpointing",
    "max_steps": "steps",
    "num_generations": "group_size",
    "num_iterations": "algo.updates",
    "lora_r": "lora.rank",
    "lora_alpha": "lora.alpha",
}

C = TypeVar("C", bound=Section)


def keys_of(kind: type[BaseModel]) -> list[str]:
    """All dotted keys, sections included."""
    keys = list(kind.model_fields)
    for name, field in kind.model_fields.items():
        if isinstance(field.default, Section):
            keys += [f"{name}.{key}" for key in keys_of(type(field.default))]
    return keys


def _rank(error: Any) -> tuple[bool, bool]:
    """A misspelt key explains a missing one, and one of TRL's explains a whole foreign file."""
    return error["type"] != "extra_forbidden", TRL_NAMES.keys().isdisjoint(error["loc"])


def validate(kind: type[C], values: Mapping[str, Any], origins: Mapping[str, str]) -> C:
    """Build a config. `origins` gives the file and line of a dotted key, for the message."""
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        error = min(failure.errors(), key=_rank)
    key = ".".join(map(str, error["loc"]))
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "extra_forbidden" and key in ("top_p", "top_k"):
        message = f"{key} is not offered: a cut distribution would bias the gradient"
    elif error["type"] == "extra_forbidden" and key in keys_of(GrpoConfig):
        message = f"{key} is an option of grpo, not of this command"
    elif error["type"] == "extra_forbidden":
        moved = [known for known in keys_of(kind) if known.endswith(f".{key}")]
        if (ours := TRL_NAMES.get(key, key)) != key:
            message = f"{key!r} is TRL's name; did you mean {ours!r}? See stemloop convert --help"
        elif moved:
            message = f"unknown option {key!r}; did you mean {moved[0]!r}?"
        else:
            message = unknown("option", key, keys_of(kind))
    elif error["type"] == "missing":
        message = f"{key} is required: pass --{key.replace('_', '-')}, or put it in the config"
    elif error["type"] == "model_type":
        message = f"{key} is a section, which holds keys; got {error['input']!r:.60}"
    else:
        message = f"{key}: {cause}; got {error['input']!r:.60}" if key else cause
    raise InputError(f"{origins[key]}: {message}" if key in origins else message)
