"""The response bodies of /chat/completions and /completions, whole or as server-sent events."""

import secrets
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from stemloop.chat import tool_parsers
from stemloop.chat.messages import call_message, to_openai_message
from stemloop.chat.reasoning import CLOSE, OPEN, reasoning_and_answer
from stemloop.chat.template import ChatFormat
from stemloop.records import Json, split_reasoning
from stemloop.serving.openai_errors import ApiError, json_bytes
from stemloop.serving.openai_requests import ChatRequest, CompletionRequest, Prompt
from stemloop.serving.reasoning import with_reasoning_apart

MIN_LOGPROB = -9999.0  # OpenAI's log-prob for a token that can't occur


@dataclass
class Choice:
    """One reply to a request, from tokens to text and tool calls. Its lists may still grow."""

    index: int
    chat: ChatFormat
    prompt: Prompt
    tokens: Sequence[int]
    logprobs: Sequence[float]
    top_logprobs: Sequence[list[tuple[int, float]]] = ()
    is_chat: bool = True
    # Set by `end`: the reply as the model wrote it, and as the client gets it.
    written: Json = field(default_factory=dict)
    message: Json = field(default_factory=dict)
    finish: str | None = None
    _reasoning_sent: int = 0
    _answer_sent: int = 0
    _tokens_sent: int = 0

    def end(self, finish: str) -> None:
        parsed = tool_parsers.parse_reply(self._text(), self.prompt.tools, self.chat.tool_parser)
        self.written = call_message(parsed.content, parsed.calls[: self.prompt.max_calls])
        for call in self.written.get("tool_calls", []):
            call["id"] = f"call_{secrets.token_hex(12)}"
        self.message = with_reasoning_apart(self.written) if self.is_chat else self.written
        self.finish = "tool_calls" if parsed.calls and finish == "stop" else finish

    def take_new_text(self) -> tuple[str, str, range]:
        """The reasoning and answer that are ready to stream, and the indices of the new tokens."""
        indices = range(self._tokens_sent, len(self.tokens))
        text = self.written["content"] if self.finish else self._stable_text()
        reasoning, answer = reasoning_and_answer(text) if self.is_chat else ("", text)
        reasoning, answer = reasoning[self._reasoning_sent :], answer[self._answer_sent :]
        self._reasoning_sent += len(reasoning)
        self._answer_sent += len(answer)
        self._tokens_sent = indices.stop
        return reasoning, answer, indices

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens are reasoning, with its tags."""
        if not (self.is_chat and self._text().lstrip().startswith(OPEN)):
            return 0
        counts = range(len(self.tokens))
        return bisect_left(counts, True, key=lambda n: CLOSE in self._decode(self.tokens[:n]))

    def _decode(self, tokens: Sequence[int]) -> str:
        if self.is_chat:
            return self.chat.decode_reply(self.prompt.tokens, tokens)
        return self.chat.decode(self.chat.without_stop(tokens))

    def _text(self) -> str:
        text = self._decode(list(self.tokens))
        return text[: _find_first(text, self.prompt.stops)]

    def _stable_text(self) -> str:
        """The text so far, without any partial character, tag, stop string or tool call."""
        text = self._text().rstrip("\ufffd")
        openers = self.chat.syntax.openers if self.prompt.tools else ()
        reasoning, answer = split_reasoning(text)
        if self.is_chat and reasoning and OPEN.startswith(answer.lstrip()):
            answer = ""  # it may turn into more reasoning
        text = reasoning + answer[: _find_first(answer, openers)]
        text = _without_partial(text, [*openers, *self.prompt.stops])
        if self.is_chat and OPEN.startswith(text.lstrip()):
            return ""
        text = _without_partial(text, [CLOSE]) if self.is_chat else text
        return text.rstrip() if openers else text


def _without_partial(text: str, marks: Sequence[str]) -> str:
    starts = (mark[:i] for mark in marks for i in range(1, len(mark)))
    return text[: len(text) - max((len(s) for s in starts if text.endswith(s)), default=0)]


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
        read = sum(len(prompt.tokens) for prompt in prompts)
        written = sum(len(choice.tokens) for choice in self.choices)
        usage: Json = {"prompt_tokens": read, "completion_tokens": written}
        if reasoning := sum(choice.reasoning_tokens for choice in self.choices):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage | {"total_tokens": read + written}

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
        reasoning, text, indices = choice.take_new_text()
        texts = {"reasoning_content": reasoning, "content": text}
        delta: Json = {key: value for key, value in texts.items() if value}
        if calls := to_openai_message(choice.message).get("tool_calls"):
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)]
        entry = self._entry(choice, {"delta": delta} if self.is_chat else {"text": text}, indices)
        if delta or choice.finish or (indices and entry["logprobs"]):
            yield self._chunk([entry])

    def last_chunks(self) -> Iterator[bytes]:
        if self.request.stream_options.include_usage:
            yield self._chunk([], usage=self.usage)
        yield b"data: [DONE]\n\n"

    def error_chunk(self, error: ApiError) -> bytes:
        return sse_event(error.body)

    def _chunk(self, entries: list[Json], **more: Json) -> bytes:
        return sse_event(self._body("chat.completion.chunk", entries) | more)

    def _body(self, kind: str, entries: list[Json]) -> Json:
        kind = kind if self.is_chat else "text_completion"
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": entries}

    def _entry(self, choice: Choice, part: Json, indices: range) -> Json:
        logprobs = None
        if self.request.logprobs is not None and self.request.logprobs is not False:
            logprobs = (chat_logprobs if self.is_chat else _text_logprobs)(choice, indices)
        return {"index": choice.index, **part, "logprobs": logprobs, "finish_reason": choice.finish}


MakeBuilder = Callable[[Any, str, Sequence[Choice]], ResponseBuilder]


def sse_event(body: Json) -> bytes:
    # Some clients also split lines at Unicode's separators.
    line = json_bytes(body)
    for separator in "\x85\u2028\u2029":
        line = line.replace(separator.encode(), rb"\u%04x" % ord(separator))
    return b"data: " + line + b"\n\n"


def chat_logprobs(choice: Choice, indices: range) -> Json:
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
