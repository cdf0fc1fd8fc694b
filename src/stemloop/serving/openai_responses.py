"""The bodies of responses, whole or in chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate

from stemloop.chat.messages import to_openai_message
from stemloop.records import Json
from stemloop.serving.choices import Choice
from stemloop.serving.openai_errors import as_bytes
from stemloop.serving.openai_requests import ChatRequest, CompletionRequest

FLOOR = -9999.0  # OpenAI's log-prob for a token that can't occur


class Answers:
    """For one request."""

    def __init__(
        self, asked: ChatRequest | CompletionRequest, model: str, choices: Sequence[Choice]
    ) -> None:
        self.asked, self.model, self.choices = asked, model, choices
        self.is_chat = isinstance(asked, ChatRequest)
        self.id = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{secrets.token_hex(16)}"
        self.created = int(time.time())

    @property
    def usage(self) -> Json:
        prompts = [choice.prompt for choice in self.choices[:: self.asked.n]]
        read = sum(len(prompt.tokens) - len(prompt.forced) for prompt in prompts)
        written = sum(len(choice.tokens) + len(choice.prompt.forced) for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def whole(self) -> Json:
        entries = []
        for choice in self.choices:
            message = to_openai_message(choice.message)
            if "tool_calls" in message:
                message["content"] = message["content"] or None
            said = {"message": message} if self.is_chat else {"text": message["content"]}
            entries.append(self._entry(choice, said, range(len(choice.tokens))))
        return self._body("chat.completion", entries) | {"usage": self.usage}

    def opening(self) -> Iterator[bytes]:
        for choice in self.choices if self.is_chat else ():
            delta = {"delta": {"role": "assistant", "content": ""}}
            yield self._chunk([{"index": choice.index, **delta, "finish_reason": None}])

    def news(self, choice: Choice) -> Iterator[bytes]:
        text, places = choice.news()
        delta: Json = {"content": text} if text else {}
        if calls := to_openai_message(choice.message).get("tool_calls"):
            delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)]
        entry = self._entry(choice, {"delta": delta} if self.is_chat else {"text": text}, places)
        if delta or choice.finish or (places and entry["logprobs"]):
            yield self._chunk([entry])

    def closing(self) -> Iterator[bytes]:
        if self.asked.stream_options.include_usage:
            yield self._chunk([], usage=self.usage)
        yield b"data: [DONE]\n\n"

    def _chunk(self, entries: list[Json], **more: Json) -> bytes:
        return event(self._body("chat.completion.chunk", entries) | more)

    def _body(self, kind: str, entries: list[Json]) -> Json:
        kind = kind if self.is_chat else "text_completion"
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": entries}

    def _entry(self, choice: Choice, said: Json, places: range) -> Json:
        logprobs = None
        if self.asked.logprobs is not None and self.asked.logprobs is not False:
            logprobs = (_chat_logprobs if self.is_chat else _text_logprobs)(choice, places)
        return {"index": choice.index, **said, "logprobs": logprobs, "finish_reason": choice.finish}


def event(body: Json) -> bytes:
    # Some clients also split lines at Unicode's separators.
    line = as_bytes(body)
    for separator in "\x85\u2028\u2029":
        line = line.replace(separator.encode(), rb"\u%04x" % ord(separator))
    return b"data: " + line + b"\n\n"


def _chat_logprobs(choice: Choice, places: range) -> Json:
    def described(token: int, logprob: float) -> Json:
        text = choice.chat.decode([token])
        spelled = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, FLOOR), "bytes": spelled}

    return {
        "content": [
            described(choice.tokens[i], choice.logprobs[i])
            | {"top_logprobs": [described(*rival) for rival in _rivals(choice, i)]}
            for i in places
            if choice.tokens[i] not in choice.chat.stop
        ]
    }


def _text_logprobs(choice: Choice, places: range) -> Json:
    decode = choice.chat.decode
    shown = [i for i in places if choice.tokens[i] not in choice.chat.stop]
    texts = [decode([choice.tokens[i]]) for i in shown]
    offsets = accumulate(map(len, texts), initial=len(decode(choice.tokens[: places.start])))
    return {
        "tokens": texts,
        "token_logprobs": [max(choice.logprobs[i], FLOOR) for i in shown],
        "top_logprobs": [
            {decode([token]): max(value, FLOOR) for token, value in _rivals(choice, i)[::-1]}
            for i in shown
        ],
        "text_offset": list(offsets)[:-1],
    }


def _rivals(choice: Choice, place: int) -> list[tuple[int, float]]:
    return choice.top_logprobs[place] if choice.top_logprobs else []
