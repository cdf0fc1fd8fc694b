"""Rejecting a prompt that is far too long, without rendering or tokenising all of it."""

from stemloop.chat.template import ChatFormat
from stemloop.records import Json

MAX_MESSAGES, MAX_TOOLS = 8192, 1024
MAX_CHARS_PER_TOKEN = 64  # on average over a prompt
CHUNK_CHARS = 8192  # tokenised at a time


class PromptTooLong(ValueError):
    def __init__(self, size: str, context: int) -> None:
        super().__init__(
            f"this model's maximum context length is {context} tokens; the prompt has {size}"
        )


def check_counts(messages: list[Json], tools: list[Json]) -> None:
    """Raise ValueError for too many messages or tools. Many templates take quadratic time."""
    calls = sum(len(message.get("tool_calls", ())) for message in messages)
    for name, count, limit in (
        ("messages", len(messages), MAX_MESSAGES),
        ("tool calls", calls, MAX_MESSAGES),
        ("tools", len(tools), MAX_TOOLS),
    ):
        if count > limit:
            raise ValueError(f"{count:,} {name} are more than {limit:,}, the limit")


def check_length(text: str, chat: ChatFormat, context: int) -> None:
    """Raise PromptTooLong if the text is far over the context length, in time bounded by it.

    Tokenising in chunks adds a few tokens, so only twice the context is rejected here. The caller
    checks the exact length.
    """
    if len(text) > MAX_CHARS_PER_TOKEN * context:
        raise PromptTooLong(f"{len(text):,} characters", context)
    if len(text) <= 4 * context:  # it probably fits, so don't tokenise it twice
        return
    count = 0
    for start in range(0, len(text), CHUNK_CHARS):
        chunk = text[start : start + CHUNK_CHARS].encode(errors="replace").decode()
        count += len(chat.tokenizer.encode(chunk, add_special_tokens=False, verbose=False))
        if count > 2 * context and start + CHUNK_CHARS < len(text):
            raise PromptTooLong(f"{len(text):,} characters", context)
