"""A `Sampler` whose replies come from vLLM or SGLang servers."""

import asyncio
import os
import resource
import secrets
import shutil
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from stemloop.backends.engines.clients import VERSION_PREFIX, RequestRejected, WeightVersion
from stemloop.backends.engines.logprob_check import LogprobCheck
from stemloop.backends.engines.process import AttachedServer, Server
from stemloop.backends.engines.replica import Replica
from stemloop.errors import InputError, StemloopError
from stemloop.learner.colocated import ColocatedLearner
from stemloop.model.config import BackendConfig
from stemloop.model.grammar.matchers import Matchers
from stemloop.model.pretrained import load_tokenizer
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.protocols import Learner, Weights
from stemloop.records import SamplingParams, Turn
from stemloop.utils.timeouts import start_loop_thread
from stemloop.workers.load_balancing import Router

T = TypeVar("T")
MAX_REQUESTS = 256  # in flight, to each server


class EngineSampler:
    """Spreads prompts over servers, and sends them new weights as files in `folder`.

    Train through `self.learner`: with `colocate`, it puts the servers to sleep first.
    """

    def __init__(
        self,
        config: BackendConfig,
        servers: Sequence[Server],
        source: ModelSource,
        learner: Learner | None,
        lora_rank: int | None,
        folder: Path,
    ) -> None:
        self.learner = (
            ColocatedLearner(learner, self._sleep) if learner and config.colocate else learner
        )
        self._source, self._adapter, self._folder = source, bool(lora_rank), folder.resolve()
        self._check = self.learner and LogprobCheck(config, source, self.learner, self._probe)
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # each request holds a socket
        max_requests = min(MAX_REQUESTS, files // 2 // len(servers)) if files > 0 else MAX_REQUESTS
        self._replicas = [Replica(config, server, max(max_requests, 1)) for server in servers]
        self._router = Router()
        self._pending: list[set[Future[Turn]]] = [set() for _ in servers]
        self._queued: deque[tuple[Callable[[], Awaitable[Turn]], Future[Turn]]] = deque()
        self._saved: list[WeightVersion] = []  # oldest first
        self._learner_thread: int | None = None  # set while the servers are asleep
        self._loop = asyncio.new_event_loop()
        self._thread = start_loop_thread(self._loop)
        try:
            _release_gpu()
            served = self._gather(replica.open() for replica in self._replicas)
            if learner is None:
                self._serve_without_learner(source, served)
        except BaseException:
            self.close()
            raise

    def submit(self, prompt: Sequence[int], seed: int, params: SamplingParams) -> Future[Turn]:
        index = self._router.pick(prompt, [len(pending) for pending in self._pending])
        future: Future[Turn] = Future()
        self._pending[index].add(future)
        future.add_done_callback(self._pending[index].discard)
        replica = self._replicas[index]
        generate = partial(replica.generate, prompt, seed, params)
        if params.grammar:
            generate = partial(_enforced, replica, generate, self._matchers, params.grammar)
        self._queued.append((generate, future))
        return future

    @cached_property
    def _matchers(self) -> Matchers:
        return Matchers(load_tokenizer(self._source))

    def step(self) -> bool:
        """Send the queued prompts. Their replies arrive on the event loop's thread."""
        for replica in self._replicas:
            if replica.failure:
                raise replica.failure
        if self._learner_thread == threading.get_ident() and any(self._pending):
            self._wake()  # this thread ran the learner, which is therefore idle
        sent = bool(self._queued)
        while self._queued:
            asyncio.run_coroutine_threadsafe(_resolve(*self._queued.popleft()), self._loop)
        self._delete_unused()
        return sent

    def load(self, weights: Weights) -> None:
        """Only `weights.version` is read: the learner saves the tensors itself."""
        if not self.learner or not self._check:
            raise ValueError("this sampler was made without a learner")
        if not self._saved or self._saved[-1].version != weights.version:
            drift = self._check.measure_drift()
            self._wake(self._save(self.learner, weights.version))
            self._delete_unused()
            self._check.verify(drift)
        self._wake()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        try:
            _release_gpu()  # an attached server is left awake
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            for future in [future for pending in self._pending for future in pending]:
                with suppress(InvalidStateError):
                    future.set_exception(StemloopError("the sampler was closed"))
            for weights in self._saved:
                shutil.rmtree(self._folder / weights.name, ignore_errors=True)

    def _serve_without_learner(self, source: ModelSource, served: list[str]) -> None:
        """With no learner to compare with, the model's name or files are all there is to check."""
        for replica, model in zip(self._replicas, served, strict=True):
            if not _is_same_model(model, source.root):
                raise InputError(
                    f"{replica.client} serves {model}, not {source.root.name}: start it on "
                    f"{source.root.address}, or leave out backend.engine_urls"
                )
        if source.base:
            source.check_base()
            self._wake(WeightVersion(0, _version_name(0), source.fetch_weights(), adapter=True))

    def _save(self, learner: Learner, version: int) -> WeightVersion:
        folder = self._folder / (name := _version_name(version))
        self._saved.append(WeightVersion(version, name, folder, self._adapter))
        folder.mkdir(parents=True)
        learner.save(folder, optimizer=False)
        (folder / "added_tokens.json").unlink(missing_ok=True)  # SGLang takes them for new ones
        return self._saved[-1]

    def _delete_unused(self) -> None:
        for old in self._saved[:-1]:
            if not any(old in replica.loaded for replica in self._replicas):
                shutil.rmtree(self._folder / old.name, ignore_errors=True)
                self._saved.remove(old)

    def _sleep(self) -> None:
        asleep, self._learner_thread = self._learner_thread is not None, threading.get_ident()
        if not asleep:
            self._gather(replica.set_state(None, asleep=True) for replica in self._replicas)

    def _wake(self, weights: WeightVersion | None = None) -> None:
        asleep, self._learner_thread = self._learner_thread is not None, None
        if asleep:
            _release_gpu()
        if asleep or weights:
            self._gather(replica.set_state(weights, asleep=False) for replica in self._replicas)

    def _probe(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams
    ) -> dict[str, list[Turn]]:
        """Return each server's replies to each prompt."""
        jobs = (r.generate(p, i, params) for r in self._replicas for i, p in enumerate(prompts))
        turns = iter(self._gather(jobs))
        return {str(replica.client): [next(turns) for _ in prompts] for replica in self._replicas}

    async def _shut_down(self) -> None:
        async def close(replica: Replica) -> None:
            if isinstance(replica.server, AttachedServer) and hasattr(replica, "client"):
                await replica.release()
            await replica.close()

        running = asyncio.all_tasks() - {asyncio.current_task()}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await asyncio.gather(*map(close, self._replicas), return_exceptions=True)

    def _gather(self, jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Run the jobs concurrently on the loop, and wait. The first failure is raised at once."""

        async def gather() -> list[T]:
            return await asyncio.gather(*jobs)

        return asyncio.run_coroutine_threadsafe(gather(), self._loop).result()


async def _resolve(generate: Callable[[], Awaitable[Turn]], future: Future[Turn]) -> None:
    with suppress(InvalidStateError):  # the caller has cancelled it
        try:
            future.set_result(await generate())
        except Exception as error:
            future.set_exception(error)


async def _enforced(
    replica: Replica, generate: Callable[[], Awaitable[Turn]], matchers: Matchers, grammar: str
) -> Turn:
    """A server that was started by hand may refuse a grammar, or ignore it."""
    advice = f"start it with {replica.client.grammar_option}, and without a reasoning parser"
    try:
        turn = await generate()
    except RequestRejected as error:
        raise RequestRejected(f"{error}. If that is about the grammar, {advice}") from error
    if not matchers.start(grammar).consume_tokens(list(turn.tokens)):
        raise StemloopError(f"{replica.client} did not keep to a reply's grammar: {advice}")
    return turn


def _is_same_model(served: str, source: ModelSource) -> bool:
    """Compare by name or, if this machine has the server's folder too, by its files."""
    if served in (source.name, source.address):
        return True
    if not (os.path.isabs(served) and os.path.isfile(os.path.join(served, "config.json"))):
        return False
    return resolve_model(served).fingerprint == source.fingerprint


def _version_name(version: int) -> str:
    """A name is never reused, even by a resumed run, because servers key their caches on it."""
    return f"{VERSION_PREFIX}{version}-{secrets.token_hex(4)}"


def _release_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
