"""The routes that the Tinker SDK calls."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from google.protobuf.message import DecodeError
from tinker.proto.tinker_public_pb2 import ForwardBackwardRequest

from stemloop.model.resolve import ADAPTER_CONFIG
from stemloop.records import Json
from stemloop.serving.open_sessions import outcome_of
from stemloop.serving.openai_errors import Answer, Problem
from stemloop.serving.tinker import checkpoints, schemas
from stemloop.serving.tinker import training as models
from stemloop.serving.tinker.clients import failure
from stemloop.serving.tinker.service import TinkerService
from stemloop.serving.tinker.unsupported import unsupported_routes
from stemloop.utils.files import read_json, remove_folder

POLL = 10.0  # seconds; the SDK waits for 45
DATUM_OVERHEAD = 256  # bytes, which the SDK's estimate of a chunk's size leaves out
PROTOBUF = "application/x-protobuf"
UNEMBED = "This Stemloop server ignores train_unembed: its adapters cover attention and the MLP."


def tinker_routes(service: TinkerService, max_body: int) -> list[APIRouter]:
    router = APIRouter(prefix="/api/v1", tags=["tinker"])
    _add_sessions(router, service, max_body)
    _add_training(router, service)
    _add_sampling(router, service)
    _add_checkpoints(router, service)
    return [router, unsupported_routes("Stemloop lacks this part of the Tinker protocol")]


def _add_sessions(router: APIRouter, service: TinkerService, max_body: int) -> None:
    @router.post("/client/config")
    async def client_config() -> Json:
        return {
            "parallel_fwdbwd_chunks": True,
            "fwdbwd_max_chunk_bytes_count": max_body // 2,
            "fwdbwd_max_chunk_len": max_body // 2 // DATUM_OVERHEAD,
        }

    @router.post("/client/dynamic_config")
    async def dynamic_config() -> Json:
        return {}

    @router.post("/telemetry")
    async def drop_telemetry() -> Json:
        return {"status": "accepted"}

    @router.get("/healthz")
    async def healthz() -> Json:
        return {"status": "ok"}

    @router.get("/get_server_capabilities")
    async def capabilities() -> Json:
        host = service.host
        own = {"max_context_length": host.limits.context, "trainable": True, "sampleable": True}
        return {"supported_models": [{"model_name": host.names[0], **own}]}

    @router.post("/create_session")
    async def create_session() -> Json:
        return {"session_id": service.open(), "warning_message": UNEMBED}

    @router.post("/session_heartbeat")
    async def heartbeat(asked: schemas.InSession) -> Json:
        try:
            service.client(asked.session_id)
        except Problem as gone:  # on 410 the SDK stops sending them
            raise Problem(
                410 if gone.status == 404 else gone.status, str(gone), gone.code
            ) from gone
        return {}

    @router.post("/sessions/{session_id}/finish")
    async def finish(session_id: str) -> Json:
        service.finish(session_id)
        return {}

    @router.post("/retrieve_future")
    async def retrieve_future(asked: schemas.Retrieve) -> Response:
        try:
            if (result := service.client(asked.request_id).results.get(asked.request_id)) is None:
                raise Problem(404, "no such request, or its result has expired")
        except Problem as unknown:
            return Answer(failure(unknown))
        await asyncio.wait([asyncio.wrap_future(result)], timeout=POLL)
        if not result.done():
            return Answer({"type": "try_again", "queue_state": "active"}, 408)
        if isinstance(body := result.result(), bytes):
            return Response(body, media_type=PROTOBUF)
        return Answer(body)


def _add_training(router: APIRouter, service: TinkerService) -> None:
    @router.post("/create_model")
    async def create_model(asked: schemas.CreateModel) -> Json:
        return service.create(asked)

    @router.post("/load_weights")
    async def load_weights(asked: schemas.LoadWeights) -> Json:
        return service.create(asked)

    @router.post("/get_info")
    async def get_info(asked: schemas.OfModel) -> Json:
        model, source = service.model(asked.model_id), service.host.source
        policy = (await outcome_of(model.trainee)).learner.policy
        words = source if source.tokenizer_folder == source.folder else source.root
        data = {"model_name": model.base_model, "arch": policy.core.config.model_type}
        return {
            "model_id": asked.model_id,
            "model_name": model.base_model,
            "model_data": data | {"tokenizer_id": words.address},
            "is_lora": True,
            "lora_rank": policy.model.peft_config["default"].r,
        }

    binary: dict[str, Any] = {PROTOBUF: {"schema": {"type": "string", "format": "binary"}}}

    @router.post("/forward_backward", openapi_extra={"requestBody": {"content": binary}})
    async def forward_backward(request: Request) -> Json:
        try:
            asked = ForwardBackwardRequest.FromString(await request.body())
        except DecodeError as error:
            raise Problem(400, "the body is not protobuf; upgrade the tinker package") from error
        return service.train(asked.model_id, asked.seq_id, asked)

    @router.post("/optim_step")
    async def optim_step(asked: schemas.OptimStep) -> Json:
        return service.train(asked.model_id, asked.seq_id, partial(models.optim_step, asked))

    @router.post("/save_weights")
    async def save_weights(asked: schemas.SaveWeights) -> Json:
        work = partial(models.save, asked.model_id, "weights", asked.path, asked.overwrite)
        return service.train(asked.model_id, asked.seq_id, work)

    @router.post("/save_weights_for_sampler")
    async def save_weights_for_sampler(asked: schemas.SaveForSampler) -> Json:
        if asked.path is None:
            work = partial(service.freeze, asked, service.client(asked.model_id))
        else:
            work = partial(models.save, asked.model_id, "sampler_weights", asked.path, False)
        return service.train(asked.model_id, asked.seq_id, work)

    @router.post("/save_weights_external", include_in_schema=False)
    async def save_weights_external(asked: schemas.Numbered) -> Json:
        """Refused in its turn, or the requests after it would wait for its number."""

        def refuse(_: object) -> Json:
            raise Problem(
                404, "this server lacks save_weights_external; its checkpoints are peft's"
            )

        return service.train(asked.model_id, asked.seq_id, refuse)


def _add_sampling(router: APIRouter, service: TinkerService) -> None:
    @router.post("/create_sampling_session")
    async def create_sampling_session(asked: schemas.CreateSampler) -> Json:
        work = partial(service.open_sampler, asked, service.client(asked.session_id))
        return await outcome_of(service.engine.call(work))

    @router.get("/samplers/{sampler_id}")
    async def get_sampler(sampler_id: str) -> Json:
        frozen = service.client(sampler_id).sampler(sampler_id)
        base_model = frozen.source.root.name
        return {"sampler_id": sampler_id, "base_model": base_model, "model_path": frozen.path}

    @router.post("/asample")
    async def asample(asked: schemas.Sample) -> Json:
        return service.sample(asked)


def _add_checkpoints(router: APIRouter, service: TinkerService) -> None:
    """Their folders are read and changed only in the engine's thread."""
    host, engine = service.host, service.engine

    @router.post("/weights_info")
    async def weights_info(asked: schemas.OfWeights) -> Json:
        def read() -> Json:
            return read_json(checkpoints.folder_of(host, asked.tinker_path) / ADAPTER_CONFIG)

        rank = (await outcome_of(engine.call(read)))["r"]
        own = {"is_lora": True, "lora_rank": rank, "train_unembed": False}
        return {"base_model": host.source.root.name, **own}

    @router.get("/training_runs/{model_id}/checkpoints")
    async def list_checkpoints(model_id: str) -> Json:
        found = engine.call(partial(checkpoints.listed, host, model_id))
        return {"checkpoints": await outcome_of(found)}

    @router.delete("/training_runs/{model_id}/checkpoints/{kind}/{name}")
    async def delete_checkpoint(model_id: str, kind: str, name: str) -> Json:
        path = checkpoints.path_for(model_id, kind, name)
        await outcome_of(engine.call(lambda: remove_folder(checkpoints.folder_of(host, path))))
        return {}
