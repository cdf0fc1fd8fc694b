"""The routes of vLLM and of SGLang, as one set of calls."""

import asyncio
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

from stemloop.errors import InputError, StemloopError, first_line
from stemloop.model.engine_config import KEY_VARIABLE
from stemloop.records import Json, SamplingParams
from stemloop.utils.secrets import HIDDEN, scrub

NO_PENALTIES = {"min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
LABEL = "stemloop-v"  # how the name of each version of the weights begins
PAUSES = (0.1, 0.2, 0.5, 1, 2, 4, 8, 16)  # seconds, while a server lets go of its last requests


class Lost(StemloopError):
    """The server is gone, overloaded or without our weights. Another try may work."""


class Hung(Lost):
    """The server took a request, and did not answer it in time."""


class Refused(StemloopError):
    """The server will never accept this request."""


@dataclass(frozen=True)
class Stretch:
    """What one request added to a reply. `full` says that the context has no more room."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    full: bool = False


@dataclass(frozen=True)
class Edition:
    """One version of the weights, as files. Without a folder, it is the server's own model."""

    version: int = 0
    name: str = ""
    folder: Path | None = None
    adapter: bool = False

    @property
    def whole(self) -> bool:
        """Whether it replaces the server's own weights."""
        return bool(self.folder) and not self.adapter


class Dialect(ABC):
    """One server. The key is the URL's password, or else that in the environment."""

    name: str
    needs: str  # what to start it with, should a route be missing

    def __init__(self, url: str, timeout: float) -> None:
        parsed = httpx2.URL(url)
        self._key = parsed.password or os.environ.get(KEY_VARIABLE, "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"${KEY_VARIABLE} has characters that can't be sent")
        self.url = str(parsed.copy_with(userinfo=b"")).rstrip("/").removesuffix("/v1")
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 30)),
            # A connection is not used twice: the server may close an idle one as we write to it.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    def __str__(self) -> str:
        return f"{self.name} at {self.url}"

    @abstractmethod
    async def model(self) -> str:
        """The path or hub id that the server loaded."""

    @abstractmethod
    async def generate(
        self, prompt: Sequence[int], seed: int, params: SamplingParams, edition: Edition
    ) -> Stretch: ...

    @abstractmethod
    async def add_adapter(self, edition: Edition) -> None: ...

    @abstractmethod
    async def drop_adapter(self, edition: Edition) -> None: ...

    @abstractmethod
    async def replace_weights(self, edition: Edition) -> None:
        """While paused. Empties the prefix cache."""

    @abstractmethod
    async def pause(self) -> None:
        """Requests under way return with what they have."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def sleep(self) -> None:
        """While paused. Frees the GPU, and keeps the weights in host memory."""

    @abstractmethod
    async def wake(self) -> None: ...

    async def healthy(self) -> bool:
        try:
            await self._call("/health", method="GET")
        except Lost:
            return False
        return True

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(self, route: str, body: Json | None = None, method: str = "POST") -> Any:
        """The answer's JSON, or None if it has none."""
        try:
            answer = await self._client.request(method, self.url + route, json=body)
        except httpx2.ReadTimeout as error:
            raise Hung(f"{self} did not answer {route} within backend.timeout") from error
        except httpx2.TransportError as error:
            raise Lost(f"can't reach {self}: {first_line(error)}") from error
        if not answer.is_success:
            raise self._failure(route, answer)
        try:
            return answer.json()
        except ValueError:
            return None

    def _failure(self, route: str, answer: httpx2.Response) -> StemloopError:
        status, text = answer.status_code, " ".join(answer.text.split())
        if status in (401, 403):
            return InputError(f"{self} wants a key, or another one: set ${KEY_VARIABLE}")
        if status in (404, 405) and '"detail"' in text:  # the framework's answer, not the route's
            return InputError(f"{self} has no route {route}. Is it {self.name}? {self.needs}")
        said = scrub(text.replace(self._key, HIDDEN) if self._key else text)[:600]
        kind = Lost if status >= 500 or status in (408, 429) else Refused
        return kind(f"{self} answered {route} with {status}: {said}")

    async def _add(self, route: str, edition: Edition) -> None:
        try:
            await self._call(route, {"lora_name": edition.name, "lora_path": str(edition.folder)})
        except Refused as error:
            if "already" not in str(error):  # names are never reused, so that one is ours
                raise Refused(
                    f"{error}. The server must be able to read {edition.folder}, and have "
                    "--enable-lora and a --max-lora-rank of at least the adapter's"
                ) from error

    async def _empty_cache(self, route: str) -> None:
        for pause in PAUSES:
            try:
                if (await self._call(route) or {}).get("success", True):
                    return
            except Refused:
                pass
            await asyncio.sleep(pause)
        raise Lost(f"{self} can't empty its cache: does another client use it?")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise StemloopError(
                f"{self} answered in an unknown form ({error!r}). Is it a recent {self.name}?"
            ) from error

    def _check_version(self, label: str, edition: Edition) -> None:
        """A server that somebody restarted would quietly sample from its original weights."""
        if edition.whole and label != edition.name:
            raise Lost(f"{self} has other weights than those it was sent")
        if not edition.whole and label.startswith(LABEL):  # vLLM still names its first model
            raise InputError(f"{self} holds the full weights of another run: start it again")

    def _stretch(
        self, tokens: list[int], logprobs: list[float], finish: str, params: SamplingParams
    ) -> Stretch:
        if len(tokens) != len(logprobs):
            raise ValueError(f"{len(tokens)} tokens with {len(logprobs)} log-probs")
        # JSON has no NaN: vLLM sends -9999 or null in its place, and SGLang null.
        if any(p is None or not math.isfinite(p) or p <= -9999 for p in logprobs):
            raise StemloopError(f"the outputs of {self} are not finite; if training, lower --lr")
        return Stretch(tokens, logprobs, finish == "length" and len(tokens) < params.max_new_tokens)


