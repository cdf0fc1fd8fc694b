"""A reply has its reasoning inline, in <think> tags. Clients get and return it apart."""

from stemloop.chat.reasoning import THINK, reasoning_and_answer
from stemloop.chat.template import ChatFormat
from stemloop.records import Json


def with_reasoning_apart(message: Json) -> Json:
    reasoning, answer = reasoning_and_answer(message["content"])
    return message | {"content": answer} | ({"reasoning_content": reasoning} if reasoning else {})


def for_template(messages: list[Json], chat: ChatFormat) -> list[Json]:
    """Put reasoning back in its tags, if the template would drop `reasoning_content`."""
    if not any("reasoning_content" in m for m in messages) or chat.shows_reasoning():
        return messages
    return [THINK.for_template(message, None) for message in messages]
