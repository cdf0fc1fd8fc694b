"""Tokenize conversations for a session's client, which has no tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stemloop.chat.conversation import Conversation
from stemloop.chat.json_text import is_deeper
from stemloop.chat.limits import check_counts, check_length
from stemloop.chat.messages import clean_messages
from stemloop.chat.tool_schemas import clean_tools
from stemloop.errors import InputError, first_line
from stemloop.formats.readers import MAX_DEPTH
from stemloop.records import Datum, Json, Turn
from stemloop.sessions.messages import Encode, Prompt
from stemloop.sessions.shared_model import SharedModel


def encode_prompt(
    model: SharedModel, prompt: Prompt, where: str
) -> tuple[Sequence[int], list[Json]]:
    """Return a prompt's tokens and tools. Earlier replies keep the tokens that were sampled."""
    tokens, tools = prompt.tokens, []
    for reply in prompt.replies:
        model.limits.check(reply, where)
    if prompt.messages:
        with _as_input_errors(where, prompt):
            messages, tools = clean_messages(prompt.messages), clean_tools(prompt.tools)
            _check_size(model, messages, tools)
            conversation = Conversation(model.chat, tools)
            indices = _reply_indices(messages)[::-1][: len(prompt.replies)][::-1]
            for i, reply in zip(indices, prompt.replies, strict=True):
                conversation.prompt(messages[:i])
                conversation.record_sampled(messages[i], reply)
            tokens = conversation.prompt(messages)
    return tokens, tools


def encode_conversation(model: SharedModel, request: Encode) -> list[Datum]:
    """Return a `Datum` for each assistant message, with weight 1 on its tokens."""
    data = []
    with _as_input_errors("messages", request):
        messages, tools = clean_messages(request.messages), clean_tools(request.tools)
        conversation, replies = Conversation(model.chat, tools), _reply_indices(messages)
        if replies:
            _check_size(model, messages[: replies[-1]], tools)
        for i in replies:
            check_length(
                model.chat.reply_text(messages[i], tools), model.chat, model.limits.context
            )
            prompt = conversation.prompt(messages[:i])
            target = conversation.record_target(messages[i])
            data.append(Datum.of(Turn(prompt, target, (), "stop", 0)))
            model.limits.check(data[-1].tokens, "messages")
        if not data:
            raise ValueError(
                "no assistant's message follows a prompt, so there is nothing to learn"
            )
    return data


def _check_size(model: SharedModel, messages: list[Json], tools: list[Json]) -> None:
    check_counts(messages, tools)
    check_length(model.chat.text(messages, tools), model.chat, model.limits.context)


def _reply_indices(messages: list[Json]) -> list[int]:
    return [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]


@contextmanager
def _as_input_errors(where: str, request: Prompt | Encode) -> Iterator[None]:
    try:
        if is_deeper([request.messages, request.tools], MAX_DEPTH):
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        yield
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{where}: {first_line(error)}") from error
