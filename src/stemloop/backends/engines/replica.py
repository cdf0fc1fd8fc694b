"""One replica, kept alive and on the wanted weights. All of this runs on one event loop."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Literal, Protocol

from stemloop.backends.engines.clients import DIALECTS, Dialect, Edition, Hung, Lost, Stretch
from stemloop.errors import InputError, StemloopError
from stemloop.model.config import BackendConfig
from stemloop.records import SamplingParams, Turn

log = logging.getLogger("stemloop")

PAUSES = (0.1, 1, 4)  # seconds before each further try
STRETCH = 2048  # tokens in one request, so that a long reply is not taken for a hung server
GRACE = 2  # seconds for interrupted requests to return what they have


class Replica(Protocol):
    def start(self) -> str:
        """Start the server, or start it again, and return its URL."""

    def close(self) -> None: ...


class Station:
    """`edition` and `asleep` are what is wanted; `_settle` makes the server agree with them."""

    server: Dialect

    def __init__(self, config: BackendConfig, replica: Replica, at_once: int) -> None:
        self.config, self.replica = config, replica
        self.edition, self.asleep = Edition(), False
        self.held: set[Edition] = set()  # what the server has loaded, and may read again
        self._paused = self._sleeping = False
        self.failure: StemloopError | None = None
        self._calls: dict[asyncio.Task[Stretch], Edition] = {}
        self._era = 0  # counts the changes that may cut requests short
        self._turn = asyncio.Condition()  # held to send a request, and while the server changes
        self._room = asyncio.Semaphore(at_once)
        self._starting: Future[str] | None = None
        self._model = ""  # what the server ran at the start

    async def open(self) -> str:
        """Start the replica. Returns the model that it serves."""
        await self._start()
        try:
            self._model = await self.server.model()
        except Lost as error:
            raise InputError(f"{error}. Is it running?") from error
        return self._model

    async def change(self, edition: Edition | None, asleep: bool) -> None:
        async with self._turn:
            self.edition, self.asleep = edition or self.edition, asleep
            self._turn.notify_all()
            await self._settle()

    async def reply(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Turn:
        """A reply that is cut short goes on from its last token, with the weights of that time."""
        tokens: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        while True:
            left = min(params.max_new_tokens - len(tokens), STRETCH)
            async with self._room:
                found, version = await self._stretch(
                    [*prompt, *tokens], seed, replace(params, max_new_tokens=left)
                )
            tokens += found.tokens
            logprobs += found.logprobs
            versions += [version] * len(found.tokens)
            stopped = tokens[-1] in params.stop
            if stopped or found.full or len(tokens) >= params.max_new_tokens:
                finish: Literal["stop", "length"] = "stop" if stopped else "length"
                return Turn(prompt, tokens, logprobs, finish, versions[0], versions)
            seed = random.Random(seed).getrandbits(63)  # or the same draws would come again

    async def leave(self) -> None:
        """Hand back a server that outlives the run: awake, and without our adapters."""
        with suppress(StemloopError, TimeoutError):
            async with asyncio.timeout(30):
                self.edition, self.asleep = Edition(), False
                await self._apply()

    async def close(self) -> None:
        if hasattr(self, "server"):
            await self.server.close()
        await asyncio.to_thread(self.replica.close)
        if self._starting and not self._starting.done():  # it may yet bring up a process
            self._starting.add_done_callback(lambda _: self.replica.close())

    async def _stretch(
        self, prompt: list[int], seed: int, params: SamplingParams
    ) -> tuple[Stretch, int]:
        """At least one token, and the version that it came from."""
        pauses = list(PAUSES)
        while True:
            async with self._turn:
                await self._turn.wait_for(lambda: not self.asleep)
                if self.failure:
                    raise self.failure
                edition, era = self.edition, self._era
                call = asyncio.create_task(self.server.generate(prompt, seed, params, edition))
                self._calls[call] = edition
            try:
                await asyncio.wait([call])
            finally:
                call.cancel()
                del self._calls[call]
            try:
                if not call.cancelled() and (found := call.result()).tokens:
                    await self._tidy(edition)
                    return found, edition.version
                if era == self._era:  # we did not cut it short
                    raise Lost(f"{self.server} gave up a request")
            except Lost as trouble:
                if not pauses:
                    raise StemloopError(f"{trouble} (tried {len(PAUSES) + 1} times)") from trouble
                await asyncio.sleep(pauses.pop(0))
                async with self._turn:
                    if era == self._era:  # else another request has seen to it
                        await self._settle(trouble)

    async def _tidy(self, used: Edition) -> None:
        if used != self.edition and used not in self._calls.values():
            async with self._turn:
                await self._drop_unused()

    async def _settle(self, trouble: Lost | None = None) -> None:
        pauses = list(PAUSES)
        while not self.failure:
            try:
                if trouble:
                    await self._revive(trouble)
                    await self._check_model()
                return await self._apply()
            except Lost as error:
                if not pauses:
                    self.failure = StemloopError(f"{error} (tried {len(PAUSES) + 1} times)")
                else:
                    trouble = error
                    await asyncio.sleep(pauses.pop(0))
            except StemloopError as error:
                self.failure = error
        raise self.failure

    async def _apply(self) -> None:
        server, edition = self.server, self.edition
        if self.asleep:
            if not self._sleeping:
                await self._pause()
                await server.sleep()
                self._sleeping = True
            return
        if self._sleeping:
            await server.wake()
            self._sleeping = False
        new = edition not in self.held
        if new and edition.whole:
            await self._pause()
            await server.replace_weights(edition)
            self.held = {edition}
        if self._paused:
            await server.resume()
            self._paused = False
        if new and edition.adapter:  # requests under way finish on the adapter that they have
            await server.add_adapter(edition)
            self.held.add(edition)
        await self._drop_unused()

    async def _drop_unused(self) -> None:
        for old in self.held - {self.edition, *self._calls.values()}:
            if old.adapter and not self._paused:
                with suppress(StemloopError):  # a server that was started again has forgotten it
                    await self.server.drop_adapter(old)
                self.held.discard(old)

    async def _pause(self) -> None:
        self._era += 1
        self._paused = True
        await self.server.pause()
        # One that was still on its way would wait there, and run on weights that we don't expect.
        if self._calls:
            await asyncio.wait(list(self._calls), timeout=GRACE)
        await self._cancel()

    async def _cancel(self) -> None:
        if calls := [call for call in self._calls if call.cancel()]:
            await asyncio.wait(calls)

    async def _revive(self, trouble: Lost) -> None:
        """Even a healthy server gets the weights again: somebody may have restarted it."""
        self._era += 1
        self.held.discard(self.edition)
        if not (isinstance(trouble, Hung) or self._paused) and await self.server.healthy():
            log.warning("%s; trying again", trouble)
            return
        log.warning("%s; its requests wait until it runs again", trouble)
        await self._cancel()
        await self._start()
        deadline = time.monotonic() + self.config.timeout
        while not await self.server.healthy():
            if time.monotonic() > deadline:
                raise StemloopError(f"{trouble}, and it was not back within backend.timeout")
            await asyncio.sleep(0.5)
        self._paused = self._sleeping = False

    async def _check_model(self) -> None:
        """Whoever started the server again may have given it another model."""
        if not self.edition.whole and (model := await self.server.model()) != self._model:
            raise StemloopError(f"{self.server} now serves {model}, not {self._model}")

    async def _start(self) -> None:
        pool = ThreadPoolExecutor(1)  # a shared pool would start only a few replicas at once
        self._starting = pool.submit(self.replica.start)
        pool.shutdown(wait=False)
        url = await asyncio.wrap_future(self._starting)
        if hasattr(self, "server"):
            await self.server.close()
        self.server = DIALECTS[self.config.engine](url, self.config.timeout)
