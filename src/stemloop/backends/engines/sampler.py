"""A Sampler whose replies come from vLLM or SGLang servers."""

import asyncio
import os
import resource
import secrets
import shutil
import threading
from collections import deque
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from stemloop.backends.engines.clients import LABEL, Edition
from stemloop.backends.engines.logprob_check import Agreement
from stemloop.backends.engines.replica import Replica, Station
from stemloop.errors import InputError, StemloopError
from stemloop.learner.colocated import Colocated
from stemloop.model.config import BackendConfig
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.protocols import Learner, Weights
from stemloop.records import SamplingParams, Turn
from stemloop.workers.routing import Router

__all__ = ["Attached", "EngineSampler", "Replica"]

T = TypeVar("T")
AT_ONCE = 256  # requests to one server


@dataclass(frozen=True)
class Attached:
    """A server that somebody else runs. If it dies, the run waits for them to start it again."""

    url: str

    def start(self) -> str:
        return self.url

    def close(self) -> None:
        pass


class EngineSampler:
    """Train through `self.learner`. The weights travel as files, in `folder`."""

    def __init__(
        self,
        config: BackendConfig,
        replicas: Sequence[Replica],
        source: ModelSource,
        learner: Learner | None,
        lora_rank: int | None,
        folder: Path,
    ) -> None:
        self.learner = Colocated(learner, self._sleep) if learner and config.colocate else learner
        self._adapter, self._folder = bool(lora_rank), folder.resolve()
        self._agreement = self.learner and Agreement(config, source, self.learner, self._probe)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # each request holds a socket
        at_once = min(AT_ONCE, files // 2 // len(replicas)) if files > 0 else AT_ONCE
        self._stations = [Station(config, replica, max(at_once, 1)) for replica in replicas]
        self._router = Router()
        self._pending: list[set[Future[Turn]]] = [set() for _ in replicas]
        self._queued: deque[tuple[int, Sequence[int], int, SamplingParams, Future[Turn]]] = deque()
        self._saved: list[Edition] = []  # oldest first
        self._sleeper: int | None = None  # the thread that put the servers to sleep
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engines", daemon=True)
        self._thread.start()
        try:
            _release_gpu()
            served = self._all(station.open() for station in self._stations)
            if learner is None:
                self._serve(source, served)
        except BaseException:
            self.close()
            raise

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        home = self._router.pick(prompt, [len(pending) for pending in self._pending])
        outcome: Future[Turn] = Future()
        self._pending[home].add(outcome)
        outcome.add_done_callback(self._pending[home].discard)
        self._queued.append((home, prompt, seed, params, outcome))
        return outcome

    def step(self) -> bool:
        """Sends what is queued. The replies arrive by themselves."""
        for station in self._stations:
            if station.failure:
                raise station.failure
        if self._sleeper == threading.get_ident() and any(self._pending):
            self._wake()  # this thread ran the learner, which is therefore idle
        sent = bool(self._queued)
        while self._queued:
            asyncio.run_coroutine_threadsafe(self._reply(*self._queued.popleft()), self._loop)
        self._sweep()
        return sent

    def load(self, weights: Weights) -> None:
        """Reads only the version: the learner saves the files."""
        if not self.learner or not self._agreement:
            raise ValueError("this sampler was made without a learner")
        if not self._saved or self._saved[-1].version != weights.version:
            moved = self._agreement.moved()
            self._wake(self._save(self.learner, weights.version))
            self._sweep()
            self._agreement.check(moved)
        self._wake()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        try:
            _release_gpu()  # an attached server is left awake
            asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            for outcome in [outcome for pending in self._pending for outcome in pending]:
                with suppress(InvalidStateError):
                    outcome.set_exception(StemloopError("the sampler was closed"))
            for edition in self._saved:
                shutil.rmtree(self._folder / edition.name, ignore_errors=True)

    def _serve(self, source: ModelSource, served: list[str]) -> None:
        """With no learner to compare with, the model's name or files are all there is to check."""
        for station, model in zip(self._stations, served, strict=True):
            if not _is_same_model(model, source.root):
                raise InputError(
                    f"{station.server} serves {model}, not {source.root.name}: start it on "
                    f"{source.root.address}, or leave out backend.engine_urls"
                )
        if source.base:
            source.check_base()
            self._wake(Edition(0, _name(0), source.with_weights(), adapter=True))

    def _save(self, learner: Learner, version: int) -> Edition:
        folder = self._folder / (name := _name(version))
        self._saved.append(Edition(version, name, folder, self._adapter))
        folder.mkdir(parents=True)
        learner.save(folder, optimizer=False)
        (folder / "added_tokens.json").unlink(missing_ok=True)  # SGLang takes them for new ones
        return self._saved[-1]

    def _sweep(self) -> None:
        for old in self._saved[:-1]:
            if not any(old in station.held for station in self._stations):
                shutil.rmtree(self._folder / old.name, ignore_errors=True)
                self._saved.remove(old)

    def _sleep(self) -> None:
        asleep, self._sleeper = self._sleeper is not None, threading.get_ident()
        if not asleep:
            self._all(station.change(None, asleep=True) for station in self._stations)

    def _wake(self, edition: Edition | None = None) -> None:
        asleep, self._sleeper = self._sleeper is not None, None
        if asleep:
            _release_gpu()
        if asleep or edition:
            self._all(station.change(edition, asleep=False) for station in self._stations)

    def _probe(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams
    ) -> dict[str, list[Turn]]:
        """Each server's replies to each prompt."""
        asked = list(enumerate(prompts))
        turns = iter(
            self._all(s.reply(prompt, i, params) for s in self._stations for i, prompt in asked)
        )
        return {str(s.server): [next(turns) for _ in asked] for s in self._stations}

    async def _reply(
        self,
        home: int,
        prompt: Sequence[int],
        seed: int,
        params: SamplingParams,
        outcome: Future[Turn],
    ) -> None:
        with suppress(InvalidStateError):  # the caller has cancelled it
            try:
                outcome.set_result(await self._stations[home].reply(prompt, seed, params))
            except Exception as error:
                outcome.set_exception(error)

    async def _shut(self) -> None:
        async def shut(station: Station) -> None:
            if isinstance(station.replica, Attached) and hasattr(station, "server"):
                await station.leave()
            await station.close()

        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await asyncio.gather(*map(shut, self._stations), return_exceptions=True)

    def _all(self, jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Run side by side on the loop, and wait. The first failure is raised at once."""

        async def together() -> list[T]:
            return await asyncio.gather(*jobs)

        return asyncio.run_coroutine_threadsafe(together(), self._loop).result()


def _is_same_model(served: str, source: ModelSource) -> bool:
    """By its name or, if this machine has the server's folder too, by the files in it."""
    if served in (source.name, source.address):
        return True
    if not (os.path.isabs(served) and os.path.isfile(os.path.join(served, "config.json"))):
        return False
    return resolve_model(served).fingerprint == source.fingerprint


def _name(version: int) -> str:
    """Never used twice, even by a resumed run: servers key their caches on it."""
    return f"{LABEL}{version}-{secrets.token_hex(4)}"


def _release_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
