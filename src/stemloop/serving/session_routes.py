"""The routes of `serve --train`."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import FileResponse

from stemloop.records import Json
from stemloop.serving.engine import Engine
from stemloop.serving.open_sessions import Lease, Leases, outcome_of
from stemloop.serving.openai_errors import Answer, Problem
from stemloop.sessions import protocol as wire
from stemloop.sessions.shared_model import SharedModel
from stemloop.sessions.state import Trainee

log = logging.getLogger("stemloop")

Id = Annotated[str, Path(pattern=r"^[A-Za-z0-9_-]{16,64}$", description="Random; yours to choose.")]
Number = Annotated[int | None, Query(ge=1, description="Rises with each operation of the session.")]
File = Literal[
    "adapter_config.json",
    "adapter_model.safetensors",
    "optimizer.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
MOST_FILE_BYTES = 2**33


@dataclass
class Opened:
    trainee: Future[Trainee]
    autosave: str  # the checkpoint that gets its unsaved updates when it expires
    numbered: tuple[int, str, Future[Json]] | None = None  # the latest, for a retry to find


def create_session_leases(
    host: SharedModel, engine: Engine, most: int, idle: float
) -> Leases[Opened]:
    def save(opened: Opened) -> None:
        """In the engine's thread, after all that was asked of the session."""
        if not opened.trainee.exception() and (trainee := opened.trainee.result()).unsaved:
            trainee.save(wire.Save(name=opened.autosave))
            log.info("saved a session's latest weights to %s", host.checkpoint(opened.autosave))

    def advice(session: str) -> str:
        if host.checkpoint(name := _autosave(session)).exists():
            return (
                f"Its weights and optimizer were saved on the server, as of its last optim_step. "
                f"To go on, open a new session and call load({name!r}); "
                "for a run, repeat its command"
            )
        return "Open another and load what you saved or, for a run, repeat its command"

    return Leases(most, idle, lambda opened: engine.call(lambda: save(opened)).result(), advice)


def _autosave(session: str) -> str:
    return f"autosave-{session}"


def training_routes(
    host: SharedModel, engine: Engine, leases: Leases[Opened], max_body: int
) -> APIRouter:
    router = APIRouter(prefix="/v1/sessions/{session}")

    @router.put("")
    async def open_session(session: Id, asked: wire.Open) -> Json:
        def make() -> Lease[Opened]:
            if host.checkpoint(_autosave(session)).exists():  # its id has been used
                raise leases.gone(session)
            future = engine.call(lambda: Trainee(host, asked))
            return Lease(Opened(future, _autosave(session)), future)

        lease = leases.add(session, make)
        try:
            trainee = await outcome_of(lease.held.trainee)
        except Exception:
            leases.end(session)
            raise
        terms = {"protocol": wire.PROTOCOL, "max_body_bytes": max_body, "session_idle": leases.idle}
        return trainee.description | terms

    @router.delete("")
    async def close_session(session: Id) -> Json:
        return {"closed": leases.end(session)}

    def add(operation: str, kind: type[wire.Message]) -> None:
        async def perform(session: Id, asked: kind, number: Number = None) -> Response:  # type: ignore[valid-type]
            lease = leases.get(session)
            opened, latest = lease.held, lease.held.numbered
            if number and latest and number <= latest[0]:
                if (number, operation) != latest[:2]:
                    raise Problem(
                        409, f"operation {latest[0]} has been made since; count on from it"
                    )
                return Answer(await outcome_of(latest[2]))
            future = engine.call(lambda: getattr(opened.trainee.result(), operation)(asked))
            lease.work(future)
            opened.numbered = (number, operation, future) if number else latest
            return Answer(await outcome_of(future))

        router.post(f"/{operation}", name=operation)(perform)

    for operation, kind in wire.OPERATIONS.items():
        add(operation, kind)

    @router.get("/files/{name}")
    async def fetch_file(session: Id, name: File) -> Response:
        trainee = await outcome_of(leases.get(session).held.trainee)
        if not (file := trainee.scratch / name).exists():
            raise Problem(404, f"{name} has not been packed")
        return FileResponse(file, media_type="application/octet-stream")

    @router.put("/files/{name}")
    async def send_file(
        session: Id, name: File, request: Request, offset: Annotated[int, Query(ge=0)] = 0
    ) -> Json:
        trainee, part = await outcome_of(leases.get(session).held.trainee), await request.body()
        if offset + len(part) > MOST_FILE_BYTES:
            raise Problem(413, f"a file may hold {MOST_FILE_BYTES:,} bytes")
        with (trainee.scratch / name).open("ab") as file:
            if offset > file.tell():
                raise Problem(409, f"{name} has only {file.tell()} bytes so far")
            file.truncate(offset)
            file.write(part)
        return {"bytes": offset + len(part)}

    return router


def no_training_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.put("/v1/sessions/{session}")
    async def refuse(session: str) -> None:
        raise Problem(404, "this server does not train; start it with --train")

    return router
