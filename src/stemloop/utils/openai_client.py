"""Asking an OpenAI-compatible endpoint, with retries."""

import asyncio
import ipaddress
import itertools
import json
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from ssl import SSLContext
from typing import Any, TypeVar

import httpx2
from pydantic import SecretStr

from stemloop.errors import InputError, RetryableError, StemloopError, first_line
from stemloop.records import Json
from stemloop.utils.secrets import HIDDEN

BACKOFF = 1.0  # seconds before the first retry; each later one waits twice as long
LOCAL = ("localhost", "127.0.0.1", "::1")
MAX_WAIT = 600  # seconds that a Retry-After may ask for
MAX_ANSWER = 2**24  # bytes
CHAT = "/chat/completions"

T = TypeVar("T")
Reader = Callable[[str], list[float]]
Flights = dict[str, asyncio.Task[list[float]]]


class TransientError(Exception):
    """A failure that another try may mend."""

    def __init__(self, why: str, wait: float = 0.0, unreachable: bool = False) -> None:
        super().__init__(why)
        self.wait, self.unreachable = wait, unreachable


class Unreadable(TransientError):
    """The judge answered, but gave no verdict."""


class RequestError(StemloopError):
    """A request that was given up. `status` is that of a refusal, which no other try would mend."""

    status: int | None = None
    unreachable = False


class EndpointUnavailable(RequestError, RetryableError):
    """The endpoint is down, overloaded or wrongly set up, whatever the request held."""


class Api:
    """One endpoint. Its key goes nowhere else: no redirect is followed, and no message holds it."""

    def __init__(self, who: str, base_url: str, key: str, key_advice: str, retries: int) -> None:
        if not isinstance(key, str) or not (key.isascii() and key.strip().isprintable()):
            raise InputError(f"{who}'s key must be one line of ASCII text")
        self.who, self.retries, self._key_advice = who, retries, key_advice
        self._base, self._key = _base_url(who, base_url), SecretStr(key.strip())
        self.host = self._base.netloc.decode()
        self.address = self.host + self._url(CHAT).raw_path.decode()  # with its query
        if key.strip() and self._base.scheme == "http" and not _is_private(self._base.host):
            raise InputError(
                f"{who}'s key would cross the internet unencrypted; use https://{self.host}, "
                "or the server's address on your private network"
            )

    async def with_retries(
        self, attempt: Callable[[], Awaitable[T]], seconds: float = math.inf
    ) -> T:
        """Try until it works, or the retries or the seconds are spent."""
        deadline = time.monotonic() + seconds
        for tries in itertools.count():
            try:
                return await attempt()
            except TransientError as failure:
                last = failure
            wait = BACKOFF * 2 ** min(tries, 5) * random.SystemRandom().uniform(0.5, 1)
            wait = max(wait, last.wait)
            if tries == self.retries or wait > min(deadline - time.monotonic(), MAX_WAIT):
                break
            await asyncio.sleep(wait)
        given_up = self.failure(str(last), by_content=isinstance(last, Unreadable))
        given_up.unreachable = last.unreachable
        raise given_up

    async def send(self, path: str, body: Json | None = None, seconds: float | None = None) -> Any:
        """The JSON that answers one request, or None if the answer is not JSON."""
        url, key = self._url(path), self._key.get_secret_value()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        headers |= {"Content-Type": "application/json"} if body else {}
        method, sent = ("POST", json.dumps(body)) if body else ("GET", None)
        proxied, content = url.host not in LOCAL, bytearray()
        try:
            async with (
                asyncio.timeout(seconds),
                httpx2.AsyncClient(verify=self._tls, timeout=None, trust_env=proxied) as web,
                web.stream(method, url, content=sent, headers=headers) as response,
            ):
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > MAX_ANSWER:
                        raise self.failure(f"its answer is over {MAX_ANSWER >> 20} MB, the limit")
        except httpx2.RequestError as error:
            down = isinstance(error, httpx2.ConnectError)
            raise TransientError(f"{type(error).__name__}: {first_line(error)}", 0, down) from None
        except TimeoutError:
            raise TransientError(f"no answer within {seconds:g} s") from None
        if not response.is_success:
            raise self._fault(response, content.decode(errors="replace"))
        with suppress(ValueError, RecursionError):
            return json.loads(content)

    def failure(
        self, why: str, status: int | None = None, by_content: bool = False
    ) -> RequestError:
        """`by_content` says that the conversation in the request may be the cause."""
        kind = RequestError if by_content else EndpointUnavailable
        failed = kind(f"{self.who} at {self.host}: {self._hidden(why)}")
        failed.status = status
        return failed

    def _fault(self, response: httpx2.Response, text: str) -> Exception:
        status = response.status_code
        if status in (401, 403):  # the body may quote part of the key
            return self.failure(f"HTTP {status}; {self._key_advice}", status)
        why = f"HTTP {status}: {' '.join(self._hidden(text).split())[:200]}"
        if status == 404:
            why += f" (at {response.url.path}; check the model, and that base_url ends in /v1)"
        if status not in (408, 429) and status < 500:
            return self.failure(why, status, by_content=status in (400, 413, 422))
        wait = _seconds(response.headers.get("retry-after", ""))
        return TransientError(f"{why} (it asks for a wait of {wait:.0f} s)" if wait else why, wait)

    def _url(self, path: str) -> httpx2.URL:
        return self._base.copy_with(path=self._base.path.rstrip("/") + path)

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx2.create_ssl_context()

    def _hidden(self, text: str) -> str:
        key = self._key.get_secret_value()
        return text.replace(key, HIDDEN) if key else text


