"""The served model, and swapping it without downtime when its registry alias moves."""

import logging
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from stemloop.chat.template import ChatFormat
from stemloop.errors import InputError, first_line
from stemloop.model.chat_format import load_chat_format
from stemloop.model.hardware import release_memory
from stemloop.model.loading import load_on_base
from stemloop.model.resolve import resolve_model
from stemloop.records import Request, SamplingParams
from stemloop.runs.registry import Registry, is_reference, parse_reference
from stemloop.sampler.sampler import PlainSampler, local_sampler
from stemloop.serving.config import SamplingSettings, ServeConfig
from stemloop.sessions.shared_model import load_base_policy
from stemloop.utils.files import to_json
from stemloop.utils.secrets import redact
from stemloop.utils.timeouts import run_in_thread

log = logging.getLogger("stemloop")

POLL_SECONDS, RETRY_SECONDS = 0.5, 30.0


@dataclass(frozen=True)
class ModelTarget:
    """The model to serve, and its tested settings. If either changes, it is loaded again."""

    name: str
    tested: SamplingSettings


@dataclass(frozen=True)
class ServedModel:
    name: str
    sha256: str
    chat: ChatFormat
    context: int
    sampler: PlainSampler
    sampling: SamplingSettings  # for requests that don't give their own


def find_target(config: ServeConfig) -> ModelTarget:
    if not _in_registry(config.model):
        return ModelTarget(config.model, SamplingSettings())
    reference, version = Registry(config.registry).find(config.model)
    return ModelTarget(reference, SamplingSettings.of(reference, version))


def _in_registry(model: str) -> bool:
    return is_reference(model) and not Path(model).exists()


class ModelWatcher:
    """Holds the model in `current`. A thread polls the registry, and loads each new target.

    A request keeps the model that it started with, so a swap drops no request.
    """

    def __init__(self, config: ServeConfig) -> None:
        self._config, self._is_registered = config, _in_registry(config.model)
        self.names = [*filter(None, [config.name]), config.model]  # that requests may use
        if self._is_registered:
            self.names.append(parse_reference(config.model)[0])
        self._loaded = find_target(config)
        self.current = self._load(self._loaded)
        self.failure: str | None = None
        self.switches = 0
        self._failed: tuple[ModelTarget | None, float] = None, 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="alias", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        # FastAPI caches the routes for good, and they refer to this object. So let the model go.
        del self.current, self._base

    def _load(self, target: ModelTarget) -> ServedModel:
        # In a short-lived thread, so that torch's OpenMP pool for it ends too. While a second pool
        # exists, the engine's pool sleeps after every operation, which is slow.
        return run_in_thread(lambda: self._load_model(target))[0].result()

    def _load_model(self, target: ModelTarget) -> ServedModel:
        name, config = target.name, self._config.with_defaults(target.tested)
        source = resolve_model(name, registry=config.registry)
        sampling = config.sampling
        if sampling.temperature is None:
            sampling = sampling.model_copy(update={"temperature": 1.0})
        shown = sampling.model_dump(exclude_defaults=True)
        log.info("loading %s, with %s", name, to_json(redact(shown)))
        if is_reference(source.name):
            _, version = Registry(config.registry).find(source.name)
            if not source.matches(version.sha256):
                raise InputError(
                    f"the files of {source.name}, or its base, have changed since its promotion"
                )
        release_memory()
        chat, context = load_chat_format(source, config, uses_tools=True)
        # Keep the base in memory, so that another adapter on it loads quickly.
        self._base = load_base_policy(source, chat.tokenizer, config.backend)
        sampler = local_sampler(load_on_base(self._base, source, config.backend, None))
        # A model that can't answer fails here, not at the first request.
        sampler.sample([Request(chat.encode("Hello"), [0])], SamplingParams(2, 1.0, frozenset()))
        context = min(config.max_context or context, context)
        return ServedModel(name, source.fingerprint, chat, context, sampler, sampling)

    def _follow(self) -> None:
        while self._is_registered and not self._closed.wait(POLL_SECONDS):
            try:
                self._refresh()
            except Exception as error:
                if (cause := first_line(error)) != self.failure:
                    log.warning("still serving %s: %s", self.current.name, cause)
                self.failure = cause

    def _refresh(self) -> None:
        if (target := find_target(self._config)) != self._loaded:
            if target == self._failed[0] and time.monotonic() < self._failed[1]:
                return
            self._failed = target, time.monotonic() + RETRY_SECONDS
            self.current = self._load(target)
            self._loaded, self._failed, self.switches = target, (None, 0.0), self.switches + 1
            log.info("now serving %s", self.current.name)
        self.failure = None
