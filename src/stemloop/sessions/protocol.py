"""What a session can be asked. The same checks run in the client and in the server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from stemloop.errors import InputError
from stemloop.learner.config import AlgoConfig
from stemloop.records import Datum, Json, Turn
from stemloop.workers.messages import Many, limit_fields

PROTOCOL = 1
LARGEST = 1e30  # beyond this, fp32 overflows
MAX_REPLIES = 16384
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,199}$"


Token = Annotated[int, Field(ge=0, lt=2**31)]
Number = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Temperature = Annotated[float, Field(ge=0.01, le=100)]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, given: Any) -> Any:
        return limit_fields(given)


M = TypeVar("M", bound=Message)


def checked(kind: type[M], body: Json) -> M:
    try:
        return kind.model_validate(body)
    except ValidationError as failure:
        error = failure.errors()[0]
    where = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise InputError(f"{where}: {cause}" if where else cause)


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    context: int

    def check(self, tokens: list[int], where: str, more: int = 0) -> None:
        if (least := min(tokens, default=0)) < 0:
            raise InputError(f"{where}: token id {least} is negative")
        if (largest := max(tokens, default=0)) >= self.vocabulary:
            raise InputError(f"{where}: token id {largest} is not below {self.vocabulary}")
        if len(tokens) + more > self.context:
            new = f", and up to {more} new ones," if more else ""
            raise InputError(
                f"{where}: {len(tokens)} tokens{new} exceed the context of {self.context}"
            )


class Open(Message):
    model: str | None = None
    lora_rank: int = Field(default=16, ge=1, le=1024)
    lora_alpha: float = Field(default=32, gt=0, le=1e6)
    lora_targets: Many[str] | None = Field(default=None, min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**63)


class Prompt(Message):
    """Token ids, or a conversation. `replies` has the ids of its last assistant messages."""

    tokens: Many[Token] = []
    messages: Many[Json] = []
    tools: Many[Json] = []
    replies: Many[Many[Token]] = []
    seeds: Many[Seed] = Field(min_length=1)
    max_new_tokens: int = Field(default=256, ge=1)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.tokens) == bool(self.messages):
            raise ValueError("a prompt is either token ids or messages, and is not empty")
        return self


class Sample(Message):
    prompts: Many[Prompt]
    temperature: Literal[0] | Temperature = 1.0
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=0, lt=2**31)
    stop: Many[Token] | None = None  # default: the model's own
    keep: bool = False

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if sum(len(prompt.seeds) for prompt in self.prompts) > MAX_REPLIES:
            raise ValueError(f"at most {MAX_REPLIES} replies can be asked for at once")
        return self


class Encode(Message):
    messages: Many[Json] = Field(min_length=1)
    tools: Many[Json] = []


class Row(Message):
    tokens: Many[Token] = Field(min_length=2)
    weights: Many[Number]
    advantage: Number | Many[Number] = 0.0
    sampler_logprobs: Many[Number] | None = None
    old_logprobs: Many[Number] | None = None
    reference_logprobs: Many[Number] | None = None
    teacher_logprobs: Many[Number] | None = None

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        if len(self.weights) != len(self.tokens):
            raise ValueError(f"{len(self.tokens)} tokens have {len(self.weights)} weights")
        if self.weights[0]:
            raise ValueError("the first weight must be 0: nothing predicts the first token")
        if not (targets := len(self.weights) - self.weights.count(0)):
            raise ValueError("all weights are 0, so there is nothing to compute")
        for name, values in list(self)[2:]:
            if isinstance(values, list) and len(values) != targets:
                raise ValueError(f"{name} has {len(values)} values for {targets} weighted tokens")
        return self

    @property
    def datum(self) -> Datum:
        return Datum(**dict(self))


class Logprobs(Message):
    data: Many[Row]
    temperature: Temperature = 1.0
    reference: bool = False

    def check(self, limits: Limits) -> None:
        for i, row in enumerate(self.data):
            limits.check(row.tokens, f"data.{i}")


class ForwardBackward(Logprobs):
    reference: Literal[False] = False
    loss: Literal["cross_entropy", "importance_sampling", "ppo", "cispo", "grpo"] = "cross_entropy"
    continues: bool = False  # a later part of a batch: if it fails, the earlier ones are undone
    clip_low: float = Field(default=0.2, ge=0, le=1)
    clip_high: float = Field(default=0.2, ge=0, le=LARGEST)
    # Of "grpo", the loss of `stemloop grpo`.
    algo: Annotated[AlgoConfig, BeforeValidator(limit_fields)] = AlgoConfig()

    @model_validator(mode="after")
    def _has_what_the_loss_needs(self) -> Self:
        needed = [] if self.loss in ("cross_entropy", "grpo") else ["sampler_logprobs"]
        needed += ["reference_logprobs"] if self.loss == "grpo" and self.algo.kl else []
        for name in needed:
            for i, row in enumerate(self.data):
                if getattr(row, name) is None:
                    raise ValueError(f"data.{i}: the loss {self.loss} needs {name}")
        return self


class OptimStep(Message):
    lr: float = Field(ge=0, le=10)
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (
        0.9,
        0.999,
    )
    eps: float = Field(default=1e-8, ge=1e-30, le=1)
    weight_decay: float = Field(default=0.0, ge=0, le=10)
    grad_clip: float = Field(default=1.0, gt=0, le=LARGEST)


class Sync(Message):
    version: int | None = Field(default=None, ge=0)  # default: the number of updates


class Checkpoint(Message):
    name: str
    optimizer: bool = True


class Save(Checkpoint):
    overwrite: bool = False


class Pack(Message):
    """Put the adapter's files where the client can fetch them."""

    optimizer: bool = False


class Unpack(Pack):
    """Take up the files that the client has sent. With `start`, they are the reference too."""

    start: bool = False


OPERATIONS: dict[str, type[Message]] = {
    "sample": Sample,
    "encode": Encode,
    "logprobs": Logprobs,
    "forward_backward": ForwardBackward,
    "optim_step": OptimStep,
    "sync": Sync,
    "save": Save,
    "load": Checkpoint,
    "pack": Pack,
    "unpack": Unpack,
}
FILES = ("adapter_config.json", "adapter_model.safetensors", "optimizer.safetensors")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def row_of(datum: Any) -> Json:
    if not isinstance(datum, Datum):
        raise InputError(f"data must be a list of stemloop.Datum, not of {type(datum).__name__}")
    # tolist: arrays and tensors are welcome.
    return {
        name: value.tolist() if hasattr(value, "tolist") else value
        for name, value in vars(datum).items()
        if value is not None
    }


def turn_of(prompt: Sequence[int], reply: Json, version: int) -> Turn:
    versions = [version] * len(reply["tokens"])
    return Turn(prompt, reply["tokens"], reply["logprobs"], reply["finish"], version, versions)
