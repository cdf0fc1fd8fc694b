"""The requests of the OpenAI routes. What would change a reply but is not offered is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stemloop.chat.json_text import is_deeper
from stemloop.formats.readers import MAX_DEPTH
from stemloop.formats.scores import parse_number
from stemloop.records import Json
from stemloop.workers.validation import Many, limit_fields

# Accepted only with a value that asks for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
}
IGNORED = {"store", "service_tier", "prompt_cache_key", "prompt_cache_retention"}
IGNORED |= {"safety_identifier", "prediction"}

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Token = Annotated[int, Field(strict=True, ge=0)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _rating(value: Any) -> Any:
    """A word such as "down", or "4/5", means what it does in a feedback file."""
    found = parse_number(value) if isinstance(value, str) else None
    return value if found is None else found


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _shallow(cls, given: Any) -> Any:
        if is_deeper(limit_fields(given), MAX_DEPTH):
            raise ValueError(f"the body is nested more than {MAX_DEPTH} levels deep")
        return given


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Asked(Body):
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, le=2**31)
    n: int = Field(default=1, ge=1, le=128)
    seed: int | None = None
    stop: Annotated[Many[Stop], BeforeValidator(_listed), Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    metadata: Annotated[dict[str, str], BeforeValidator(limit_fields)] = {}

    @model_validator(mode="before")
    @classmethod
    def _only_what_counts(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        idle = IGNORED | {key for key, values in NEUTRAL.items() if given.get(key) in values}
        return {key: value for key, value in given.items() if value is not None and key not in idle}


class Function(BaseModel):
    name: str


class NamedTool(BaseModel):
    function: Function


class ChatRequest(Asked):
    messages: Many[Json] = Field(min_length=1)
    tools: Many[Json] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        return self


class CompletionRequest(Asked):
    max_tokens: int | None = Field(default=16, ge=1)
    prompt: str | Many[str] | Many[Token] | Many[Many[Token]]
    logprobs: int | None = Field(default=None, ge=0, le=20)


class Feedback(Body):
    id: str
    score: Annotated[float | None, BeforeValidator(_rating)] = None
    name: str = Field(default="feedback", min_length=1, max_length=100)
    comment: str | None = None
    info: Json = {}
    correction: str | Json | None = None
    weight: Literal[0, 1] | None = None
