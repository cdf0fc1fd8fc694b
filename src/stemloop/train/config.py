"""The options of `grpo` and `sft`."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from stemloop.config import Float, Int, Location, Section
from stemloop.learner.config import AlgoConfig
from stemloop.model.config import JobConfig, LoraConfig
from stemloop.rollout.config import RolloutConfig
from stemloop.runs.trackers.config import TrackConfig


class OptimConfig(Section):
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning-rate schedule after warm-up. linear and cosine fall to 0 over `steps`."""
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
    """Gradients are clipped to this norm."""


class TrainConfig(JobConfig):
    _default_lr: ClassVar[tuple[float, float]]  # with LoRA, and for full weights

    eval_data: Location | None = None
    """Held-out data, evaluated at the start, every `eval_every` steps and at the end."""
    holdout: Float = Field(default=0.0, ge=0, lt=1)
    """The share of `data` to hold out, in whole conversations, if there is no `eval_data`."""
    eval_limit: Int | None = Field(default=None, ge=1)
    """Evaluate only the first N held-out tasks."""
    lr: Float | None = Field(default=None, ge=0)
    """Peak learning rate. Default: 5e-5 (grpo) or 3e-4 (sft) with LoRA; else 2e-6 or 2e-5."""
    eval_every: Int = Field(default=15, ge=0)
    """Steps between evaluations. 0: only at the start and the end."""
    save_every: Int = Field(default=5, ge=0)
    """Steps between checkpoints. 0: only at the end, at a new best, and when interrupted."""
    keep_checkpoints: Int = Field(default=2, ge=1)
    """How many of the latest checkpoints to keep. The best one is kept too."""
    dashboard: bool = False
    """Serve the dashboard while the run trains."""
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
    """Tasks in each step's batch."""
    group_size: Int = Field(default=8, ge=2, le=4096)
    """Episodes sampled for each task."""
    temperature: Float = Field(default=1.0, ge=0.01)
    """Sampling temperature. The learner computes its log-probs at the same temperature."""
    max_staleness: Int = Field(default=0, ge=0, le=64)
    """Steps that sampling may run ahead of training. 0 is synchronous."""
    teacher: Location | None = None
    """A teacher model for on-policy distillation. It must have the same tokenizer."""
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
    """The conversations to train on: a file, or hf:NAME[,config=C][,split=S]."""
    epochs: Float = Field(default=1, gt=0, le=1e6)
    """Passes over the data, rounded up to whole batches."""
    steps: Int | None = Field(default=None, ge=1)
    """Batches to train on, in place of `epochs`."""
    batch_size: Int = Field(default=8, ge=1, le=65536)
    """Conversations in a batch."""
    turns: Literal["all", "last"] = "all"
    """Which of a conversation's assistant messages to train on."""
    min_feedback: Float | None = None
    """The lowest rating to train on. Default: 0.5. Required if any rating is above 1."""
    min_scores: dict[str, Float] = {}
    """For other scores, by name: the lowest value to train on."""
    max_episode_tokens: Int | None = Field(default=None, ge=2)
    """Conversations with more tokens are dropped. Default: the model's context."""
    tools: Location | None = None
    """A JSON file of tool schemas, for rows that have none."""
    env: str | None = None
    """An environment that gives its tools and system prompt to rows that have none."""
    env_args: dict[str, Any] = {}
    """Options of the environment named by `env`."""

    def count_steps(self, conversations: int) -> int:
        batches = self.epochs * conversations / min(self.batch_size, conversations)
        return self.steps or math.ceil(round(batches, 9)) or 1
