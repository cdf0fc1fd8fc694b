"""The requests of an LLM judge: a few at a time, each retried until its reply has a verdict."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.utils.openai_client import CHAT, Api, BadReply, EndpointUnavailable, first_choice
from stemloop.utils.retry import TransientError

ScoreParser = Callable[[str], list[float]]  # raises ValueError if the reply has no verdict
InFlight = dict[str, asyncio.Task[list[float]]]


class JudgeClient(Api):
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
        self._timeout, self._concurrency = timeout, concurrency
        # Each job has its own event loop, and asyncio's objects are bound to one.
        self._by_loop: dict[asyncio.AbstractEventLoop, tuple[asyncio.Semaphore, InFlight]] = {}

    async def request_scores(self, key: str, body: Json, parse: ScoreParser) -> list[float]:
        """Send `body` and parse the reply. Concurrent calls with the same `key` share a request."""
        loop = asyncio.get_running_loop()
        fresh: tuple[asyncio.Semaphore, InFlight] = asyncio.Semaphore(self._concurrency), {}
        slots, in_flight = self._by_loop.setdefault(loop, fresh)

        def forget(request: asyncio.Task[list[float]]) -> None:
            if not request.cancelled():
                request.exception()  # if every caller has left, asyncio would log it as unseen
            del in_flight[key]
            if not in_flight:
                del self._by_loop[loop]

        if key not in in_flight:
            in_flight[key] = loop.create_task(self._score(slots, body, parse))
            in_flight[key].add_done_callback(forget)
        return await asyncio.shield(in_flight[key])

    async def _score(self, slots: asyncio.Semaphore, body: Json, parse: ScoreParser) -> list[float]:
        deadline, next_body, last_error = time.monotonic() + self._timeout, body, ""

        async def attempt() -> list[float]:
            nonlocal next_body, last_error
            try:
                try:
                    return parse(_reply_text(await self.send(CHAT, next_body)))
                except ValueError as error:
                    next_body = _with_reminder(body, str(error))
                    raise BadReply(f"its reply can't be read: {error}") from None
            except TransientError as error:
                last_error = f"; before that, {error}"
                raise

        try:
            # The slot is held between attempts, so that an overloaded server gets fewer requests.
            async with asyncio.timeout(self._timeout), slots:
                return await self.with_retries(attempt, deadline - time.monotonic())
        except TimeoutError:
            reason = f"no verdict within its timeout ({self._timeout:g} s){last_error}"
        raise EndpointUnavailable(self.format_error(reason))


def _reply_text(completion: Any) -> str:
    choice = first_choice(completion)
    if choice.get("finish_reason") == "length":  # a score of 10 may have been cut to 1
        raise ValueError("it was cut off at the token limit")
    return text if isinstance(text := choice["message"].get("content"), str) else ""


def _with_reminder(body: Json, fault: str) -> Json:
    """Tell the judge what was wrong. At temperature 0 the same request gets the same reply."""
    *earlier, last = body["messages"]
    note = f"\n\nAn earlier reply of yours was no use: {fault}. Be brief, and keep to the form."
    return {**body, "messages": [*earlier, {**last, "content": last["content"] + note}]}
