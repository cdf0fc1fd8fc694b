"""One request's way through the engine, to a whole answer or a stream."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from stemloop.errors import first_line
from stemloop.rollout.rollouts import derive_seed
from stemloop.serving.choices import Choice
from stemloop.serving.engine import Engine, Generation
from stemloop.serving.metrics import Metrics
from stemloop.serving.openai_errors import Answer, Problem, problem_of
from stemloop.serving.openai_requests import ChatRequest, CompletionRequest
from stemloop.serving.openai_responses import Answers, event
from stemloop.serving.prompts import Prompt
from stemloop.serving.recorder import Recorder
from stemloop.serving.served_model import Served

log = logging.getLogger("stemloop")

STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass
class Desk:
    """What requests share. Only the event loop's thread changes `taken`."""

    engine: Engine
    metrics: Metrics
    recorder: Recorder | None
    room: int
    taken: int = 0

    def check_room(self, count: int) -> None:
        if count > self.room:
            raise Problem(400, f"{count} replies are more than the queue holds", param="n")
        if self.taken + count > self.room:
            raise Problem(429, f"{self.taken} replies are queued; try again shortly", "queue_full")


class Completion(Response):
    """Samples while it is being sent, and gives up as soon as the client leaves."""

    def __init__(
        self,
        desk: Desk,
        served: Served,
        asked: ChatRequest | CompletionRequest,
        prompts: Sequence[Prompt],
        began: float,
    ) -> None:
        super().__init__()
        self.desk, self.served, self.began = desk, served, began
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        seed = random.getrandbits(64) if asked.seed is None else asked.seed
        self.under_way: dict[Generation, Choice] = {}
        for i, prompt in enumerate(prompt for prompt in prompts for _ in range(asked.n)):
            rng = random.Random(derive_seed(seed, i % asked.n))
            own = Generation(served.sampler, prompt.tokens, rng, prompt.params, self._watcher(i))
            own.finish.add_done_callback(lambda _: self._wake())
            self.under_way[own] = Choice(
                i, served.chat, prompt, own.tokens, own.logprobs, own.top_logprobs
            )
        self.answers = Answers(asked, served.name, list(self.under_way.values()))

    def _watcher(self, index: int) -> Callable[[Generation], bool]:
        def watch(generation: Generation) -> bool:
            if not index and len(generation.tokens) == 1:
                self.desk.metrics.first_token.observe(time.perf_counter() - self.began)
            if self.answers.asked.stream:
                self._wake()
            return self.answers.choices[index].met_stop()

        return watch

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._changed.set)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.desk.check_room(count := len(self.under_way))
        self.desk.taken += count
        self.desk.engine.start(list(self.under_way))
        respond = self._stream if self.answers.asked.stream else self._whole
        work = asyncio.ensure_future(respond(scope, receive, send))
        left = asyncio.ensure_future(until_gone(Request(scope, receive)))
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
            else:
                self.desk.metrics.disconnects.inc()
        finally:
            self.desk.taken -= count
            for generation in self.under_way:
                generation.abandoned = True
            work.cancel()
            left.cancel()

    async def _progress(self) -> AsyncIterator[Choice]:
        """Each choice that may have news. All is recorded before the last one ends."""
        while self.under_way:
            await self._changed.wait()
            self._changed.clear()
            for generation, choice in list(self.under_way.items()):
                if generation.finish.done():
                    choice.end(generation.finish.result())
                    del self.under_way[generation]
                    if not self.under_way:
                        await self._account()
                yield choice

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._progress():
                pass
            answer = Answer(self.answers.whole())
        except Exception as error:
            answer = problem_of(error).response()
        await answer(scope, receive, send)

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def put(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM})
        await put(b"".join(self.answers.opening()))
        try:
            async for choice in self._progress():
                for chunk in self.answers.news(choice):
                    await put(chunk)
            last = b"".join(self.answers.closing())
        except Exception as error:
            last = event(problem_of(error).body)
        await put(last, more=False)

    async def _account(self) -> None:
        metrics, usage = self.desk.metrics, self.answers.usage
        metrics.seconds.observe(seconds := time.perf_counter() - self.began)
        metrics.prompt_tokens.labels(self.served.name).inc(usage["prompt_tokens"])
        metrics.reply_tokens.labels(self.served.name).inc(usage["completion_tokens"])
        if recorder := self.desk.recorder:
            try:
                await asyncio.to_thread(recorder.add, self.answers, self.served.sha256, seconds)
            except OSError as error:  # the user still gets the answer
                metrics.unrecorded.inc()
                log.warning("could not record a trace: %s", first_line(error))


async def until_gone(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