class Vllm(Dialect):
    name = "vLLM"
    needs = (
        "Adapters need VLLM_ALLOW_RUNTIME_LORA_UPDATING=1; full weights and backend.colocate need "
        "VLLM_SERVER_DEV_MODE=1"
    )

    async def model(self) -> str:
        answer = await self._call("/v1/models", method="GET")
        with self._reading():
            return str(answer["data"][0]["root"])

    async def generate(
        self, prompt: Sequence[int], seed: int, params: SamplingParams, edition: Edition
    ) -> Stretch:
        if params.temperature and (params.top_p < 1 or params.top_k):
            raise InputError("vLLM can't give log-probs from before top_p or top_k: leave them out")
        body = {
            "model": edition.name if edition.adapter else None,
            "prompt": list(prompt),
            "max_tokens": params.max_new_tokens,
            "temperature": params.temperature,
            "top_p": 1,
            "top_k": 0,
            **NO_PENALTIES,
            "seed": seed % 2**63,
            "stop_token_ids": sorted(params.stop),
            "ignore_eos": True,  # only our stop tokens end a reply
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        try:
            answer = await self._call("/v1/completions", body)
        except Refused as error:
            if edition.adapter and "does not exist" in str(error):  # it was started again
                raise Lost(str(error)) from error
            raise
        with self._reading():
            choice = answer["choices"][0]
            tokens, finish = choice["token_ids"], choice["finish_reason"]
            if finish == "stop" and tokens[-1] not in params.stop:
                raise ValueError("the stop token is not among the tokens")
            if tokens and (edition.whole or choice.get("weight_versions")):
                self._check_version(choice["weight_versions"][-1]["version"], edition)
            logprobs = choice["logprobs"]["token_logprobs"] if tokens else []
            return self._stretch(tokens, logprobs, finish, params)

    async def add_adapter(self, edition: Edition) -> None:
        await self._add("/v1/load_lora_adapter", edition)

    async def drop_adapter(self, edition: Edition) -> None:
        await self._call("/v1/unload_lora_adapter", {"lora_name": edition.name})

    async def replace_weights(self, edition: Edition) -> None:
        asked = {"method": "reload_weights", "kwargs": {"weights_path": str(edition.folder)}}
        await self._call("/collective_rpc", asked)
        await self._empty_cache("/reset_prefix_cache")
        await self._call("/update_weight_version", {"new_version": edition.name})

    async def pause(self) -> None:
        await self._call("/pause?mode=abort")

    async def resume(self) -> None:
        await self._call("/resume")

    async def sleep(self) -> None:
        await self._call("/sleep?level=1")

    async def wake(self) -> None:
        await self._call("/wake_up")


class Sglang(Dialect):
    name = "SGLang"
    needs = "Give the address of a server, not of a router"

    async def model(self) -> str:
        answer = await self._call("/model_info", method="GET")
        with self._reading():
            return str(answer["model_path"])

    async def generate(
        self, prompt: Sequence[int], seed: int, params: SamplingParams, edition: Edition
    ) -> Stretch:
        sampling = {
            "max_new_tokens": params.max_new_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k or -1,
            **NO_PENALTIES,
            "sampling_seed": seed % 2**31,
            "stop_token_ids": sorted(params.stop),
            "ignore_eos": not params.stop,  # which would ignore our stop tokens too
            "no_stop_trim": True,
        }
        body = {"input_ids": list(prompt), "sampling_params": sampling, "return_logprob": True}
        body |= {"lora_path": edition.name} if edition.adapter else {}
        try:
            answer = await self._call("/generate", body)
        except Refused as error:
            if edition.adapter and edition.name in str(error):  # it was started again
                raise Lost(str(error)) from error
            raise
        with self._reading():
            meta = answer["meta_info"]
            finish = meta["finish_reason"]
            found = meta.get("output_token_logprobs") or []
            tokens = [token for _, token, *_ in found]
            if tokens and (edition.whole or meta.get("weight_version")):
                self._check_version(meta["weight_version"], edition)
            if finish["type"] == "stop" and finish["matched"] != tokens[-1]:
                raise ValueError(f"it stopped at {finish['matched']!r}, not at its last token")
            return self._stretch(tokens, [logprob for logprob, *_ in found], finish["type"], params)

    async def add_adapter(self, edition: Edition) -> None:
        await self._add("/load_lora_adapter", edition)

    async def drop_adapter(self, edition: Edition) -> None:
        await self._call("/unload_lora_adapter", {"lora_name": edition.name})

    async def replace_weights(self, edition: Edition) -> None:
        await self._empty_cache("/flush_cache")  # the server crashes if its own flush fails
        asked = {"model_path": str(edition.folder), "weight_version": edition.name}
        await self._call("/update_weights_from_disk", asked | {"flush_cache": True})

    async def pause(self) -> None:
        await self._call("/pause_generation", {"mode": "abort"})

    async def resume(self) -> None:
        await self._call("/continue_generation", {})

    async def sleep(self) -> None:
        await self._empty_cache("/flush_cache")  # succeeds once it is idle; if not, it would crash
        await self._call("/release_memory_occupation", {})

    async def wake(self) -> None:
        await self._call("/resume_memory_occupation", {})


DIALECTS: dict[str, type[Vllm | Sglang]] = {"vllm": Vllm, "sglang": Sglang}
