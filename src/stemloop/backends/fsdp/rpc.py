"""What passes between the driver and the processes that hold the model. All of it is JSON."""

import json
import logging
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, StemloopError
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.records import Json, SamplingParams

log = logging.getLogger("stemloop")


class Team(ABC):
    """The ranks, however they were started."""

    size: int
    busy = False  # it stays so after an order that failed or was cut off

    def call(self, order: str, arguments: Sequence[Json]) -> list[Any]:
        """Run a method of `Rank` on every rank at once, each with its own arguments."""
        if self.busy:  # the answers to that order would be taken for this one's
            raise StemloopError("the ranks were stopped midway, so they can't save a checkpoint")
        with nullcontext() if order == "load" else _interrupts_wait():
            self.busy = True
            results = self._call(order, arguments)
            self.busy = False
        return results

    @abstractmethod
    def _call(self, order: str, arguments: Sequence[Json]) -> list[Any]: ...

    @abstractmethod
    def close(self) -> None: ...


@contextmanager
def _interrupts_wait() -> Iterator[None]:
    """The first one is raised at the end, when the ranks are free to save a last checkpoint."""
    held: list[KeyboardInterrupt] = []
    handlers: dict[int, Any] = {}

    def hold(number: int, frame: object) -> None:
        try:
            handlers[number](number, frame)
        except KeyboardInterrupt as interrupt:
            if held:
                raise
            held.append(interrupt)
            log.warning("stopping once the ranks have answered; interrupt again to stop now")

    if threading.current_thread() is threading.main_thread():
        numbers = signal.SIGINT, signal.SIGTERM
        handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            raise held[0]


def to_all(team: Team, order: str, **arguments: Any) -> Any:
    return team.call(order, [arguments] * team.size)[0]


@dataclass(frozen=True)
class Recipe:
    """How another process loads the run's model."""

    source: ModelSource
    backend: BackendConfig
    lora: LoraConfig | None
    seed: int

    def packed(self) -> Json:
        lora = self.lora and self.lora.model_dump()
        backend = self.backend.model_dump()
        return {"source": _packed(self.source), "backend": backend, "lora": lora, "seed": self.seed}

    @classmethod
    def of(cls, packed: Json) -> "Recipe":
        lora = packed["lora"] and LoraConfig(**packed["lora"])
        backend = BackendConfig(**packed["backend"])
        return cls(_found(*packed["source"]), backend, lora, packed["seed"])


def _packed(source: ModelSource) -> list[Any]:
    return [source.name, str(source.folder), source.on_hub, source.base and _packed(source.base)]


def _found(name: str, folder: str, on_hub: bool, base: list[Any] | None) -> ModelSource:
    if on_hub:  # each machine has its own cache
        return resolve_model(name)
    return ModelSource(name, shared(folder), False, _found(*base) if base else None)


def shared(folder: str) -> Path:
    if not Path(folder).is_dir():
        raise InputError(f"another node can't see {folder}: put it on storage that all nodes share")
    return Path(folder)


def request(key: int, prompt: Sequence[int], seed: int, params: SamplingParams) -> list[Any]:
    return [key, list(prompt), seed, vars(params) | {"stop": sorted(params.stop)}]


def encoded(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=list).encode()  # with NaN, if need be
