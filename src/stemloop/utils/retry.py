"""The one retry policy: exponential backoff with jitter, built on tenacity."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tenacity

MAX_RETRY_AFTER = 600  # seconds; if a server asks for a longer wait, we give up at once

Errors = type[BaseException] | tuple[type[BaseException], ...]


class TransientError(Exception):
    """A failure that a retry may fix. `retry_after` is the wait that the server asked for."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


@dataclass(frozen=True)
class RetryPolicy:
    """How often to retry and how long to wait in between.

    The wait starts at `first_wait` seconds and doubles up to `max_wait`. Jitter shortens each wait
    by up to a half. When the retries or the `timeout` (in seconds) run out, the last error is
    raised. Use it as a call or as a loop:

        reply = policy.retrying(on=OSError)(send, request)

        async for attempt in policy.async_retrying(on=OSError):
            with attempt:
                reply = await send(request)
    """

    retries: float  # after the first attempt; math.inf for no limit
    first_wait: float = 1.0
    max_wait: float = 32.0
    timeout: float = math.inf

    def retrying(
        self, on: Errors = TransientError, sleep: Callable[[float], Any] | None = None
    ) -> tenacity.Retrying:
        """Retry the errors in `on`. Pass an event's `wait` as `sleep` to cut waits short."""
        return tenacity.Retrying(sleep=sleep or time.sleep, **self._options(on))

    def async_retrying(self, on: Errors = TransientError) -> tenacity.AsyncRetrying:
        """Retry the errors in `on`, without blocking the event loop while waiting."""
        return tenacity.AsyncRetrying(**self._options(on))

    def _options(self, on: Errors) -> dict[str, Any]:
        retry = tenacity.retry_if_exception_type(on)
        return {"retry": retry, "wait": self._wait, "stop": self._should_stop, "reraise": True}

    def _wait(self, state: tenacity.RetryCallState) -> float:
        backoff = tenacity.wait_exponential(self.first_wait, self.max_wait)(state)
        # tenacity's jitter would draw from the global generator, which a resumed run restores.
        backoff *= random.SystemRandom().uniform(0.5, 1)
        error = state.outcome.exception() if state.outcome else None
        return max(backoff, error.retry_after if isinstance(error, TransientError) else 0.0)

    def _should_stop(self, state: tenacity.RetryCallState) -> bool:
        time_left = self.timeout - (state.seconds_since_start or 0.0)
        too_long = state.upcoming_sleep > min(time_left, MAX_RETRY_AFTER)
        return too_long or state.attempt_number > self.retries
