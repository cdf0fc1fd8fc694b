"""The response bodies of the OpenAI routes, whole or as a stream of server-sent events."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from stemloop.chat import tool_parsers
from stemloop.chat.messages import call_message, split_reasoning, to_openai_message
from stemloop.chat.template import ChatFormat
from stemloop.records import Json
from stemloop.serving.openai_errors import json_bytes
from stemloop.serving.openai_requests import ChatRequest, CompletionRequest, Prompt

MIN_LOGPROB = -9999.0  # OpenAI's log-prob for a token that can't occur
# Text that may start a tool call, by parser. A stream holds it back. With other parsers, a stream
# holds back the whole reply.
TOOL_CALL_OPENERS: dict[Any, tuple[str, ...]] = {
    tool_parsers.parse_hermes: ("<tool_call>",),
    tool_parsers.parse_qwen_xml: ("<tool_call>",),
    tool_parsers.parse_mistral: ("[TOOL_CALLS]",),
    tool_parsers.parse_llama: ("<|python_tag|>", "{"),
}


@dataclass
class Choice:
    """One reply to a request, from tokens to text and tool calls. Its lists may still grow."""

    index: int
    chat: ChatFormat
    prompt: Prompt
    tokens: Sequence[int]
    logprobs: Sequence[float]
    top_logprobs: Sequence[list[tuple[int, float]]] = ()
    message: Json = field(default_factory=dict)  # set by `end`
    finish: str | None = None
    _text_sent: int = 0
    _tokens_sent: int = 0

    def end(self, finish: str) -> None:
        parsed = tool_parsers.parse_reply(self._text(), self.prompt.tools, self.chat.tool_parser)
        self.message = call_message(parsed.content, parsed.calls[: self.prompt.max_calls])
        for call in self.message.get("tool_calls", []):
            call["id"] = f"call_{secrets.token_hex(12)}"
        self.finish = "tool_calls" if parsed.calls and finish == "stop" else finish

    def take_new_text(self) -> tuple[str, range]:
        """The text that is ready to stream, and the indices of the tokens since the last call."""
        indices = range(self._tokens_sent, len(self.tokens))
        text = (self.message["content"] if self.finish else self._stable_text())[self._text_sent :]
        self._text_sent += len(text)
        self._tokens_sent = indices.stop
        return text, indices

    def _text(self) -> str:
        given = self.prompt.tokens[: len(self.prompt.tokens) - len(self.prompt.forced)]
        text = self.chat.decode_reply(given, [*self.prompt.forced, *self.tokens])
        return text[: _find_first(text, self.prompt.stops)]

    def _stable_text(self) -> str:
        """The text so far, without any partial character, stop string or tool call at its end."""
        text = self._text().rstrip("\ufffd")
        openers = TOOL_CALL_OPENERS.get(self.chat.tool_parser, ("",)) if self.prompt.tools else ()
        reasoning, answer = split_reasoning(text)
        text = reasoning + answer[: _find_first(answer, openers)]
        starts = [mark[:i] for mark in (*openers, *self.prompt.stops) for i in range(1, len(mark))]
        text = text[: len(text) - max((len(h) for h in starts if text.endswith(h)), default=0)]
        return text.rstrip() if openers else text


def has_stop_string(chat: ChatFormat, tokens: Sequence[int], stops: Sequence[str]) -> bool:
    """Call this after each token. It decodes only the tail: a character is up to four tokens."""
    tail = chat.decode(tokens[-4 * max(map(len, stops)) - 1 :]) if stops else ""
    return any(stop in tail for stop in stops)


def _find_first(text: str, marks: Sequence[str]) -> int:
    return min((text.index(mark) for mark in marks if mark in text), default=len(text))


class ResponseBuilder:
    """Builds the response to one request from its choices."""

    def __init__(
        self, request: ChatRequest | CompletionRequest, model: str, choices: Sequence[Choice]
    ) -> None:
        self.request, self.model, self.choices = request, model, choices
        self.is_chat = isinstance(request, ChatRequest)
        self.id = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{secrets.token_hex(16)}"
        self.created = int(time.time())

    @property
    def usage(self) -> Json:
        prompts = [choice.prompt for choice in self.choices[:: self.request.n]]
        read = sum(len(prompt.tokens) - len(prompt.forced) for prompt in prompts)
        written = sum(len(choice.tokens) + len(choice.prompt.forced) for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def full_body(self) -> Json:
        entries = []
        for choice in self.choices:
            message = to_openai_message(choice.message)
            if "tool_calls" in message:
                message["content"] = message["content"] or None
            content = {"message": message} if self.is_chat else {"text": message["content"]}
            entries.append(self._entry(choice, content, range(len(choice.tokens))))
        return self._body("chat.completion", entries) | {"usage": self.usage}

    def first_chunks(self) -> Iterator[bytes]:
        for choice in self.choices if self.is_chat else ():
            delta = {"delta": {"role": "assistant", "content": ""}}
            yield self._chunk([{"index": choice.index, **delta, "finish_reason": None}])

    def new_chunks(self, choice: Choice) -> Iterator[bytes]:
        text, indices = choice.take_new_text()
        delta: Json = {"content": text} if text else {}
        if calls := to_openai_message(choice.message).get("tool_calls"):
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)]
        entry = self._entry(choice, {"delta": delta} if self.is_chat else {"text": text}, indices)
        if delta or choice.finish or (indices and entry["logprobs"]):
            yield self._chunk([entry])

    def last_chunks(self) -> Iterator[bytes]:
        if self.request.stream_options.include_usage:
            yield self._chunk([], usage=self.usage)
        yield b"data: [DONE]\n\n"

    def _chunk(self, entries: list[Json], **more: Json) -> bytes:
        return sse_event(self._body("chat.completion.chunk", entries) | more)

    def _body(self, kind: str, entries: list[Json]) -> Json:
        kind = kind if self.is_chat else "text_completion"
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": entries}

    def _entry(self, choice: Choice, part: Json, indices: range) -> Json:
        logprobs = None
        if self.request.logprobs is not None and self.request.logprobs is not False:
            logprobs = (_chat_logprobs if self.is_chat else _text_logprobs)(choice, indices)
        return {"index": choice.index, **part, "logprobs": logprobs, "finish_reason": choice.finish}


def sse_event(body: Json) -> bytes:
    # Some clients also split lines at Unicode's separators.
    line = json_bytes(body)
    for separator in "\x85\u2028\u2029":
        line = line.replace(separator.encode(), rb"\u%04x" % ord(separator))
    return b"data: " + line + b"\n\n"


def _chat_logprobs(choice: Choice, indices: range) -> Json:
    def describe(token: int, logprob: float) -> Json:
        text = choice.chat.decode([token])
        utf8 = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, MIN_LOGPROB), "bytes": utf8}

    return {
        "content": [
            describe(choice.tokens[i], choice.logprobs[i])
            | {"top_logprobs": [describe(*top) for top in _top(choice, i)]}
            for i in indices
            if choice.tokens[i] not in choice.chat.stop
        ]
    }


def _text_logprobs(choice: Choice, indices: range) -> Json:
    decode = choice.chat.decode
    shown = [i for i in indices if choice.tokens[i] not in choice.chat.stop]
    texts = [decode([choice.tokens[i]]) for i in shown]
    offsets = accumulate(map(len, texts), initial=len(decode(choice.tokens[: indices.start])))
    return {
        "tokens": texts,
        "token_logprobs": [max(choice.logprobs[i], MIN_LOGPROB) for i in shown],
        "top_logprobs": [
            {decode([token]): max(value, MIN_LOGPROB) for token, value in _top(choice, i)[::-1]}
            for i in shown
        ],
        "text_offset": list(offsets)[:-1],
    }


def _top(choice: Choice, index: int) -> list[tuple[int, float]]:
    return choice.top_logprobs[index] if choice.top_logprobs else []
