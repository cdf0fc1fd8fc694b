"""The routes that the Tinker SDK calls."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from google.protobuf.message import DecodeError
from tinker.proto.tinker_public_pb2 import ForwardBackwardRequest

from stemloop.model.resolve import ADAPTER_CONFIG
from stemloop.records import Json
from stemloop.serving.open_sessions import wait_for
from stemloop.serving.openai_errors import ApiError, ApiResponse
from stemloop.serving.session_routes import no_tinker_routes
from stemloop.serving.tinker import checkpoints, schemas, training
from stemloop.serving.tinker.schemas import error_result
from stemloop.serving.tinker.service import TinkerService
from stemloop.utils.files import read_json, remove_folder

LONG_POLL_SECONDS = 10.0  # the SDK times out after 45
DATUM_OVERHEAD = 256  # bytes, which the SDK's estimate of a chunk's size leaves out
PROTOBUF = "application/x-protobuf"
UNEMBED_WARNING = (
    "This Stemloop server ignores train_unembed: its adapters cover attention and the MLP."
)


def tinker_routes(service: TinkerService, max_body: int) -> list[APIRouter]:
    router = APIRouter(prefix="/api/v1", tags=["tinker"])
    _add_sessions(router, service, max_body)
    _add_training(router, service)
    _add_sampling(router, service)
    _add_checkpoints(router, service)
    return [router, no_tinker_routes("Stemloop lacks this part of the Tinker protocol")]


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
        shared = service.shared
        extra = {"max_context_length": shared.limits.context, "trainable": True, "sampleable": True}
        return {"supported_models": [{"model_name": shared.names[0], **extra}]}

    @router.post("/create_session")
    async def create_session() -> Json:
        return {"session_id": service.open_client(), "warning_message": UNEMBED_WARNING}

    @router.post("/session_heartbeat")
    async def heartbeat(body: schemas.SessionRequest) -> Json:
        try:
            service.client(body.session_id)
        except ApiError as problem:  # on 410 the SDK stops sending them
            raise ApiError(
                410 if problem.status == 404 else problem.status, str(problem), problem.code
            ) from problem
        return {}

    @router.post("/sessions/{session_id}/finish")
    async def finish(session_id: str) -> Json:
        service.finish(session_id)
        return {}

    @router.post("/retrieve_future")
    async def retrieve_future(body: schemas.RetrieveFuture) -> Response:
        try:
            if (result := service.client(body.request_id).results.get(body.request_id)) is None:
                raise ApiError(404, "no such request, or its result has expired")
        except ApiError as problem:
            return ApiResponse(error_result(problem))
        await asyncio.wait([asyncio.wrap_future(result)], timeout=LONG_POLL_SECONDS)
        if not result.done():
            return ApiResponse({"type": "try_again", "queue_state": "active"}, 408)
        if isinstance(content := result.result(), bytes):
            return Response(content, media_type=PROTOBUF)
        return ApiResponse(content)


def _add_training(router: APIRouter, service: TinkerService) -> None:
    @router.post("/create_model")
    async def create_model(body: schemas.CreateModel) -> Json:
        return service.create_model(body)

    @router.post("/load_weights")
    async def load_weights(body: schemas.LoadWeights) -> Json:
        return service.create_model(body)

    @router.post("/get_info")
    async def get_info(body: schemas.ModelRequest) -> Json:
        model, source = service.model(body.model_id), service.shared.source
        policy = (await wait_for(model.worker)).learner.policy
        tokenizer_source = source if source.tokenizer_folder == source.folder else source.root
        data = {"model_name": model.base_model, "arch": policy.hf_model.config.model_type}
        return {
            "model_id": body.model_id,
            "model_name": model.base_model,
            "model_data": data | {"tokenizer_id": tokenizer_source.address},
            "is_lora": True,
            "lora_rank": policy.model.peft_config["default"].r,
        }

    binary: dict[str, Any] = {PROTOBUF: {"schema": {"type": "string", "format": "binary"}}}

    @router.post("/forward_backward", openapi_extra={"requestBody": {"content": binary}})
    async def forward_backward(request: Request) -> Json:
        try:
            body = ForwardBackwardRequest.FromString(await request.body())
        except DecodeError as error:
            raise ApiError(400, "the body is not protobuf; upgrade the tinker package") from error
        return service.enqueue(body.model_id, body.seq_id, body)

    @router.post("/optim_step")
    async def optim_step(body: schemas.OptimStep) -> Json:
        return service.enqueue(body.model_id, body.seq_id, partial(training.optim_step, body))

    @router.post("/save_weights")
    async def save_weights(body: schemas.SaveWeights) -> Json:
        work = partial(training.save, body.model_id, "weights", body.path, body.overwrite)
        return service.enqueue(body.model_id, body.seq_id, work)

    @router.post("/save_weights_for_sampler")
    async def save_weights_for_sampler(body: schemas.SaveForSampler) -> Json:
        if body.path is None:
            work = partial(service.snapshot_weights, body, service.client(body.model_id))
        else:
            work = partial(training.save, body.model_id, "sampler_weights", body.path, False)
        return service.enqueue(body.model_id, body.seq_id, work)

    @router.post("/save_weights_external", include_in_schema=False)
    async def save_weights_external(body: schemas.NumberedRequest) -> Json:
        """Refuse it through the queue, or later requests would wait for its sequence number."""

        def refuse(_: object) -> Json:
            raise ApiError(
                404, "this server lacks save_weights_external; its checkpoints are peft's"
            )

        return service.enqueue(body.model_id, body.seq_id, refuse)


def _add_sampling(router: APIRouter, service: TinkerService) -> None:
    @router.post("/create_sampling_session")
    async def create_sampling_session(body: schemas.CreateSampler) -> Json:
        work = partial(service.open_sampler, body, service.client(body.session_id))
        return await wait_for(service.engine.call(work))

    @router.get("/samplers/{sampler_id}")
    async def get_sampler(sampler_id: str) -> Json:
        weights = service.client(sampler_id).sampler(sampler_id)
        base_model = weights.source.root.name
        return {"sampler_id": sampler_id, "base_model": base_model, "model_path": weights.path}

    @router.post("/asample")
    async def asample(body: schemas.Sample) -> Json:
        return service.sample(body)


def _add_checkpoints(router: APIRouter, service: TinkerService) -> None:
    """Checkpoint folders are read and changed only in the engine's thread."""
    shared, engine = service.shared, service.engine

    @router.post("/weights_info")
    async def weights_info(body: schemas.WeightsInfo) -> Json:
        def read() -> Json:
            return read_json(checkpoints.find_folder(shared, body.tinker_path) / ADAPTER_CONFIG)

        rank = (await wait_for(engine.call(read)))["r"]
        extra = {"is_lora": True, "lora_rank": rank, "train_unembed": False}
        return {"base_model": shared.source.root.name, **extra}

    @router.get("/training_runs/{model_id}/checkpoints")
    async def list_checkpoints(model_id: str) -> Json:
        found = engine.call(partial(checkpoints.list_checkpoints, shared, model_id))
        return {"checkpoints": await wait_for(found)}

    @router.delete("/training_runs/{model_id}/checkpoints/{kind}/{name}")
    async def delete_checkpoint(model_id: str, kind: str, name: str) -> Json:
        path = checkpoints.tinker_path(model_id, kind, name)
        await wait_for(engine.call(lambda: remove_folder(checkpoints.find_folder(shared, path))))
        return {}
