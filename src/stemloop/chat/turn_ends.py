"""The special tokens with which a chat template ends the model's replies."""

from typing import Any, NamedTuple

from jinja2 import TemplateError

from stemloop.chat.history import with_call_ids
from stemloop.chat.messages import call_message
from stemloop.chat.probes import CALL, REPLY, RESULT, TOOLS, USER
from stemloop.records import Json


class TurnEnds(NamedTuple):
    """Each is a token's text, or "". Most templates have one token for all three."""

    last: str  # after an answer that ends the conversation. GLM has none.
    answer: str  # after an answer that the user replies to. For GLM, it opens the user's turn.
    call: str  # after tool calls

    @property
    def are_alike(self) -> bool:
        """Whether the model's choice of stop token says nothing about what comes next."""
        return self.answer == self.call and bool(self.last or not self.answer)


def find_turn_ends(tokenizer: Any) -> TurnEnds:
    added = tokenizer.added_tokens_decoder.values()
    special = sorted((token.content for token in added if token.special), key=len, reverse=True)

    def after(mark: str, messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            text = tokenizer.apply_chat_template(with_call_ids(messages, 0), tools, tokenize=False)
        except (TemplateError, TypeError, ValueError):
            return ""
        return str(text).partition(mark)[2].strip()

    def first_token(text: str) -> str:
        return next(filter(text.lstrip().startswith, special), "")

    last = first_token(after("probe-reply", [USER, REPLY]))
    answer = first_token(after("probe-reply", [USER, REPLY, USER]))
    thinking = after("probe-thought", [USER, REPLY | {"thinking": "probe-thought"}])
    if not answer or answer in thinking.partition("probe-reply")[0]:
        answer = last  # Harmony's <|end|> also comes between the parts of a reply

    calling = call_message("", [CALL | {"arguments": {"word": "probe-value"}}])
    ending = after("probe-value", [USER, calling], TOOLS)
    to_result = after("probe-value", [USER, calling, RESULT], TOOLS).partition("probe-result")[0]
    if not ending or not to_result.startswith(ending) or answer in to_result:
        call = answer
    elif last:
        call = next(filter(ending.endswith, special), "")
    else:
        call = first_token(to_result.removeprefix(ending))
    return TurnEnds(last, answer, call or answer)
