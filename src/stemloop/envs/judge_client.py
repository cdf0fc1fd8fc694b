"""Asking an OpenAI-compatible endpoint, a few requests at a time, until the reply can be read."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from ssl import SSLContext

import httpx2
from pydantic import SecretStr

from stemloop.errors import InputError, StemloopError, first_line
from stemloop.records import Json
from stemloop.store.secrets import HIDDEN

BACKOFF = 1.0  # seconds before the first retry; each later one waits twice as long
LOCAL = ("localhost", "127.0.0.1", "::1")

Reader = Callable[[str], list[float]]
Flights = dict[str, asyncio.Task[list[float]]]


class _Passing(Exception):
    """A failure that another try may mend."""

    def __init__(self, why: str, wait: float = 0.0) -> None:
        super().__init__(why)
        self.wait = wait


class Client:
    def __init__(
        self, base_url: str, key: str, retries: int, timeout: float, concurrency: int
    ) -> None:
        if not isinstance(key, str) or not (key.isascii() and key.strip().isprintable()):
            raise InputError("the judge's key must be one line of ASCII text")
        for name, value, least in [("retries", retries, 0), ("concurrency", concurrency, 1)]:
            if not isinstance(value, int) or value < least:
                raise InputError(f"the judge's {name} must be {least} or more, not {value!r}")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise InputError(f"the judge's timeout must be above 0 seconds, not {timeout!r}")
        self._url, self._key = _completions_url(base_url), SecretStr(key.strip())
        self.host = self._url.netloc.decode()
        self.address = self.host + self._url.path
        self.retries, self.timeout, self.concurrency = retries, timeout, concurrency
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
            flights[key] = loop.create_task(self._persist(slots, body, read))
            flights[key].add_done_callback(landed)
        return await asyncio.shield(flights[key])

    async def _persist(self, slots: asyncio.Semaphore, body: Json, read: Reader) -> list[float]:
        deadline, asked, why = time.monotonic() + self.timeout, body, ""
        try:
            # The slot is held between tries, so that an overloaded server gets fewer requests.
            async with asyncio.timeout(self.timeout), slots:
                for attempt in range(self.retries + 1):
                    wait = BACKOFF * 2 ** min(attempt, 5) * random.SystemRandom().uniform(0.5, 1)
                    try:
                        return read(await self._reply(asked))
                    except _Passing as failure:
                        why, wait = str(failure), max(wait, failure.wait)
                    except ValueError as error:
                        why = f"its reply can't be read: {error}"
                        asked = _reminded(body, str(error))
                    if attempt == self.retries or time.monotonic() + wait > deadline:
                        break
                    await asyncio.sleep(wait)
        except TimeoutError:
            earlier = f"; before that, {why}" if why else ""
            why = f"no verdict within its timeout ({self.timeout:g} s){earlier}"
        raise self._failure(why)

    async def _reply(self, body: Json) -> str:
        key = self._key.get_secret_value()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        proxied = self._url.host not in LOCAL
        try:
            async with httpx2.AsyncClient(verify=self._tls, timeout=None, trust_env=proxied) as web:
                response = await web.post(self._url, json=body, headers=headers)
        except httpx2.RequestError as error:
            raise _Passing(f"{type(error).__name__}: {first_line(error)}") from None
        status = response.status_code
        if status in (401, 403):  # the body may quote part of the key
            raise self._failure(f"HTTP {status}; check api_key, or the variable JUDGE_API_KEY")
        if not response.is_success:
            why = f"HTTP {status}: {' '.join(self._hidden(response.text).split())[:200]}"
            if status == 404:
                why += f" (at {self._url.path}; check the model, and that base_url ends in /v1)"
            if status not in (408, 429) and status < 500:
                raise self._failure(why)
            wait = _seconds(response.headers.get("retry-after", ""))
            raise _Passing(f"{why} (it asks for a wait of {wait:.0f} s)" if wait else why, wait)
        try:
            choice = response.json()["choices"][0]
            text, cut = choice["message"]["content"], choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError):
            raise _Passing("its reply is not a chat completion; check base_url") from None
        if cut:  # a 10 may have lost its 0
            raise ValueError("it was cut off at the token limit")
        return text if isinstance(text, str) else ""

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx2.create_ssl_context()

    def _failure(self, why: str) -> StemloopError:
        return StemloopError(f"the judge at {self.host}: {self._hidden(why)}")

    def _hidden(self, text: str) -> str:
        key = self._key.get_secret_value()
        return text.replace(key, HIDDEN) if key else text


def _completions_url(base_url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, TypeError):
        url = httpx2.URL(base_url)
        if url.userinfo:
            raise InputError("the judge's base_url must hold no password; pass api_key")
        if url.scheme in ("http", "https") and url.host:
            base = url.path.rstrip("/").removesuffix("/chat/completions")
            return url.copy_with(path=f"{base}/chat/completions")
    raise InputError("the judge's base_url must be an address such as http://localhost:8000/v1")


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
