"""The backend whose model runs in a session on `stemloop serve --train`."""

import threading
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stemloop.backends.base import Backend
from stemloop.errors import InputError, StemloopError
from stemloop.model.config import LoraConfig, ModelConfig
from stemloop.model.resolve import ADAPTER_CONFIG, ModelSource
from stemloop.protocols import Learner, Sampler
from stemloop.sessions.messages import ADAPTER_FILES, OPTIMIZER_FILES, Open, Unpack
from stemloop.sessions.transport import HttpTransport
from stemloop.utils.files import read_json, write_json
from stemloop.utils.secrets import scrub
from stemloop.workers.client import WorkerLearner, WorkerSampler
from stemloop.workers.messages import Logprobs, PromptGroup, RestoreFolder, SaveFolder
from stemloop.workers.transport import Deliver
from stemloop.workers.validation import Message

REPLIES_PER_REQUEST = 4096


class RunSession(HttpTransport):
    """The session of a run. Heartbeats keep it open while the run is busy with something else."""

    def __init__(self, url: str, request: Open, base_address: str) -> None:
        super().__init__(url, None, request)
        self._base_address, self._closed = base_address, threading.Event()
        threading.Thread(target=self._send_heartbeats, name="heartbeat", daemon=True).start()

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(self._info.session_idle / 4):
            with suppress(StemloopError, RuntimeError):  # the next real request will report it
                self._send_json("POST", "/logprobs", Logprobs([]), retries=0)

    def send(self, request: Message) -> None:
        """The server can't see this machine's folders, so checkpoints travel as files."""
        if isinstance(request, SaveFolder):
            self.download(request.folder, request.optimizer)
            file = request.folder / ADAPTER_CONFIG
            write_json(file, read_json(file) | {"base_model_name_or_path": self._base_address})
        elif isinstance(request, RestoreFolder):
            self.upload(request.folder, Unpack(optimizer=True))
        else:
            super().send(request)

    def upload(self, folder: Path, request: Unpack) -> None:
        size = self._info.max_body_bytes
        for name in ADAPTER_FILES + (OPTIMIZER_FILES if request.optimizer else ()):
            if not (folder / name).is_file():
                raise InputError(f"{folder} has no {name}")
            with (folder / name).open("rb") as file:
                for offset in range(0, (folder / name).stat().st_size or 1, size):
                    self._request("PUT", f"/files/{name}?offset={offset}", content=file.read(size))
        self.send(request)

    def generate(self, prompts: list[list[PromptGroup]], deliver: Deliver) -> bool:
        bytes_per_reply = self._info.max_body_bytes / REPLIES_PER_REQUEST
        for part in self._split(prompts[0], lambda group: len(group.replies) * bytes_per_reply):
            super().generate([part], deliver)
        return bool(prompts[0])

    def close(self) -> None:
        self._closed.set()
        super().close()


class RemoteBackend(Backend):
    """The run folder stays here. Of a hub model, only the tokenizer and config are downloaded."""

    def __init__(self, source: ModelSource, config: ModelConfig, lora: LoraConfig | None) -> None:
        if not (lora := lora or LoraConfig(rank=1)).rank:
            raise InputError("a server trains adapters only: set lora.rank above 0")
        super().__init__(source, config, lora)
        root, self._url = source.root, str(config.backend.url)
        model = root.name if root.on_hub else root.fingerprint
        request = Open(model, lora.rank, lora.alpha, lora.targets, config.seed)
        try:
            session = RunSession(self._url, request, root.address)
        except InputError as error:
            raise InputError(str(error).replace(model, root.name)) from error
        self._session = self.stack.enter_context(closing(session))
        root = replace(root, known=session.base_sha256)
        self.source = replace(source, base=root) if source.base else root

    def load(self, tokenizer: Any) -> str:
        from stemloop.model.adapters import check_shareable

        self._tokenizer = tokenizer
        if self.source.base:
            self.source.check_base()
            check_shareable(self.source, None)
            self._session.upload(self.source.fetch_weights(), Unpack(start=True))
        return f"on {scrub(self._url)}"

    def learner(self, keep_reference: bool = False) -> Learner:
        return WorkerLearner(self._session, self._tokenizer)

    def sampler(self) -> Sampler:
        return WorkerSampler(self._session)
