"""The options of `grpo` and `sft`."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from stemloop.config import Float, Int, Location, Section
from stemloop.learner.config import AlgoConfig
from stemloop.model.config import JobConfig, LoraConfig
from stemloop.rollout.config import RolloutConfig
from stemloop.runs.trackers.config import TrackConfig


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


class TrainConfig(JobConfig):
    _default_lr: ClassVar[tuple[float, float]]  # with LoRA, and for full weights

    eval_data: Location | None = None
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
    dashboard: bool = False
    """Serve the dashboard beside the run."""
    lora: LoraConfig = LoraConfig()
    optim: OptimConfig = OptimConfig()
    track: TrackConfig = TrackConfig()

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
    teacher: Location | None = None
    """A model with the same tokenizer, whose log-probs on the samples are learned from."""
    algo: AlgoConfig = AlgoConfig()

    @model_validator(mode="after")
    def _stale_samples_are_corrected(self) -> Self:
        if self.max_staleness and self.algo.correction == "none":
            raise ValueError("max_staleness needs algo.correction, or the gradient is biased")
        if self.teacher and self.algo.objective == "gspo":
            raise ValueError("a teacher grades each token, but gspo has one ratio for a reply")
        return self


class SftConfig(TrainConfig):
    _default_lr = (3e-4, 2e-5)

    data: Location
    """Conversations: a file, or hf:NAME[,config=C][,split=S]."""
    epochs: Float = Field(default=1, gt=0, le=1e6)
    """Passes over the data, rounded up to whole batches."""
    steps: Int | None = Field(default=None, ge=1)
    """Batches to train on, in place of `epochs`."""
    batch_size: Int = Field(default=8, ge=1, le=65536)
    """Conversations in a batch."""
    turns: Literal["all", "last"] = "all"
    """Which of a row's assistant messages to learn."""
    min_feedback: Float | None = None
    """The lowest rating that is good: 0.5, unless a rating is above 1. Then it must be given."""
    min_scores: dict[str, Float] = {}
    """The lowest good value of other scores, by name."""
    max_episode_tokens: Int | None = Field(default=None, ge=2)
    """Longer conversations are dropped and counted. Default: the model's context."""
    tools: Location | None = None
    """A JSON file of tool schemas, for rows that have none."""
    env: str | None = None
    """An environment that gives its tools and system prompt to rows that have none."""
    env_args: dict[str, Any] = {}
    """Options of that environment."""
