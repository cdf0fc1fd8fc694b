"""An OpenAI endpoint for each episode. It only passes requests to the driver's thread and back."""

import asyncio
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from stemloop.records import Json
from stemloop.serving.app import listening, make_app, reserve
from stemloop.serving.openai_errors import Problem
from stemloop.serving.openai_requests import ChatRequest
from stemloop.utils.timeouts import EventLoop

MAX_BODY = 16 * 2**20
MODEL = "stemloop"
SOCKETS = 16  # to allow for in an episode: both ends of each request that waits
ENDED = "this URL's episode has ended; make the client from the base_url of each episode"
ONLY_CHAT = (
    "is not offered; use /chat/completions. With the OpenAI Agents SDK, pass "
    "model=OpenAIChatCompletionsModel(name, AsyncOpenAI(base_url=base_url))"
)


class AgentRequest(ChatRequest):
    """These are accepted and have no effect, like the temperature: the run says how to sample."""

    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
    reasoning_effort: str = Field(default="", max_length=20)
    verbosity: str = Field(default="", max_length=20)


@dataclass(eq=False)
class Exchange:
    """A request and its response. `loop_free` stays unset while its client blocks the agents."""

    asked: AgentRequest
    loop_free: threading.Event
    arrived: float = field(default_factory=time.monotonic)
    response: Future[Response] = field(default_factory=Future)
    delivered: bool = False
    blocking: bool = False

    def answer(self, response: Response) -> None:
        self.blocking = not self.loop_free.is_set()  # now, since the answer frees the loop
        with suppress(InvalidStateError):  # the client has left
            self.response.set_result(response)


class Line:
    """One episode's URL. Any thread may `post`; only the driver's takes."""

    def __init__(self, url: str) -> None:
        self.url, self.open = url, True
        self._inbox: queue.SimpleQueue[Exchange | None] = queue.SimpleQueue()
        self._bell: Future[None] = Future()

    def post(self, exchange: Exchange | None = None) -> None:
        """With no exchange, it only wakes the episode."""
        self._inbox.put(exchange)
        self._ring()

    def take(self) -> list[Exchange]:
        return [item for _ in range(self._inbox.qsize()) if (item := self._inbox.get())]

    def wake(self, bell: Future[None]) -> None:
        """Complete `bell` once there is something to take."""
        self._bell = bell
        if not self._inbox.empty():
            self._ring()

    def _ring(self) -> None:
        with suppress(InvalidStateError):
            self._bell.set_result(None)


class Switchboard:
    def __init__(self, agents: EventLoop) -> None:
        self.url, self._agents = "", agents
        self._lines: dict[str, Line] = {}
        self._waiting: dict[Exchange, Line] = {}

    @contextmanager
    def line(self) -> Iterator[Line]:
        key = secrets.token_urlsafe(24)
        line = self._lines[key] = Line(f"{self.url}/{key}/v1")
        try:
            yield line
        finally:
            line.open = False
            del self._lines[key]
            for exchange, own in self._waiting.copy().items():
                if own is line:
                    exchange.answer(_ended().response())

    @property
    def blocked(self) -> bool:
        """Whether async agents stand still because one waits for the model without `await`."""
        return any(not (e.loop_free.is_set() or e.response.done()) for e in self._waiting.copy())

    def routes(self) -> APIRouter:
        router, created = APIRouter(prefix="/{key}/v1"), int(time.time())

        @router.post("/chat/completions")
        async def chat(key: str, asked: AgentRequest, request: Request) -> Response:
            response = await self._exchange(self._find(key), asked, request)
            response.headers["connection"] = "close"  # agents seldom close their clients
            return response

        @router.get("/models")
        async def models(key: str) -> Json:
            return {"object": "list", "data": [await model(key, MODEL)]}

        @router.get("/models/{name:path}")
        async def model(key: str, name: str) -> Json:
            self._find(key)
            return {"id": name, "object": "model", "created": created, "owned_by": "stemloop"}

        @router.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
        async def other(key: str, path: str, request: Request) -> None:
            self._find(key)
            raise Problem(404, f"{request.method} /{path[:100]} {ONLY_CHAT}", "unsupported_route")

        return router

    def _find(self, key: str) -> Line:
        if line := self._lines.get(key):
            return line
        raise _ended()

    async def _exchange(self, line: Line, asked: AgentRequest, request: Request) -> Response:
        exchange = Exchange(asked, self._agents.ping())
        answered = asyncio.wrap_future(exchange.response)
        # After the body, all that can arrive is a disconnect.
        left: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        self._waiting[exchange] = line
        try:
            if line.open:
                line.post(exchange)
                await asyncio.wait([answered, left], return_when=asyncio.FIRST_COMPLETED)
            if left.done() or not line.open:
                raise _ended()
            exchange.delivered = True  # before it is sent, since the agent may then end at once
            return answered.result()
        finally:
            del self._waiting[exchange]
            left.cancel()
            if exchange.response.cancel():
                line.post()


def _ended() -> Problem:
    return Problem(410, ENDED, "episode_ended")


@contextmanager
def switchboard(agents: EventLoop, episodes: int) -> Iterator[Switchboard]:
    _allow_files(1024 + SOCKETS * episodes)
    board = Switchboard(agents)
    app = make_app([board.routes()], None, MAX_BODY)
    with closing(reserve("127.0.0.1", 0)) as listener, listening(app, listener, 1) as board.url:
        yield board


def _allow_files(count: int) -> None:
    """The usual limit of 1024 is less than 512 episodes need."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard)
            )
