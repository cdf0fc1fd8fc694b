"""From a request to the tokens and settings that it is sampled with."""

from dataclasses import dataclass, field
from typing import Any

from stemloop.chat.limits import PromptTooLong, check_counts, check_length
from stemloop.chat.messages import clean_messages, clean_tools
from stemloop.chat.template import ChatFormat
from stemloop.errors import first_line, unknown
from stemloop.records import Json, SamplingParams
from stemloop.serving.openai_errors import Problem
from stemloop.serving.openai_requests import Asked, ChatRequest, CompletionRequest, NamedTool
from stemloop.utils.files import to_json

COLDEST = 1e-3  # below this the logits could overflow, and the draw is as good as greedy


@dataclass(frozen=True)
class Prompt:
    """`tokens` ends with `forced`, the opening of the reply that `tool_choice` dictates."""

    tokens: list[int]
    params: SamplingParams
    stops: list[str]
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    forced: list[int] = field(default_factory=list)
    most_calls: int | None = None


def chat_prompt(
    asked: ChatRequest, chat: ChatFormat, context: int, default_limit: int | None = None
) -> Prompt:
    try:
        messages, tools = clean_messages(asked.messages), clean_tools(asked.tools)
        check_counts(messages, tools)
        to_json([messages, tools])  # JSON's readers let NaN through
        tools = [] if asked.tool_choice == "none" else tools
        tokens = _encode(chat.text(messages, tools), chat, context)
        forced = chat.encode(_opening(asked, tools, chat), after=tokens)
    except (ValueError, AttributeError, KeyError) as error:
        raise Problem(400, f"messages: {first_line(error)}", param="messages") from error
    length = len(tokens + forced)
    limit = (
        asked.max_completion_tokens or asked.max_tokens or _fitted(default_limit, length, context)
    )
    params = _sampling(asked, length, limit, asked.top_logprobs, chat, context)
    most_calls = None if asked.parallel_tool_calls else 1
    return Prompt(tokens + forced, params, asked.stop, messages, tools, forced, most_calls)


def _opening(asked: ChatRequest, tools: list[Json], chat: ChatFormat) -> str:
    if asked.tool_choice in ("auto", "none"):
        return ""
    if not (names := [tool["function"]["name"] for tool in tools]):
        raise Problem(400, "tool_choice needs tools", param="tool_choice")
    if not isinstance(asked.tool_choice, NamedTool):
        return chat.call_opening(names[0] if len(names) == 1 else None, tools)
    if (name := asked.tool_choice.function.name) not in names:
        raise Problem(
            400, f"tool_choice: {unknown('tool', name[:100], names)}", param="tool_choice"
        )
    return chat.call_opening(name, tools)


def text_prompts(
    asked: CompletionRequest, chat: ChatFormat, context: int, default_limit: int | None
) -> list[Prompt]:
    given: Any = asked.prompt
    texts = (
        given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]
    )
    if len(texts) * asked.n > 128:
        raise Problem(400, "a request may ask for at most 128 replies", param="prompt")
    prompts = []
    for text in texts:
        try:
            tokens = _with_bos(text, chat, context) if isinstance(text, str) and text else text
            if not tokens or max(tokens) >= chat.vocabulary:
                raise ValueError(f"give text, or token ids below {chat.vocabulary}")
        except ValueError as error:
            raise Problem(400, f"prompt: {error}", param="prompt") from error
        limit = asked.max_tokens or _fitted(default_limit, len(tokens), context)
        params = _sampling(asked, len(tokens), limit, asked.logprobs or 0, chat, context)
        said = text if isinstance(text, str) else chat.decode(tokens)
        prompts.append(Prompt(tokens, params, asked.stop, [{"role": "user", "content": said}]))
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


def _fitted(default_limit: int | None, length: int, context: int) -> int | None:
    """A default that does not fit gives way to the context; a request's own limit is refused."""
    return default_limit if default_limit and length + default_limit <= context else None


def _sampling(
    asked: Asked, length: int, limit: int | None, top_logprobs: int, chat: ChatFormat, context: int
) -> SamplingParams:
    if length + (limit or 1) > context:
        more = f", and up to {limit} more are asked for" if limit else ""
        raise _too_long(PromptTooLong(f"{length} tokens{more}", context))
    return SamplingParams(
        limit or context - length,
        asked.temperature if asked.temperature >= COLDEST else 0.0,
        chat.stop,
        top_p=asked.top_p,
        top_k=max(asked.top_k, 0),
        top_logprobs=top_logprobs,
    )


def _too_long(error: PromptTooLong) -> Problem:
    return Problem(400, str(error), "context_length_exceeded", "messages")
