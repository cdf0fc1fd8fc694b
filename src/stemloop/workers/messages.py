"""The requests that every kind of worker answers. Each reply is its `Worker` method's result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stemloop.errors import InputError
from stemloop.learner.config import AlgoConfig
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.records import MAX_GRAMMAR_CHARS, AdamParams, Datum, GrammarSpan, SamplingParams, Turn
from stemloop.workers.validation import Items, Many, Message, limit_fields, validated_as

MAX_FLOAT = 1e30  # beyond this, fp32 overflows
MAX_REPLIES = 16384  # in one request

Token = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
TopK = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1)]
Number = Annotated[float, Field(ge=-MAX_FLOAT, le=MAX_FLOAT)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0.01, le=100)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Grammar = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARS)]


def check_reply_count(count: int) -> None:
    if count > MAX_REPLIES:
        raise ValueError(f"at most {MAX_REPLIES} replies can be asked for at once")


class ValidSamplingParams(SamplingParams, Message):
    max_new_tokens: Positive
    temperature: Literal[0] | Temperature
    stop: Annotated[frozenset[Token], Field(fail_fast=True)]
    top_p: Fraction = 1.0
    top_k: TopK = 0
    top_logprobs: Literal[0] = 0
    grammar: Grammar | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[tuple[tuple[Token, Bias], ...], Field(fail_fast=True)] = ()


class PromptGroup(Message):
    """A prompt, and the id and the seed of each reply to sample from it."""

    tokens: Annotated[Items[Token], Field(min_length=1)]
    params: Annotated[SamplingParams, validated_as(ValidSamplingParams)]
    replies: Items[tuple[Seed, Seed]]


class Generate(Message):
    """Add prompts, then sample for about `seconds`, or until all replies have finished."""

    prompts: Items[PromptGroup]
    seconds: Annotated[float | None, validated_as(None)] = None  # a session always finishes

    def check(self) -> None:
        check_reply_count(sum(len(group.replies) for group in self.prompts))


Generated = dict[int, Turn]  # the finished replies by id, without the prompts that the client has


class Sync(Message):
    """Copy the learner's weights to the sampler. The default version is the number of updates."""

    version: Annotated[int, Field(ge=0)] | None = None


class ValidGrammarSpan(GrammarSpan, Message):
    start: Positive
    stop: Positive
    grammar: Grammar


class ValidDatum(Datum, Message):
    tokens: Annotated[Items[Token], Field(min_length=2)]
    weights: Items[Number]
    advantage: Number | Items[Number] = 0.0
    sampler_logprobs: Items[Number] | None = None
    old_logprobs: Items[Number] | None = None
    reference_logprobs: Items[Number] | None = None
    teacher_logprobs: Items[Number] | None = None
    grammars: Annotated[Sequence[GrammarSpan], validated_as(Many[ValidGrammarSpan])] = ()

    def check(self) -> None:
        if len(self.weights) != len(self.tokens):
            raise ValueError(f"{len(self.tokens)} tokens have {len(self.weights)} weights")
        if self.weights[0]:
            raise ValueError("the first weight must be 0: nothing predicts the first token")
        if not (targets := len(self.weights) - self.weights.count(0)):
            raise ValueError("all weights are 0, so there is nothing to compute")
        ends = [end for span in self.grammars for end in (span.start, span.stop)]
        if ends != sorted(ends) or max(ends, default=0) > len(self.tokens):
            raise ValueError("grammars must be in order, apart, and within the tokens")
        for name, values in list(vars(self).items())[2:-1]:
            if isinstance(values, list) and len(values) != targets:
                raise ValueError(f"{name} has {len(values)} values for {targets} weighted tokens")


class Batch(Message):
    data: Annotated[Sequence[Datum], validated_as(Many[ValidDatum])]
    temperature: Temperature = 1.0


class Logprobs(Batch):
    """Compute log-probs with the current weights or, with `reference`, the initial ones."""

    reference: bool = False


LossName = Literal["cross_entropy", "importance_sampling", "ppo", "cispo", "grpo"]


class ForwardBackward(Batch):
    """Accumulate the gradient of a loss. "grpo" is that of `stemloop grpo`, set up by `algo`."""

    loss: LossName = "cross_entropy"
    clip_low: Fraction = 0.2
    clip_high: Annotated[float, Field(ge=0, le=MAX_FLOAT)] = 0.2
    continues: bool = False  # a later part of a batch: if it fails, the earlier parts are undone
    algo: Annotated[AlgoConfig, BeforeValidator(limit_fields)] = AlgoConfig()

    def check(self) -> None:
        needed = [] if self.loss in ("cross_entropy", "grpo") else ["sampler_logprobs"]
        needed += ["reference_logprobs"] if self.loss == "grpo" and self.algo.kl else []
        for name in needed:
            for i, datum in enumerate(self.data):
                if getattr(datum, name) is None:
                    raise ValueError(f"data.{i}: the loss {self.loss} needs {name}")


class OptimStep(AdamParams, Message):
    """Apply the accumulated gradient with AdamW."""

    lr: Annotated[float, Field(ge=0, le=10)]
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Annotated[float, Field(ge=1e-30, le=1)] = 1e-8
    weight_decay: Annotated[float, Field(ge=0, le=10)] = 0.0
    grad_clip: Annotated[float, Field(gt=0, le=MAX_FLOAT)] = 1.0


class SaveFolder(Message):
    """Write a checkpoint into a folder of the driver's. This and those below have no HTTP route."""

    folder: Path
    optimizer: bool


class RestoreFolder(Message):
    folder: Path


@dataclass(frozen=True)
class ModelSpec:
    """All that another process needs to load the run's model."""

    source: ModelSource
    backend: BackendConfig
    lora: LoraConfig | None
    seed: int

    def localize(self, device: str | None) -> "ModelSpec":
        """Find the model's files on this machine, and set the device."""
        backend = self.backend.model_copy(update={"device": device or self.backend.device})
        return replace(self, source=_find_source(self.source), backend=backend)


class LoadSampler(Message):
    """Load a sampler with its own copy of the model."""

    spec: ModelSpec


def _find_source(source: ModelSource) -> ModelSource:
    if source.on_hub:  # each machine has its own cache
        return replace(resolve_model(source.name), resumed_targets=source.resumed_targets)
    check_shared_folder(source.folder)
    return replace(source, base=source.base and _find_source(source.base))


def check_shared_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"another node can't see {folder}: put it on storage that all nodes share")
