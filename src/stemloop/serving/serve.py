"""`serve`: check everything, then put the server together."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from stemloop.config_loader import load_config
from stemloop.errors import InputError, require
from stemloop.model.chat_format import load_chat_format
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.options import ServeOptions
from stemloop.records import Json, Request, SamplingParams
from stemloop.runs.registry import Registry, is_reference, parse
from stemloop.serving.config import SamplingSettings, ServeConfig
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors
from stemloop.utils.files import check_writable, to_json
from stemloop.utils.secrets import redact

if TYPE_CHECKING:
    from fastapi import APIRouter

    from stemloop.model.policy import Policy
    from stemloop.serving.engine import Engine
    from stemloop.serving.served_model import Models, Served, Version

log = logging.getLogger("stemloop")


def serve(
    *,
    config: str | Path | None = None,
    on_ready: Callable[[Json], object] | None = None,
    **options: Unpack[ServeOptions],
) -> None:
    """Serve a model with OpenAI's routes, until interrupted.

    `on_ready` gets {"url", "model"} once requests are being answered.
    """
    with (
        show_progress(),
        translate_errors(),
        serving(load_config(ServeConfig, config, options)) as where,
    ):
        with suppress(ValueError):  # only the main thread gets signals
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            # A terminal that closes must not cost sessions their weights. nohup ignores it.
            if os.name == "posix" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                signal.signal(signal.SIGHUP, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            if on_ready:
                on_ready(where)
            threading.Event().wait()
        log.info("stopping, once the requests under way are answered")


@contextmanager
def serving(config: ServeConfig) -> Iterator[Json]:
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "serve", "serve")
    from stemloop.serving.app import listening, make_app, reserve

    key = _key(config)
    if config.train:
        check_writable(Path(config.checkpoints).expanduser(), folder=True)
    with ExitStack() as stack:
        listener = stack.enter_context(reserve(config.host, config.port))
        resolve_model(config.model, registry=config.registry)
        from stemloop.serving import routes
        from stemloop.serving.completions import Desk
        from stemloop.serving.engine import Engine
        from stemloop.serving.metrics import Metrics
        from stemloop.serving.recorder import Recorder

        recorder = Recorder(Path(config.record).expanduser()) if config.record else None
        models = stack.enter_context(closing(_models(config, Loader(config))))
        engine = stack.enter_context(closing(Engine()))
        desk = Desk(engine, Metrics(), recorder, config.max_queue)
        routers = [
            routes.openai_routes(models, desk),
            routes.recording_routes(recorder),
            routes.status_routes(models, desk),
            *_training(config, models.names, engine, stack),
        ]
        app = make_app(routers, key, config.max_body_bytes, desk.metrics)
        url = stack.enter_context(listening(app, listener))
        yield {"url": url, "model": models.names[0]}


def _training(
    config: ServeConfig, names: list[str], engine: "Engine", stack: ExitStack
) -> list["APIRouter"]:
    from stemloop.serving.session_routes import (
        create_session_leases,
        no_tinker_routes,
        no_training_routes,
        training_routes,
    )
    from stemloop.sessions.shared_model import SharedModel

    if not config.train:
        return [no_training_routes(), no_tinker_routes("start this server with --train")]
    version = _wanted(config)
    source, config = (
        resolve_model(version.name, registry=config.registry),
        config.with_defaults(version.tested),
    )
    if source.name != config.model and is_reference(source.name):
        log.warning("sessions stay on %s, wherever %s moves", source.name, config.model)
        names = [source.name, *filter(None, [config.name])]
    host = SharedModel(source, config, config.checkpoints, names, config.max_context)
    leases = create_session_leases(host, engine, config.max_sessions, config.session_idle)
    stack.enter_context(closing(leases))
    own = training_routes(host, engine, leases, config.max_body_bytes)
    try:
        require("tinker.proto.tinker_public_pb2", "tinker", "this server")
    except InputError as missing:
        return [own, no_tinker_routes(str(missing))]
    from stemloop.serving.tinker.routes import tinker_routes
    from stemloop.serving.tinker.service import TinkerService

    service = stack.enter_context(closing(TinkerService(host, engine, leases)))
    return [own, *tinker_routes(service, config.max_body_bytes)]


def _key(config: ServeConfig) -> str | None:
    from stemloop.serving.middleware import is_loopback

    key = (config.api_key or os.environ.get("STEMLOOP_API_KEY", "")).strip() or None
    if key is None and not is_loopback(config.host):
        raise InputError(
            f"{config.host} can be reached from other machines, so it needs an API key: "
            "set STEMLOOP_API_KEY, or pass --api-key"
        )
    return key


def _models(config: ServeConfig, loader: "Loader") -> "Models":
    from stemloop.serving.served_model import Models

    given, names = config.model, [*filter(None, [config.name]), config.model]
    if not _in_registry(given):
        fixed = _wanted(config)
        return Models(names, lambda: fixed, loader.load)
    return Models([*names, parse(given)[0]], lambda: _wanted(config), loader.load)


def _in_registry(model: str) -> bool:
    return is_reference(model) and not Path(model).exists()


def _wanted(config: ServeConfig) -> "Version":
    from stemloop.serving.served_model import Version

    if not _in_registry(config.model):
        return Version(config.model, SamplingSettings())
    reference, version = Registry(config.registry).find(config.model)
    return Version(reference, SamplingSettings.of(reference, version))


class Loader:
    """Holds on to the latest base model, so that another adapter on it is quick to load."""

    def __init__(self, config: ServeConfig) -> None:
        self.config = config
        self._base: Policy | None = None

    def load(self, version: "Version") -> "Served":
        from stemloop.model.hardware import release_memory
        from stemloop.model.loading import on_base
        from stemloop.sampler.sampler import local_sampler
        from stemloop.serving.served_model import Served
        from stemloop.sessions.shared_model import load_base_policy

        name, config = version.name, self.config.with_defaults(version.tested)
        source = resolve_model(name, registry=config.registry)
        sampling = config.sampling
        if sampling.temperature is None:
            sampling = sampling.model_copy(update={"temperature": 1.0})
        shown = sampling.model_dump(exclude_defaults=True)
        log.info("loading %s, with %s", name, to_json(redact(shown)))
        if is_reference(source.name):
            _check_unchanged(source, Registry(config.registry))
        release_memory()
        chat, context = load_chat_format(source, config, uses_tools=True)
        self._base = load_base_policy(source, chat.tokenizer, config.backend)
        sampler = local_sampler(on_base(self._base, source, config.backend, None))
        # A model that can't answer fails here, not at the first request.
        sampler.sample([Request(chat.encode("Hello"), [0])], SamplingParams(2, 1.0, frozenset()))
        context = min(config.max_context or context, context)
        return Served(name, source.fingerprint, chat, context, sampler, sampling)


def _check_unchanged(source: ModelSource, registry: Registry) -> None:
    if not source.matches(registry.find(source.name)[1]["sha256"]):
        raise InputError(
            f"the files of {source.name}, or its base, have changed since its promotion"
        )
