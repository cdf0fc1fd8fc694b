"""The server's state for the Tinker SDK: its clients, their models and their sampling clients.

Every id begins with the id of its client, which the SDK calls a session id.
"""

import secrets
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from stemloop.records import Json
from stemloop.serving.engine import Engine
from stemloop.serving.open_sessions import Lease, Leases
from stemloop.serving.openai_errors import ApiError
from stemloop.serving.session_routes import OpenSession
from stemloop.serving.tinker import checkpoints, schemas, training
from stemloop.serving.tinker.sampler_pool import SamplerPool, SamplerWeights, copy_weights
from stemloop.serving.tinker.sampling import SampleJob
from stemloop.serving.tinker.schemas import Result, error_result
from stemloop.sessions.shared_model import SharedModel
from stemloop.sessions.worker import SessionWorker
from stemloop.workers.messages import MAX_REPLIES

CLIENTS_PER_SESSION = 8
RESULT_TTL = 600.0  # seconds; the SDK asks at once, and retries for 300
MAX_SAMPLING_CLIENTS = 32


@dataclass
class ClientState:
    """What the server keeps for one `ServiceClient`."""

    models: set[str] = field(default_factory=set)
    results: dict[str, Future[Result]] = field(default_factory=dict)
    closed: bool = False
    _samplers: OrderedDict[str, SamplerWeights] = field(default_factory=OrderedDict)
    _finished: deque[tuple[float, str]] = field(default_factory=deque)

    def add_result(self, request_id: str) -> Future[Result]:
        self.results[request_id] = result = Future[Result]()
        result.add_done_callback(lambda _: self._finished.append((time.monotonic(), request_id)))
        return result

    def forget_old_results(self) -> None:
        while self._finished and time.monotonic() - self._finished[0][0] > RESULT_TTL:
            del self.results[self._finished.popleft()[1]]

    def add_sampler(self, sampler_id: str, weights: SamplerWeights) -> None:
        """The SDK never closes a sampling client, so the least recently used one is dropped."""
        for key, earlier in list(self._samplers.items()):
            if weights.follows and earlier.follows == weights.follows:
                self._samplers[key] = weights
        self._samplers[sampler_id] = weights
        while len(self._samplers) > MAX_SAMPLING_CLIENTS:
            self._samplers.popitem(last=False)

    def sampler(self, sampler_id: str) -> SamplerWeights:
        try:
            self._samplers.move_to_end(sampler_id)
            return self._samplers[sampler_id]
        except KeyError:
            raise ApiError(
                404,
                f"no such sampling client: only the {MAX_SAMPLING_CLIENTS} that were used last are "
                "kept. Weights that save_weights_for_sampler has named can be opened again",
            ) from None


