"""Assembling the application of `serve`: the model, the engine, and the routes that use them."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from fastapi import APIRouter, FastAPI

from stemloop.errors import InputError, require
from stemloop.model.resolve import resolve_model
from stemloop.runs.registry import is_reference
from stemloop.serving import routes, session_routes
from stemloop.serving.app import make_app
from stemloop.serving.completions import ServerState
from stemloop.serving.config import ServeConfig
from stemloop.serving.engine import Engine
from stemloop.serving.metrics import Metrics
from stemloop.serving.recorder import Recorder
from stemloop.serving.served_model import ModelWatcher, find_target
from stemloop.serving.session_routes import no_tinker_routes, no_training_routes
from stemloop.sessions.shared_model import SharedModel

log = logging.getLogger("stemloop")


def build_app(config: ServeConfig, key: str | None, stack: ExitStack) -> FastAPI:
    """Load the model and start the engine. Closing `stack` saves the sessions, and stops both."""
    recorder = Recorder(Path(config.record).expanduser()) if config.record else None
    models = stack.enter_context(closing(ModelWatcher(config)))
    engine = stack.enter_context(closing(Engine()))
    server = ServerState(engine, Metrics(), recorder, config.max_queue)
    routers = [
        routes.openai_routes(models, server),
        routes.recording_routes(recorder),
        routes.status_routes(models, server),
        *_training_routes(config, models.names, engine, stack),
    ]
    return make_app(routers, key, config.max_body_bytes, server.metrics)


def _training_routes(
    config: ServeConfig, names: list[str], engine: Engine, stack: ExitStack
) -> list[APIRouter]:
    if not config.train:
        return [no_training_routes(), no_tinker_routes("start this server with --train")]
    target = find_target(config)
    source = resolve_model(target.name, registry=config.registry)
    config = config.with_defaults(target.tested)
    if source.name != config.model and is_reference(source.name):
        log.warning("sessions stay on %s, wherever %s moves", source.name, config.model)
        names = [source.name, *filter(None, [config.name])]
    shared = SharedModel(source, config, config.checkpoints, names, config.max_context)
    stack.enter_context(closing(shared))
    leases = session_routes.create_leases(shared, engine, config.max_sessions, config.session_idle)
    stack.enter_context(closing(leases))
    sessions = session_routes.training_routes(shared, engine, leases, config.max_body_bytes)
    try:
        require("tinker.proto.tinker_public_pb2", "tinker", "this server")
    except InputError as missing:
        return [sessions, no_tinker_routes(str(missing))]
    from stemloop.serving.tinker.routes import tinker_routes
    from stemloop.serving.tinker.service import TinkerService

    service = stack.enter_context(closing(TinkerService(shared, engine, leases)))
    return [sessions, *tinker_routes(service, config.max_body_bytes)]
