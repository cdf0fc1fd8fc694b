"""From sampled tokens to the text and calls of one choice, as they arrive and at the end."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stemloop.chat import tool_parsers as calls
from stemloop.chat.messages import call_message, split_reasoning
from stemloop.chat.template import ChatFormat
from stemloop.records import Json
from stemloop.serving.prompts import Prompt

# What may start a call, and so is held back from a stream. "" holds everything back.
OPENERS: dict[Any, tuple[str, ...]] = {
    calls.parse_hermes: ("<tool_call>",),
    calls.parse_qwen_xml: ("<tool_call>",),
    calls.parse_mistral: ("[TOOL_CALLS]",),
    calls.parse_llama: ("<|python_tag|>", "{"),
}


@dataclass
class Choice:
    """The lists belong to whoever samples, and may still be growing."""

    index: int
    chat: ChatFormat
    prompt: Prompt
    tokens: Sequence[int]
    logprobs: Sequence[float]
    top_logprobs: Sequence[list[tuple[int, float]]] = ()
    message: Json = field(default_factory=dict)  # once it has ended
    finish: str | None = None
    _text_sent: int = 0
    _tokens_sent: int = 0

    def met_stop(self) -> bool:
        if not (stops := self.prompt.stops):
            return False
        tail = self.chat.decode(self.tokens[-4 * max(map(len, stops)) - 1 :])
        return any(stop in tail for stop in stops)

    def end(self, finish: str) -> None:
        parsed = calls.parse_reply(self._text(), self.prompt.tools, self.chat.tool_parser)
        self.message = call_message(parsed.content, parsed.calls[: self.prompt.most_calls])
        for call in self.message.get("tool_calls", []):
            call["id"] = f"call_{secrets.token_hex(12)}"
        self.finish = "tool_calls" if parsed.calls and finish == "stop" else finish

    def news(self) -> tuple[str, range]:
        """The text that can be sent and has not been, and the places of the new tokens."""
        places = range(self._tokens_sent, len(self.tokens))
        text = (self.message["content"] if self.finish else self._settled())[self._text_sent :]
        self._text_sent += len(text)
        self._tokens_sent = places.stop
        return text, places

    def _text(self) -> str:
        given = self.prompt.tokens[: len(self.prompt.tokens) - len(self.prompt.forced)]
        text = self.chat.decode_reply(given, [*self.prompt.forced, *self.tokens])
        return text[: _first(text, self.prompt.stops)]

    def _settled(self) -> str:
        """What no later token can change: not half a character, a stop string or a call."""
        text = self._text().rstrip("\ufffd")
        openers = OPENERS.get(self.chat.tool_parser, ("",)) if self.prompt.tools else ()
        reasoning, answer = split_reasoning(text)
        text = reasoning + answer[: _first(answer, openers)]
        halves = [mark[:i] for mark in (*openers, *self.prompt.stops) for i in range(1, len(mark))]
        text = text[: len(text) - max((len(h) for h in halves if text.endswith(h)), default=0)]
        return text.rstrip() if openers else text


def _first(text: str, marks: Sequence[str]) -> int:
    return min((text.index(mark) for mark in marks if mark in text), default=len(text))
