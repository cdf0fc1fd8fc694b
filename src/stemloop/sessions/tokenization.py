"""Conversations to tokens, for clients that have no tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager

from stemloop.chat.conversation import Conversation
from stemloop.chat.json_text import is_deeper
from stemloop.chat.limits import check_counts, check_length
from stemloop.chat.messages import clean_messages, clean_tools
from stemloop.errors import InputError, first_line
from stemloop.formats.readers import MAX_DEPTH
from stemloop.records import Datum, Json, Turn
from stemloop.sessions import protocol as wire
from stemloop.sessions.shared_model import SharedModel


def prompt_of(host: SharedModel, prompt: wire.Prompt, where: str) -> tuple[list[int], list[Json]]:
    """The prompt's tokens, in which earlier replies are as they were sampled, and its tools."""
    tokens, tools = prompt.tokens, []
    for reply in prompt.replies:
        host.limits.check(reply, where)
    if prompt.messages:
        with _blamed(where, prompt):
            messages, tools = clean_messages(prompt.messages), clean_tools(prompt.tools)
            _check_size(host, messages, tools)
            conversation = Conversation(host.chat, tools)
            own = _replies(messages)[::-1][: len(prompt.replies)][::-1]
            for i, reply in zip(own, prompt.replies, strict=True):
                conversation.prompt(messages[:i])
                conversation.record_sampled(messages[i], reply)
            tokens = conversation.prompt(messages)
    host.limits.check(tokens, where, prompt.max_new_tokens)
    return tokens, tools


def lessons_of(host: SharedModel, asked: wire.Encode) -> list[Datum]:
    data = []
    with _blamed("messages", asked):
        messages, tools = clean_messages(asked.messages), clean_tools(asked.tools)
        conversation, replies = Conversation(host.chat, tools), _replies(messages)
        if replies:
            _check_size(host, messages[: replies[-1]], tools)
        for i in replies:
            check_length(host.chat.reply_text(messages[i], tools), host.chat, host.limits.context)
            prompt = conversation.prompt(messages[:i])
            data.append(
                Datum.of(Turn(prompt, conversation.record_target(messages[i]), (), "stop", 0))
            )
            host.limits.check(list(data[-1].tokens), "messages")
        if not data:
            raise ValueError(
                "no assistant's message follows a prompt, so there is nothing to learn"
            )
    return data


def _check_size(host: SharedModel, messages: list[Json], tools: list[Json]) -> None:
    check_counts(messages, tools)
    check_length(host.chat.text(messages, tools), host.chat, host.limits.context)


def _replies(messages: list[Json]) -> list[int]:
    return [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]


@contextmanager
def _blamed(where: str, given: wire.Prompt | wire.Encode) -> Iterator[None]:
    try:
        if is_deeper([given.messages, given.tools], MAX_DEPTH):
            raise ValueError(f"nested more than {MAX_DEPTH} levels deep")
        yield
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{where}: {first_line(error)}") from error