class Client(Api):
    """A judge's: a few requests at a time, each until its reply can be read."""

    def __init__(
        self, base_url: str, key: str, retries: int, timeout: float, concurrency: int
    ) -> None:
        advice = "check api_key, or the variable JUDGE_API_KEY"
        super().__init__("the judge", base_url, key, advice, retries)
        for name, value, least in [("retries", retries, 0), ("concurrency", concurrency, 1)]:
            if not isinstance(value, int) or value < least:
                raise InputError(f"the judge's {name} must be {least} or more, not {value!r}")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise InputError(f"the judge's timeout must be above 0 seconds, not {timeout!r}")
        self.timeout, self.concurrency = timeout, concurrency
        # Each job has its own event loop, and asyncio's objects are bound to one.
        self._busy: dict[asyncio.AbstractEventLoop, tuple[asyncio.Semaphore, Flights]] = {}

    async def ask(self, key: str, body: Json, read: Reader) -> list[float]:
        """What `read` makes of the reply. Callers with the same `key` share one request."""
        loop = asyncio.get_running_loop()
        slots, flights = self._busy.setdefault(loop, (asyncio.Semaphore(self.concurrency), {}))

        def landed(flight: asyncio.Task[list[float]]) -> None:
            if not flight.cancelled():
                flight.exception()  # its callers may all have left, and asyncio would complain
            del flights[key]
            if not flights:
                del self._busy[loop]

        if key not in flights:
            flights[key] = loop.create_task(self._verdict(slots, body, read))
            flights[key].add_done_callback(landed)
        return await asyncio.shield(flights[key])

    async def _verdict(self, slots: asyncio.Semaphore, body: Json, read: Reader) -> list[float]:
        deadline, asked, earlier = time.monotonic() + self.timeout, body, ""

        async def attempt() -> list[float]:
            nonlocal asked, earlier
            try:
                try:
                    return read(_text_of(await self.send(CHAT, asked)))
                except ValueError as error:
                    asked = _reminded(body, str(error))
                    raise Unreadable(f"its reply can't be read: {error}") from None
            except TransientError as failure:
                earlier = f"; before that, {failure}"
                raise

        try:
            # The slot is held between tries, so that an overloaded server gets fewer requests.
            async with asyncio.timeout(self.timeout), slots:
                return await self.with_retries(attempt, deadline - time.monotonic())
        except TimeoutError:
            why = f"no verdict within its timeout ({self.timeout:g} s){earlier}"
        raise self.failure(why)


def first_choice(answer: Any) -> Json:
    with suppress(LookupError, TypeError):
        if isinstance(answer["choices"][0]["message"], dict):
            return dict(answer["choices"][0])
    raise TransientError("its reply is not a chat completion; check base_url")


def _text_of(answer: Any) -> str:
    choice = first_choice(answer)
    if choice.get("finish_reason") == "length":  # a 10 may have lost its 0
        raise ValueError("it was cut off at the token limit")
    return text if isinstance(text := choice["message"].get("content"), str) else ""


def _base_url(who: str, base_url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, TypeError):
        url = httpx2.URL(base_url)
        if url.userinfo:
            raise InputError(f"{who}'s base_url must hold no password; pass api_key")
        if url.scheme in ("http", "https") and url.host:
            return url.copy_with(path=url.path.rstrip("/").removesuffix(CHAT))
    raise InputError(f"{who}'s base_url must be an address such as http://localhost:8000/v1")


def _is_private(host: str) -> bool:
    with suppress(ValueError):
        return not ipaddress.ip_address(host).is_global
    return "." not in host or host.endswith((".localhost", ".local", ".internal", ".svc", ".lan"))


def _reminded(body: Json, fault: str) -> Json:
    """At temperature 0 the same request would only get the same reply."""
    *earlier, last = body["messages"]
    note = f"\n\nAn earlier reply of yours was no use: {fault}. Be brief, and keep to the form."
    return {**body, "messages": [*earlier, {**last, "content": last["content"] + note}]}


def _seconds(retry_after: str) -> float:
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
