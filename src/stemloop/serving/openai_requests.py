"""The request bodies of the OpenAI routes, and turning them into tokens and sampling settings."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stemloop.chat.json_text import is_deeper
from stemloop.chat.limits import PromptTooLong, check_counts, check_length
from stemloop.chat.messages import clean_messages
from stemloop.chat.template import ChatFormat
from stemloop.chat.tool_schemas import clean_tools
from stemloop.errors import first_line, unknown
from stemloop.formats.readers import MAX_DEPTH
from stemloop.formats.scores import parse_number
from stemloop.records import Json, SamplingParams
from stemloop.serving.openai_errors import ApiError
from stemloop.utils.files import to_json
from stemloop.workers.validation import Many, limit_fields

# These would change a reply, so they are refused unless they have a value with no effect.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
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
MIN_TEMPERATURE = 1e-3  # lower ones mean greedy decoding, since the logits could overflow

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Token = Annotated[int, Field(strict=True, ge=0)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parse_rating(value: Any) -> Any:
    """Read a rating such as "down" or "4/5" as `ingest` does in a feedback file."""
    found = parse_number(value) if isinstance(value, str) else None
    return value if found is None else found


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_depth(cls, given: Any) -> Any:
        if is_deeper(limit_fields(given), MAX_DEPTH):
            raise ValueError(f"the body is nested more than {MAX_DEPTH} levels deep")
        return given


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class SamplingRequest(Body):
    """The fields that /chat/completions and /completions share."""

    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, le=2**31)
    n: int = Field(default=1, ge=1, le=128)
    seed: int | None = None
    stop: Annotated[Many[Stop], BeforeValidator(_as_list), Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    metadata: Annotated[dict[str, str], BeforeValidator(limit_fields)] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        no_ops = IGNORED | {key for key, values in UNSUPPORTED.items() if given.get(key) in values}
        return {k: value for k, value in given.items() if value is not None and k not in no_ops}


class Function(BaseModel):
    name: str


class NamedTool(BaseModel):
    function: Function


class ChatRequest(SamplingRequest):
    messages: Many[Json] = Field(min_length=1)
    tools: Many[Json] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        return self


class CompletionRequest(SamplingRequest):
    max_tokens: int | None = Field(default=16, ge=1)
    prompt: str | Many[str] | Many[Token] | Many[Many[Token]]
    logprobs: int | None = Field(default=None, ge=0, le=20)


class Feedback(Body):
    id: str
    score: Annotated[float | None, BeforeValidator(_parse_rating)] = None
    name: str = Field(default="feedback", min_length=1, max_length=100)
    comment: str | None = None
    info: Json = {}
    correction: str | Json | None = None
    weight: Literal[0, 1] | None = None


@dataclass(frozen=True)
class Prompt:
    """A request, ready to sample. `tokens` ends with `forced`: what `tool_choice` dictates."""

    tokens: list[int]
    params: SamplingParams
    stops: list[str]
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    forced: list[int] = field(default_factory=list)
    max_calls: int | None = None


def build_chat_prompt(
    request: ChatRequest, chat: ChatFormat, context: int, default_limit: int | None = None
) -> Prompt:
    try:
        messages, tools = clean_messages(request.messages), clean_tools(request.tools)
        check_counts(messages, tools)
        to_json([messages, tools])  # raises on NaN, which JSON parsers accept
        tools = [] if request.tool_choice == "none" else tools
        tokens = _encode(chat.text(messages, tools), chat, context)
        forced = chat.encode(_forced_call_text(request, tools, chat), after=tokens)
    except (ValueError, AttributeError, KeyError) as error:
        raise ApiError(400, f"messages: {first_line(error)}", param="messages") from error
    length = len(tokens + forced)
    limit = request.max_completion_tokens or request.max_tokens
    limit = limit or _limit_if_fits(default_limit, length, context)
    params = _sampling_params(request, length, limit, request.top_logprobs, chat, context)
    max_calls = None if request.parallel_tool_calls else 1
    return Prompt(tokens + forced, params, request.stop, messages, tools, forced, max_calls)


def _forced_call_text(request: ChatRequest, tools: list[Json], chat: ChatFormat) -> str:
    if request.tool_choice in ("auto", "none"):
        return ""
    if not (names := [tool["function"]["name"] for tool in tools]):
        raise ApiError(400, "tool_choice needs tools", param="tool_choice")
    if not isinstance(request.tool_choice, NamedTool):
        return chat.call_opening(names[0] if len(names) == 1 else None, tools)
    if (name := request.tool_choice.function.name) not in names:
        cause = unknown("tool", name[:100], names)
        raise ApiError(400, f"tool_choice: {cause}", param="tool_choice")
    return chat.call_opening(name, tools)


def build_text_prompts(
    request: CompletionRequest, chat: ChatFormat, context: int, default_limit: int | None
) -> list[Prompt]:
    given: Any = request.prompt
    is_batch = given and isinstance(given, list) and not isinstance(given[0], int)
    texts = given if is_batch else [given]
    if len(texts) * request.n > 128:
        raise ApiError(400, "a request may ask for at most 128 replies", param="prompt")
    prompts = []
    for text in texts:
        try:
            tokens = _with_bos(text, chat, context) if isinstance(text, str) and text else text
            if not tokens or max(tokens) >= chat.vocabulary:
                raise ValueError(f"give text, or token ids below {chat.vocabulary}")
        except ValueError as error:
            raise ApiError(400, f"prompt: {error}", param="prompt") from error
        limit = request.max_tokens or _limit_if_fits(default_limit, len(tokens), context)
        params = _sampling_params(request, len(tokens), limit, request.logprobs or 0, chat, context)
        content = text if isinstance(text, str) else chat.decode(tokens)
        prompts.append(Prompt(tokens, params, request.stop, [{"role": "user", "content": content}]))
    return prompts


def _with_bos(text: str, chat: ChatFormat, context: int) -> list[int]:
    tokens, bos = _encode(text, chat, context), chat.tokenizer.bos_token_id
    expected = chat.tokenizer.encode("a")[:1] == [bos]
    return [bos, *tokens] if expected and tokens[0] != bos else tokens


def _encode(text: str, chat: ChatFormat, context: int) -> list[int]:
    try:
        check_length(text, chat, context)
    except PromptTooLong as error:
        raise _too_long(error) from error
    return chat.encode(text)


def _limit_if_fits(default_limit: int | None, length: int, context: int) -> int | None:
    """The server's default limit is dropped if it exceeds the context, rather than refused."""
    return default_limit if default_limit and length + default_limit <= context else None


def _sampling_params(
    request: SamplingRequest,
    length: int,
    limit: int | None,
    top_logprobs: int,
    chat: ChatFormat,
    context: int,
) -> SamplingParams:
    if length + (limit or 1) > context:
        more = f", and up to {limit} more are asked for" if limit else ""
        raise _too_long(PromptTooLong(f"{length} tokens{more}", context))
    return SamplingParams(
        limit or context - length,
        request.temperature if request.temperature >= MIN_TEMPERATURE else 0.0,
        chat.stop,
        top_p=request.top_p,
        top_k=max(request.top_k, 0),
        top_logprobs=top_logprobs,
    )


def _too_long(error: PromptTooLong) -> ApiError:
    return ApiError(400, str(error), "context_length_exceeded", "messages")
