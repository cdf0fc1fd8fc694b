"""Sessions, models and sampling clients, by the ids that the SDK knows them by."""

import secrets
from collections.abc import Callable
from concurrent.futures import Future

from stemloop.records import Json
from stemloop.serving.engine import Engine
from stemloop.serving.open_sessions import Lease, Leases
from stemloop.serving.openai_errors import Problem
from stemloop.serving.session_routes import Opened
from stemloop.serving.tinker import checkpoints, schemas
from stemloop.serving.tinker import sampler_pool as samplers
from stemloop.serving.tinker import training as models
from stemloop.serving.tinker.clients import Client, Result, attempt, failure
from stemloop.serving.tinker.sampler_weights import Frozen
from stemloop.serving.tinker.sampling import Replies
from stemloop.sessions import protocol as wire
from stemloop.sessions.shared_model import SharedModel
from stemloop.sessions.state import Trainee

CLIENTS_PER_SESSION = 8


class TinkerService:
    """Each model takes a place among `sessions`, beside those of `stemloop.connect`."""

    def __init__(self, host: SharedModel, engine: Engine, sessions: Leases[Opened]) -> None:
        self.host, self.engine, self.sessions = host, engine, sessions
        most = CLIENTS_PER_SESSION * sessions.most
        self.clients = Leases[Client](most, sessions.idle, self._save, self._advice)
        self.samplers = samplers.Samplers(host, engine)
        # One for all clients, whose requests then share a batch and a cache.
        self._bases = {source: Frozen(source) for source in (host.source, host.source.root)}

    def close(self) -> None:
        self.clients.close()

    def _save(self, client: Client) -> None:
        for model_id in list(client.models):
            self.sessions.save_and_end(model_id)

    def _advice(self, session_id: str) -> str:
        how = "call create_training_client_from_state_with_optimizer of a new ServiceClient with"
        if paths := checkpoints.autosaved(self.host, session_id):
            return (
                "Its weights and optimizer were saved on the server, as of its last optim_step. "
                f"To go on, {how} {' or '.join(paths)}"
            )
        return f"To go on, {how} a path that save_state gave you"

    def open(self) -> str:
        nothing = Future[None]()
        nothing.set_result(None)
        try:
            self.clients.add(key := secrets.token_hex(16), lambda: Lease(Client(), nothing))
        except Problem as full:  # the SDK would retry a 429
            raise Problem(400, str(full), full.code) from full
        return key

    def finish(self, session_id: str) -> None:
        if lease := self.clients.open.get(session_id):
            self.clients.end(session_id)
            lease.held.closed = True
            for model_id in lease.held.models:
                self.sessions.end(model_id)

    def client(self, any_id: str) -> Client:
        """Any request, even a heartbeat, keeps all that the client has alive."""
        client = self.clients.get(any_id.partition(":")[0]).held
        client.forget_old_results()
        for model_id in client.models:
            if lease := self.sessions.open.get(model_id):
                lease.touch()
        return client

    def model(self, model_id: str) -> models.Model:
        self.client(model_id)
        if model_id not in self.sessions.open:
            raise self.clients.gone(model_id.partition(":")[0])
        if not isinstance(model := self.sessions.get(model_id).held, models.Model):
            raise Problem(404, "no such model")
        return model

    def _once(self, request_id: str, begin: Callable[[Future[Result]], object]) -> Json:
        """A retry has the same id, and so finds the first attempt's result."""
        if request_id not in (client := self.client(request_id)).results:
            result = client.promise(request_id)
            self.clients.get(request_id.partition(":")[0]).work(result)
            try:
                begin(result)
            except Exception as error:
                result.set_result(failure(error))
        return {"request_id": request_id}

    def create(self, asked: schemas.CreateModel | schemas.LoadWeights) -> Json:
        client = self.client(asked.session_id)
        # The SDK works this id out for itself when it resumes.
        model_id = f"{asked.session_id.partition(':')[0]}:train:{asked.model_seq_id}"

        def make() -> Lease[Opened]:
            base_model = self.host.start_for(asked.base_model).name
            made = self.engine.call(lambda: models.new_trainee(self.host, asked))
            return Lease(models.Model(model_id, made, self.engine, base_model), made)

        def report(made: Future[Trainee]) -> Json:
            if made.exception():
                self.sessions.end(model_id)
            made.result()
            return {"model_id": model_id}

        def begin(result: Future[Result]) -> None:
            made = self.sessions.add(model_id, make).held.trainee
            client.models.add(model_id)
            made.add_done_callback(lambda done: result.set_result(attempt(lambda: report(done))))

        return self._once(f"{model_id}:new", begin)

    def train(self, model_id: str, seq_id: int, work: models.Work) -> Json:
        model = self.model(model_id)

        def begin(result: Future[Result]) -> None:
            self.sessions.get(model_id).work(result)
            model.turns.put(seq_id, models.Job(work, result))

        return self._once(f"{model_id}:{seq_id}", begin)

    def freeze(self, asked: schemas.SaveForSampler, client: Client, trainee: Trainee) -> Json:
        """In the engine's thread, as is `open_sampler`."""
        key = f"{asked.model_id.partition(':')[0]}:sample:{asked.sampling_session_seq_id}"
        policy, follows = trainee.learner.policy, asked.kind == "inflight"
        frozen = Frozen.of_policy(
            policy, self.host.source.root, asked.model_id if follows else None
        )
        self.samplers.offer(frozen, policy)
        client.keep(key, frozen)
        return {"sampling_session_id": key}

    def open_sampler(self, asked: schemas.CreateSampler, client: Client) -> Json:
        key = f"{asked.session_id.partition(':')[0]}:sample:{asked.sampling_session_seq_id}"
        frozen = self._bases[self.host.start_for(asked.base_model)]
        if asked.model_path is not None:
            folder = checkpoints.folder_of(self.host, asked.model_path)
            frozen = Frozen.of_checkpoint(folder, self.host.source.root, asked.model_path)
        client.keep(key, frozen)
        return {"sampling_session_id": key}

    def sample(self, asked: schemas.Sample) -> Json:
        client = self.client(key := asked.sampling_session_id)
        frozen, request_id = client.sampler(key), f"{key}:{asked.seq_id}"
        if self.samplers.queued >= wire.MAX_REPLIES and request_id not in client.results:
            raise Problem(429, "too many replies are queued; try again shortly", "queue_full")

        def begin(result: Future[Result]) -> None:
            replies = Replies(self.host, asked, lambda: client.closed)
            self.samplers.submit(samplers.Job(frozen, replies, result))

        count = min(asked.num_samples, wire.MAX_REPLIES)
        ids = [f"{request_id}:{i}" for i in range(count)]
        return self._once(request_id, begin) | {"sample_sequence_ids": ids}
