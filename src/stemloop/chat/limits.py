"""Refusing a prompt that is far too long, without rendering or tokenising all of it."""

from stemloop.chat.template import ChatFormat
from stemloop.records import Json

MOST_MESSAGES, MOST_TOOLS = 8192, 1024
LONGEST_TOKEN = 64  # characters, on average over a prompt
PIECE = 8192  # characters that are tokenised at a time


class PromptTooLong(ValueError):
    def __init__(self, size: str, context: int) -> None:
        super().__init__(
            f"this model's maximum context length is {context} tokens; the prompt has {size}"
        )


def check_counts(messages: list[Json], tools: list[Json]) -> None:
    """Raises ValueError. Many chat templates take quadratic time in the number of messages."""
    calls = sum(len(message.get("tool_calls", ())) for message in messages)
    for name, count, most in (
        ("messages", len(messages), MOST_MESSAGES),
        ("tool calls", calls, MOST_MESSAGES),
        ("tools", len(tools), MOST_TOOLS),
    ):
        if count > most:
            raise ValueError(f"{count:,} {name} are more than {most:,}, the limit")


def check_length(text: str, chat: ChatFormat, context: int) -> None:
    """Raise TooLong if the text is far over the context. The work is bounded by the context.

    Cutting the text into pieces adds a few tokens, so only twice the context is refused here.
    The caller counts the tokens of what passes.
    """
    if len(text) > LONGEST_TOKEN * context:
        raise PromptTooLong(f"{len(text):,} characters", context)
    if len(text) <= 4 * context:  # as is usual for a prompt that fits; not worth a second pass
        return
    count = 0
    for start in range(0, len(text), PIECE):
        piece = text[start : start + PIECE].encode(errors="replace").decode()
        count += len(chat.tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if count > 2 * context and start + PIECE < len(text):
            raise PromptTooLong(f"{len(text):,} characters", context)
