"""The routes below /v1/sessions, which `stemloop.connect` and the remote backend call."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import FileResponse

from stemloop.chat.json_text import dumps
from stemloop.records import Json
from stemloop.serving.engine import Engine
from stemloop.serving.open_sessions import Lease, Leases, wait_for
from stemloop.serving.openai_errors import ApiError
from stemloop.sessions import messages
from stemloop.sessions.shared_model import SharedModel
from stemloop.sessions.worker import SessionWorker
from stemloop.workers.validation import Message

log = logging.getLogger("stemloop")

MAX_FILE_BYTES = 2**33
FILE_NAMES = messages.ADAPTER_FILES + messages.OPTIMIZER_FILES + messages.TOKENIZER_FILES

Id = Annotated[str, Path(pattern=r"^[A-Za-z0-9_-]{16,64}$", description="Random; yours to choose.")]
Number = Annotated[int | None, Query(ge=1, description="Rises with each operation of the session.")]
FileName = Literal[FILE_NAMES]  # type: ignore[valid-type]


@dataclass
class OpenSession:
    worker: Future[SessionWorker]
    autosave_name: str  # the checkpoint that gets its unsaved updates when it expires
    latest: tuple[int, str, Future[Any]] | None = None  # (number, operation, result), for a retry


def create_leases(
    model: SharedModel, engine: Engine, limit: int, idle_seconds: float
) -> Leases[OpenSession]:
    def save(session: OpenSession) -> None:
        """Runs in the engine's thread, after the session's earlier requests."""
        if not session.worker.exception() and (worker := session.worker.result()).unsaved:
            worker.save(messages.Save(name := session.autosave_name))
            log.info("saved a session's latest weights to %s", model.checkpoint_path(name))

    def advice(session: str) -> str:
        if model.checkpoint_path(name := _autosave_name(session)).exists():
            return (
                f"Its weights and optimizer were saved on the server, as of its last optim_step. "
                f"To go on, open a new session and call load({name!r}); "
                "for a run, repeat its command"
            )
        return "Open another and load what you saved or, for a run, repeat its command"

    return Leases(
        limit, idle_seconds, lambda each: engine.call(lambda: save(each)).result(), advice
    )


def _autosave_name(session: str) -> str:
    return f"autosave-{session}"


def training_routes(
    model: SharedModel, engine: Engine, leases: Leases[OpenSession], max_body: int
) -> APIRouter:
    router = APIRouter(prefix="/v1/sessions/{session}")

    @router.put("")
    async def open_session(session: Id, body: messages.Open) -> Json:
        def create() -> Lease[OpenSession]:
            if model.checkpoint_path(_autosave_name(session)).exists():  # the id has been used
                raise leases.not_found(session)
            worker = engine.call(lambda: SessionWorker(model, body))
            return Lease(OpenSession(worker, _autosave_name(session)), worker)

        lease = leases.add(session, create)
        try:
            await wait_for(lease.value.worker)
        except Exception:
            leases.end(session)
            raise
        root, limits = model.source.root, model.limits
        terms = root.name, root.fingerprint, max_body, leases.idle_seconds
        return vars(messages.Opened(limits.vocabulary, limits.context, *terms))

    @router.delete("")
    async def close_session(session: Id) -> Json:
        return {"closed": leases.end(session)}

    def add_route(kind: type[Message], key: str | None) -> None:
        operation = kind.operation()

        @router.post(f"/{operation}", name=operation)
        async def handle(session: Id, body: kind, number: Number = None) -> Response:  # type: ignore[valid-type]
            lease = leases.get(session)
            worker, latest = lease.value.worker, lease.value.latest
            if number and latest and number <= latest[0]:
                if (number, operation) != latest[:2]:
                    cause = f"operation {latest[0]} has been made since; count on from it"
                    raise ApiError(409, cause)
                result = latest[2]
            else:
                lease.track(result := engine.call(lambda: worker.result().handle(body)))
                lease.value.latest = (number, operation, result) if number else latest
            reply = await wait_for(result)
            return Response(dumps({key: reply} if key else reply), media_type="application/json")

    for kind, key in messages.ROUTES.items():
        add_route(kind, key)

    @router.get("/files/{name}")
    async def fetch_file(session: Id, name: FileName) -> Response:
        worker = await wait_for(leases.get(session).value.worker)
        if not (file := worker.transfer_folder / name).exists():
            raise ApiError(404, f"{name} has not been packed")
        return FileResponse(file, media_type="application/octet-stream")

    @router.put("/files/{name}")
    async def send_file(
        session: Id, name: FileName, request: Request, offset: Annotated[int, Query(ge=0)] = 0
    ) -> Json:
        worker, part = await wait_for(leases.get(session).value.worker), await request.body()
        if offset + len(part) > MAX_FILE_BYTES:
            raise ApiError(413, f"a file may hold {MAX_FILE_BYTES:,} bytes")
        with (worker.transfer_folder / name).open("ab") as file:
            if offset > file.tell():
                raise ApiError(409, f"{name} has only {file.tell()} bytes so far")
            file.truncate(offset)
            file.write(part)
        return {"bytes": offset + len(part)}

    return router


def no_training_routes() -> APIRouter:
    """What a server without --train answers to `stemloop.connect`."""
    router = APIRouter(include_in_schema=False)

    @router.put("/v1/sessions/{session}")
    async def refuse(session: str) -> None:
        raise ApiError(404, "this server does not train; start it with --train")

    return router


def no_tinker_routes(cause: str) -> APIRouter:
    """Answers every request of the Tinker SDK that no other route has taken."""
    router = APIRouter(include_in_schema=False)

    @router.api_route("/api/v1/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def refuse(rest: str, request: Request) -> None:
        # Not 501: the SDK retries any 5xx for minutes.
        raise ApiError(404, f"{request.method} /api/v1/{rest[:200]}: {cause}")

    return router
