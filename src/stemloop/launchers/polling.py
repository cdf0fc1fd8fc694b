"""Waiting for a platform to reach some state, and reading the streams that it sends."""

import math
from collections.abc import Callable, Iterable, Iterator

from stemloop.errors import StemloopError
from stemloop.utils.retry import RetryPolicy


class NotReady(StemloopError):
    """The platform is not ready yet. If it never is, the user sees this error."""


def polls(seconds: float = math.inf, failure: str = "", max_wait: float = 2) -> Iterator[None]:
    """Yield each time that the platform should be asked: at once, and then with backoff.

    After `seconds`, raise a StemloopError with the message `failure`.
    """
    for attempt in RetryPolicy(math.inf, 0.1, max_wait, seconds).retrying(on=NotReady):
        yield
        with attempt:  # the caller is still in its loop
            raise NotReady(failure)


def wait_until(is_done: Callable[[], object], seconds: float = math.inf, failure: str = "") -> None:
    for _ in polls(seconds, failure):
        if is_done():
            return


def split_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
    if rest:
        yield rest.decode(errors="replace")
