"""The interface of a transport, and the MessagePack encoding used between our own processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel

from stemloop.records import ForwardBackwardOutput
from stemloop.workers.errors import WorkerFailure, unwrap
from stemloop.workers.messages import Generate, Generated, PromptGroup, Sync
from stemloop.workers.validation import Message

R = TypeVar("R")

# Takes a worker's number, and its finished replies or the error that ends all its replies.
Deliver = Callable[[int, Generated | Exception], None]


class Transport(ABC):
    """Carries requests to `size` workers, and their replies back."""

    size = 1
    sampling_seconds: float | None = None  # the time limit of each `Generate`

    @abstractmethod
    def call(self, requests: Sequence[Message], reply: type[R]) -> list[R]:
        """Send each worker its request, and wait for all replies. A worker's error is raised."""

    @abstractmethod
    def close(self) -> None: ...

    def query(self, request: Message, reply: type[R]) -> R:
        """Send the same request to every worker, and return the first worker's reply."""
        return self.call([request] * self.size, reply)[0]

    def send(self, request: Message) -> None:
        self.query(request, object)

    def generate(self, prompts: list[list[PromptGroup]], deliver: Deliver) -> bool:
        requests = [Generate(groups, self.sampling_seconds) for groups in prompts]
        for worker, generated in enumerate(self.call(requests, Generated)):
            deliver(worker, generated)
        return True

    def sync(self, version: int) -> None:
        self.send(Sync(version))


def merge_outputs(parts: Sequence[ForwardBackwardOutput]) -> ForwardBackwardOutput:
    return ForwardBackwardOutput(
        loss=sum((part.loss for part in parts), 0.0),
        logprobs=[row for part in parts for row in part.logprobs],
        flat_tokens=sum(part.flat_tokens for part in parts),
        computed_tokens=sum(part.computed_tokens for part in parts),
    )


def to_plain(value: Any) -> Any:
    """Convert a value that msgspec can't encode: a config, a path, a range or an array."""
    if isinstance(value, BaseModel):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, Path) else list(value)


def _from_plain(kind: Any, value: Any) -> Any:
    if issubclass(kind, BaseModel):
        return kind.model_validate(value)
    return Path(value) if kind is Path else value


def decode(payload: bytes | msgspec.Raw, kind: Any) -> Any:
    return msgspec.msgpack.decode(payload, type=kind, dec_hook=_from_plain)


def encode_request(request: Message) -> bytes:
    return msgspec.msgpack.encode((request.operation(), request), enc_hook=to_plain)


def encode_reply(result: object) -> bytes:
    reply = (result, None) if isinstance(result, WorkerFailure) else (None, result)
    return msgspec.msgpack.encode(reply, enc_hook=to_plain)


def decode_reply(payload: bytes, reply: type[R]) -> R:
    """Return the worker's result, or raise its error."""
    failure, body = decode(payload, tuple[WorkerFailure | None, msgspec.Raw])
    result: R = unwrap(failure or decode(body, reply))
    return result
