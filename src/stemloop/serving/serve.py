"""`serve`: checks the options, and assembles the server from its parts."""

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
from stemloop.runs.registry import Registry, is_reference, parse_reference
from stemloop.serving.config import SamplingSettings, ServeConfig
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors
from stemloop.utils.files import check_writable, to_json
from stemloop.utils.secrets import redact

if TYPE_CHECKING:
    from fastapi import APIRouter

    from stemloop.model.policy import Policy
    from stemloop.serving.engine import Engine
    from stemloop.serving.served_model import ModelTarget, ModelWatcher, ServedModel

log = logging.getLogger("stemloop")


def serve(
    *,
    config: str | Path | None = None,
    on_ready: Callable[[Json], object] | None = None,
    **options: Unpack[ServeOptions],
) -> None:
    """Serve a model through an OpenAI-compatible API, until interrupted.

    `on_ready` is called with {"url", "model"} once the server answers requests.
    """
    with (
        show_progress(),
        translate_errors(),
        open_server(load_config(ServeConfig, config, options)) as address,
    ):
        with suppress(ValueError):  # only the main thread gets signals
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            # Also stop cleanly when the terminal closes, so sessions are saved. Not under nohup.
            if os.name == "posix" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                signal.signal(signal.SIGHUP, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            if on_ready:
                on_ready(address)
            threading.Event().wait()
        log.info("stopping, once the requests under way are answered")


@contextmanager
def open_server(config: ServeConfig) -> Iterator[Json]:
    """Run the server in other threads during the block, and yield its `url` and `model`."""
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "serve", "serve")
    from stemloop.serving.app import bind_socket, make_app, serve_in_thread

    key = _api_key(config)
    if config.train:
        check_writable(Path(config.checkpoints).expanduser(), folder=True)
    with ExitStack() as stack:
        listener = stack.enter_context(bind_socket(config.host, config.port))
        resolve_model(config.model, registry=config.registry)
        from stemloop.serving import routes
        from stemloop.serving.completions import ServerState
        from stemloop.serving.engine import Engine
        from stemloop.serving.metrics import Metrics
        from stemloop.serving.recorder import Recorder

        recorder = Recorder(Path(config.record).expanduser()) if config.record else None
        models = stack.enter_context(closing(_watch_model(config, ModelLoader(config))))
        engine = stack.enter_context(closing(Engine()))
        server = ServerState(engine, Metrics(), recorder, config.max_queue)
        routers = [
            routes.openai_routes(models, server),
            routes.recording_routes(recorder),
            routes.status_routes(models, server),
            *_training_routes(config, models.names, engine, stack),
        ]
        app = make_app(routers, key, config.max_body_bytes, server.metrics)
        url = stack.enter_context(serve_in_thread(app, listener))
        yield {"url": url, "model": models.names[0]}


def _training_routes(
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
    version = _find_target(config)
    source = resolve_model(version.name, registry=config.registry)
    config = config.with_defaults(version.tested)
    if source.name != config.model and is_reference(source.name):
        log.warning("sessions stay on %s, wherever %s moves", source.name, config.model)
        names = [source.name, *filter(None, [config.name])]
    shared = SharedModel(source, config, config.checkpoints, names, config.max_context)
    leases = create_session_leases(shared, engine, config.max_sessions, config.session_idle)
    stack.enter_context(closing(leases))
    sessions = training_routes(shared, engine, leases, config.max_body_bytes)
    try:
        require("tinker.proto.tinker_public_pb2", "tinker", "this server")
    except InputError as missing:
        return [sessions, no_tinker_routes(str(missing))]
    from stemloop.serving.tinker.routes import tinker_routes
    from stemloop.serving.tinker.service import TinkerService

    service = stack.enter_context(closing(TinkerService(shared, engine, leases)))
    return [sessions, *tinker_routes(service, config.max_body_bytes)]


def _api_key(config: ServeConfig) -> str | None:
    from stemloop.serving.middleware import is_loopback

    key = (config.api_key or os.environ.get("STEMLOOP_API_KEY", "")).strip() or None
    if key is None and not is_loopback(config.host):
        raise InputError(
            f"{config.host} can be reached from other machines, so it needs an API key: "
            "set STEMLOOP_API_KEY, or pass --api-key"
        )
    return key


def _watch_model(config: ServeConfig, loader: "ModelLoader") -> "ModelWatcher":
    from stemloop.serving.served_model import ModelWatcher

    given, names = config.model, [*filter(None, [config.name]), config.model]
    if not _in_registry(given):
        fixed = _find_target(config)
        return ModelWatcher(names, lambda: fixed, loader.load)
    names.append(parse_reference(given)[0])
    return ModelWatcher(names, lambda: _find_target(config), loader.load)


def _in_registry(model: str) -> bool:
    return is_reference(model) and not Path(model).exists()


def _find_target(config: ServeConfig) -> "ModelTarget":
    from stemloop.serving.served_model import ModelTarget

    if not _in_registry(config.model):
        return ModelTarget(config.model, SamplingSettings())
    reference, version = Registry(config.registry).find(config.model)
    return ModelTarget(reference, SamplingSettings.of(reference, version))


class ModelLoader:
    """Keeps the latest base model in memory, so that another adapter on it loads quickly."""

    def __init__(self, config: ServeConfig) -> None:
        self.config = config
        self._base: Policy | None = None

    def load(self, version: "ModelTarget") -> "ServedModel":
        from stemloop.model.hardware import release_memory
        from stemloop.model.loading import load_on_base
        from stemloop.sampler.sampler import local_sampler
        from stemloop.serving.served_model import ServedModel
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
        sampler = local_sampler(load_on_base(self._base, source, config.backend, None))
        # A model that can't answer fails here, not at the first request.
        sampler.sample([Request(chat.encode("Hello"), [0])], SamplingParams(2, 1.0, frozenset()))
        context = min(config.max_context or context, context)
        return ServedModel(name, source.fingerprint, chat, context, sampler, sampling)


def _check_unchanged(source: ModelSource, registry: Registry) -> None:
    if not source.matches(registry.find(source.name)[1].sha256):
        raise InputError(
            f"the files of {source.name}, or its base, have changed since its promotion"
        )
