"""The client's line to a session: a call in this process, or a request to a server."""

import json
import math
import os
import secrets
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx2

from stemloop.errors import InputError, StemloopError, check_version, first_line
from stemloop.records import Datum, ForwardBackwardOutput, Json
from stemloop.sessions import protocol as wire
from stemloop.utils.secrets import scrub

if TYPE_CHECKING:
    from stemloop.sessions.state import Trainee

PAUSES = (0.1, 0.5, 1, 2, 4, 8)  # seconds before each further try
AGAIN = (408, 502, 503, 504)


class Link(ABC):
    description: Json
    most_bytes: float = math.inf

    def call(self, operation: str, **body: Any) -> Json:
        return self._send(operation, wire.checked(wire.OPERATIONS[operation], body))

    def run(self, operation: str, data: Sequence[Datum], **options: Any) -> ForwardBackwardOutput:
        """All the data is checked first, then sent in as many parts as it takes."""
        if isinstance(data, Datum):
            raise InputError("data must be a list of stemloop.Datum; pass [datum]")
        body = {"data": [wire.row_of(datum) for datum in data], **options}
        whole: Any = wire.checked(wire.OPERATIONS[operation], body)
        whole.check(wire.Limits(self.description["vocabulary"], self.description["context"]))
        later = {"continues": True} if operation == "forward_backward" else {}
        parts = [
            self._send(operation, whole.model_copy(update={"data": rows} | (later if i else {})))
            for i, rows in enumerate(self._parts(whole.data))
        ]
        return ForwardBackwardOutput(
            sum((math.nan if part["loss"] is None else part["loss"] for part in parts), 0.0),
            [own for part in parts for own in part["logprobs"]],
            sum(part["flat_tokens"] for part in parts),
            sum(part["computed_tokens"] for part in parts),
        )

    def _parts(self, rows: list[wire.Row]) -> Iterator[list[wire.Row]]:
        part: list[wire.Row] = []
        room = self.most_bytes - 1000
        for row in rows:
            size = len(row.model_dump_json()) + 1 if room < math.inf else 0
            if part and size > room:
                yield part
                part, room = [], self.most_bytes - 1000
            part.append(row)
            room -= size
        yield from [part] if part else []

    def download(self, folder: Path, optimizer: bool, tokenizer: bool = False) -> None:
        packed = self.call("pack", optimizer=optimizer)["files"]
        for name in wire.FILES + (wire.TOKENIZER if tokenizer else ()):
            if name in packed:
                self._fetch(name, folder / name)

    def upload(self, folder: Path, optimizer: bool, start: bool = False) -> None:
        for name in wire.FILES[: 2 + optimizer]:
            if not (folder / name).is_file():
                raise InputError(f"{folder} has no {name}")
            self._push(folder / name)
        self.call("unpack", optimizer=optimizer, start=start)

    @abstractmethod
    def _send(self, operation: str, asked: wire.Message) -> Json: ...

    @abstractmethod
    def _fetch(self, name: str, target: Path) -> None: ...

    @abstractmethod
    def _push(self, file: Path) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Direct(Link):
    def __init__(self, trainee: "Trainee") -> None:
        self._trainee: Trainee | None = trainee
        self.description = trainee.description

    @property
    def trainee(self) -> "Trainee":
        if self._trainee is None:
            raise InputError("this session is closed")
        return self._trainee

    def _send(self, operation: str, asked: wire.Message) -> Json:
        with self.trainee.host.lock:
            return dict(getattr(self.trainee, operation)(asked))

    def _fetch(self, name: str, target: Path) -> None:
        shutil.copyfile(self.trainee.scratch / name, target)

    def _push(self, file: Path) -> None:
        shutil.copyfile(file, self.trainee.scratch / file.name)

    def close(self) -> None:
        self._trainee = None


class Http(Link):
    """Operations are numbered, so one that is sent again is applied once."""

    def __init__(self, url: str, key: str | None, asked: wire.Open) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(f"{scrub(url)!r} is not a URL such as http://127.0.0.1:8000")
        key = (key or os.environ.get("STEMLOOP_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("the API key has characters that can't be sent")
        self._server = url.rstrip("/").removesuffix("/v1")
        self._url = f"{self._server}/v1/sessions/{secrets.token_hex(16)}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._client = httpx2.Client(headers=headers, timeout=httpx2.Timeout(30, read=600))
        self._count, self._lock = 0, threading.Lock()
        self._closed = threading.Event()
        try:
            self.description = self._json("PUT", "", asked, pauses=PAUSES[:2])
            check_version(self.description.get("protocol"), wire.PROTOCOL, "the server's reply")
        except StemloopError as error:
            self._client.close()
            raise InputError(str(error)) from error
        self.most_bytes = self.description["max_body_bytes"]

    def keep_alive(self) -> None:
        """Until it is closed, the session does not expire while this process is busy."""

        def beat() -> None:
            while not self._closed.wait(self.description["session_idle"] / 4):
                with suppress(StemloopError, RuntimeError):  # the next real call will say
                    self._json("POST", "/logprobs", wire.Logprobs(data=[]), ())

        threading.Thread(target=beat, name="heartbeat", daemon=True).start()

    def _send(self, operation: str, asked: wire.Message) -> Json:
        with self._lock:
            self._count += 1
            return self._json("POST", f"/{operation}?number={self._count}", asked)

    def _json(
        self, method: str, path: str, asked: wire.Message, pauses: Sequence[float] = PAUSES
    ) -> Json:
        try:
            content = json.dumps(asked.model_dump(exclude_unset=True), separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise InputError(f"messages and tools must be plain JSON: {error}") from error
        headers = {"Content-Type": "application/json"}
        answer = self._request(method, path, pauses, content=content, headers=headers)
        try:
            return dict(answer.json())
        except (ValueError, TypeError) as error:
            raise StemloopError(f"{scrub(self._server)} is not a Stemloop server") from error

    def _request(
        self, method: str, path: str, pauses: Sequence[float] = PAUSES, **options: Any
    ) -> httpx2.Response:
        if self._client.is_closed:
            raise InputError("this session is closed")
        left = list(pauses)
        while True:
            try:
                answer = self._client.request(method, self._url + path, **options)
                if answer.status_code not in AGAIN or not left:
                    return _accepted(answer)
            except httpx2.ReadTimeout:
                continue  # it is still working; asking again only waits for the same result
            except (httpx2.TransportError, httpx2.InvalidURL) as error:
                if not left:
                    cause = f"can't reach {self._server}: {first_line(error)}"
                    raise StemloopError(scrub(cause)) from error
            time.sleep(left.pop(0))

    def _fetch(self, name: str, target: Path) -> None:
        target.write_bytes(self._request("GET", f"/files/{name}").content)

    def _push(self, file: Path) -> None:
        with file.open("rb") as source:
            for offset in range(0, file.stat().st_size or 1, size := int(self.most_bytes)):
                self._request(
                    "PUT", f"/files/{file.name}?offset={offset}", content=source.read(size)
                )

    def close(self) -> None:
        self._closed.set()
        with suppress(StemloopError):  # it will expire
            self._request("DELETE", "", ())
        self._client.close()


def _accepted(answer: httpx2.Response) -> httpx2.Response:
    if answer.is_success:
        return answer
    try:
        cause = str(answer.json()["error"]["message"])
    except (ValueError, TypeError, KeyError):
        cause = f"HTTP {answer.status_code}; is this `stemloop serve --train`?"
    raise (InputError if answer.is_client_error else StemloopError)(cause)
