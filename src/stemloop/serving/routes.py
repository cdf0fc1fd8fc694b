"""The routes of `serve`."""

import asyncio
import time
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from stemloop.records import Json
from stemloop.serving.completions import Completion, Desk
from stemloop.serving.openai_errors import Problem
from stemloop.serving.openai_requests import Asked, ChatRequest, CompletionRequest, Feedback
from stemloop.serving.otlp import read_export
from stemloop.serving.prompts import chat_prompt, text_prompts
from stemloop.serving.recorder import Recorder
from stemloop.serving.served_model import Models, Served
from stemloop.utils.secrets import redact

A = TypeVar("A", bound=Asked)


def with_defaults(asked: A, served: Served) -> A:
    """The server's settings, where the request has none of its own."""
    defaults: Json = {"temperature": served.sampling.temperature}
    if served.sampling.max_new_tokens:
        defaults["max_tokens"] = None  # in place of the 16 of /completions
    return asked.model_copy(
        update={key: value for key, value in defaults.items() if key not in asked.model_fields_set}
    )


def openai_routes(models: Models, desk: Desk) -> APIRouter:
    router, created = APIRouter(prefix="/v1"), int(time.time())

    def served_as(name: str | None) -> Served:
        served = models.current
        if name is not None and name not in (*models.names, served.name):
            cause = f"the model {name[:200]!r} does not exist; this server has {models.names[0]!r}"
            raise Problem(404, cause, "model_not_found", "model")
        return served

    def admit(asked: Asked) -> tuple[Served, float]:
        desk.check_room(asked.n)
        return served_as(asked.model), time.perf_counter()

    def card(name: str) -> Json:
        served = served_as(name)
        own: Json = {"root": served.name, "max_model_len": served.context}
        own["sampling"] = redact(served.sampling.model_dump())
        return {"id": name, "object": "model", "created": created, "owned_by": "stemloop", **own}

    @router.post("/chat/completions")
    async def chat(asked: ChatRequest) -> Response:
        served, began = admit(asked)
        asked, limit = with_defaults(asked, served), served.sampling.max_new_tokens
        prompt = await asyncio.to_thread(chat_prompt, asked, served.chat, served.context, limit)
        return Completion(desk, served, asked, [prompt], began)

    @router.post("/completions")
    async def complete(asked: CompletionRequest) -> Response:
        served, began = admit(asked)
        asked, limit = with_defaults(asked, served), served.sampling.max_new_tokens
        prompts = await asyncio.to_thread(text_prompts, asked, served.chat, served.context, limit)
        return Completion(desk, served, asked, prompts, began)

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card(models.names[0])]}

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        return card(name)

    return router


def recording_routes(recorder: Recorder | None) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def record() -> Recorder:
        if recorder is None:
            raise Problem(404, "this server records nothing; start it with --record FILE")
        return recorder

    @router.post("/feedback")
    def feedback(given: Feedback) -> Json:
        try:
            return record().attach(given)
        except ValueError as error:
            raise Problem(400, f"this feedback can't be stored: {error}") from error

    @router.post("/traces")
    async def traces(request: Request) -> Response:
        target, kind = record(), request.headers.get("content-type", "")
        try:
            export = await asyncio.to_thread(read_export, await request.body(), kind)
            await asyncio.to_thread(target.append, export)
        except ValueError as error:
            cause = str(error).removeprefix("not an OTLP export: ")
            raise Problem(400, f"not an OTLP export: {cause}") from error
        if "protobuf" in kind:  # an empty message says that all was taken
            return Response(b"", media_type="application/x-protobuf")
        return Response(b"{}", media_type="application/json")

    return router


def status_routes(models: Models, desk: Desk) -> APIRouter:
    router, engine = APIRouter(), desk.engine
    for name, text, read in (
        ("replies_running", "Replies being sampled", lambda: len(engine.running)),
        ("replies_queued", "Replies that hold a place in the queue", lambda: desk.taken),
        ("computed_tokens", "Tokens run through the model so far", lambda: engine.computed_tokens),
        ("model_switches", "Times that the alias was followed", lambda: models.switches),
        ("model_behind", "1 while the alias's model fails to load", lambda: bool(models.failure)),
    ):
        desk.metrics.gauge(name, text).set_function(read)

    @router.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(desk.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