class TinkerService:
    """Each model counts as one of `sessions`, together with those of `stemloop.connect`."""

    def __init__(self, shared: SharedModel, engine: Engine, sessions: Leases[OpenSession]) -> None:
        self.shared, self.engine, self.sessions = shared, engine, sessions
        limit = CLIENTS_PER_SESSION * sessions.limit
        self.clients = Leases[ClientState](limit, sessions.idle_seconds, self._save, self._advice)
        self.samplers = SamplerPool(shared, engine)
        # All clients use the same base weights, so their requests share a batch and a cache.
        self._bases = {each: SamplerWeights(each) for each in (shared.source, shared.source.root)}

    def close(self) -> None:
        self.engine.call(self.samplers.loaded.clear).result()  # see `SharedModel.close`
        self.clients.close()

    def _save(self, client: ClientState) -> None:
        for model_id in list(client.models):
            self.sessions.save_and_end(model_id)

    def _advice(self, session_id: str) -> str:
        how = "call create_training_client_from_state_with_optimizer of a new ServiceClient with"
        if paths := checkpoints.list_autosaves(self.shared, session_id):
            return (
                "Its weights and optimizer were saved on the server, as of its last optim_step. "
                f"To go on, {how} {' or '.join(paths)}"
            )
        return f"To go on, {how} a path that save_state gave you"

    def open_client(self) -> str:
        try:
            self.clients.add(key := secrets.token_hex(16), lambda: Lease(ClientState()))
        except ApiError as limit:  # the SDK would retry a 429
            raise ApiError(400, str(limit), limit.code) from limit
        return key

    def finish(self, session_id: str) -> None:
        if lease := self.clients.open.get(session_id):
            self.clients.end(session_id)
            lease.value.closed = True
            for model_id in lease.value.models:
                self.sessions.end(model_id)

    def client(self, any_id: str) -> ClientState:
        """Find the client of an id. Any request, even a heartbeat, keeps its models alive."""
        client = self.clients.get(_client_id(any_id)).value
        client.forget_old_results()
        for model_id in client.models:
            if lease := self.sessions.open.get(model_id):
                lease.touch()
        return client

    def model(self, model_id: str) -> training.TrainingModel:
        self.client(model_id)
        if model_id not in self.sessions.open:
            raise self.clients.not_found(_client_id(model_id))
        if not isinstance(model := self.sessions.get(model_id).value, training.TrainingModel):
            raise ApiError(404, "no such model")
        return model

    def _start_once(self, request_id: str, begin: Callable[[Future[Result]], object]) -> Json:
        """Start a request unless it is a retry, which has the same id and gets the same result."""
        if request_id not in (client := self.client(request_id)).results:
            result = client.add_result(request_id)
            self.clients.get(_client_id(request_id)).track(result)
            try:
                begin(result)
            except Exception as error:
                result.set_result(error_result(error))
        return {"request_id": request_id}

    def create_model(self, body: schemas.CreateModel | schemas.LoadWeights) -> Json:
        client = self.client(body.session_id)
        # The SDK builds this same id itself when it resumes.
        model_id = f"{_client_id(body.session_id)}:train:{body.model_seq_id}"

        def create() -> Lease[OpenSession]:
            base_model = self.shared.find_source(body.base_model).name
            worker = self.engine.call(lambda: training.create_worker(self.shared, body))
            return Lease(training.TrainingModel(model_id, worker, self.engine, base_model), worker)

        def report(result: Future[Result], worker: Future[SessionWorker]) -> None:
            if isinstance(error := worker.exception(), Exception):
                self.sessions.end(model_id)
                result.set_result(error_result(error))
            else:
                result.set_result({"model_id": model_id})

        def begin(result: Future[Result]) -> None:
            worker = self.sessions.add(model_id, create).value.worker
            client.models.add(model_id)
            worker.add_done_callback(lambda done: report(result, done))

        return self._start_once(f"{model_id}:new", begin)

    def enqueue(self, model_id: str, seq_id: int, work: training.Work) -> Json:
        model = self.model(model_id)

        def begin(result: Future[Result]) -> None:
            self.sessions.get(model_id).track(result)
            model.queue.put(seq_id, training.Job(work, result))

        return self._start_once(f"{model_id}:{seq_id}", begin)

    def snapshot_weights(
        self, body: schemas.SaveForSampler, client: ClientState, worker: SessionWorker
    ) -> Json:
        """Runs in the engine's thread, as does `open_sampler`."""
        key = f"{_client_id(body.model_id)}:sample:{body.sampling_session_seq_id}"
        policy, follows = worker.learner.policy, body.model_id if body.kind == "inflight" else None
        weights = copy_weights(policy, self.shared.source.root, follows=follows)
        self.samplers.offer(weights, policy)
        client.add_sampler(key, weights)
        return {"sampling_session_id": key}

    def open_sampler(self, body: schemas.CreateSampler, client: ClientState) -> Json:
        key = f"{_client_id(body.session_id)}:sample:{body.sampling_session_seq_id}"
        weights = self._bases[self.shared.find_source(body.base_model)]
        if body.model_path is not None:
            folder = checkpoints.find_folder(self.shared, body.model_path)
            weights = copy_weights(folder, self.shared.source.root, body.model_path)
        client.add_sampler(key, weights)
        return {"sampling_session_id": key}

    def sample(self, body: schemas.Sample) -> Json:
        client = self.client(key := body.sampling_session_id)
        weights, request_id = client.sampler(key), f"{key}:{body.seq_id}"
        if self.samplers.queued >= MAX_REPLIES and request_id not in client.results:
            raise ApiError(429, "too many replies are queued; try again shortly", "queue_full")

        def begin(result: Future[Result]) -> None:
            job = SampleJob(self.shared, body, lambda: client.closed)
            self.samplers.submit(weights, job, result)

        count = min(body.num_samples, MAX_REPLIES)
        ids = [f"{request_id}:{i}" for i in range(count)]
        return self._start_once(request_id, begin) | {"sample_sequence_ids": ids}


def _client_id(any_id: str) -> str:
    return any_id.partition(":")[0]
