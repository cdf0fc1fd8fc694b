"""Which errors count against the model, and the reward of an episode that failed.

An episode is *masked* (status "error", no reward) if the model can't have caused the error.
Otherwise it has *failed* (status "failed"), and gets a reward no higher than any graded one.
"""

import errno
from collections.abc import Sequence
from dataclasses import replace

from stemloop.errors import InputError, RetryableError
from stemloop.records import Trace

# By name, since HTTP and database clients don't derive their errors from Python's ConnectionError.
CONNECTION_ERRORS = {
    "ConnectionError",  # Python, requests, redis
    "gaierror",  # no such host
    *("NetworkError", "ConnectTimeout", "PoolTimeout"),  # httpx
    *("ProxyError", "RemoteProtocolError"),  # httpx
    *("ClientOSError", "ConnectionTimeoutError", "ServerDisconnectedError"),  # aiohttp
    "APIConnectionError",  # openai, anthropic
}
# The model can cause these: its code ends a child process, or keeps a service busy.
NOT_CONNECTION_ERRORS = {"BrokenPipeError", "APITimeoutError"}
NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
UNAVAILABLE = (429, 502, 503, 504, 529)  # HTTP statuses


def is_masked(error: BaseException) -> bool:
    """Whether the error, or any in its chain of causes, is one that the model can't cause."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        if isinstance(link, BaseExceptionGroup):
            return all(map(is_masked, link.exceptions))
        if isinstance(link, RetryableError | InputError) or _is_unreachable(link):
            return True
        seen.add(id(link))
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return False


def _is_unreachable(error: BaseException) -> bool:
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & CONNECTION_ERRORS:
        return not names & NOT_CONNECTION_ERRORS
    if isinstance(error, OSError) and error.errno in NO_ROUTE:
        return True
    if str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY"):
        return True
    response = getattr(error, "response", error)
    return any(getattr(response, name, None) in UNAVAILABLE for name in ("status_code", "status"))


def failure_reward(traces: Sequence[Trace]) -> float:
    """The reward for a failed episode in this batch, which no graded episode is below.

    It is 0 if no reward is negative, and else twice the lowest. If a reward of 0 passes, it is at
    most -1.
    """
    bounds = [0.0]
    for trace in traces:
        if trace.reward is not None:
            bounds.append(2 * trace.reward if trace.graded else trace.reward)
        if trace.reward == 0 and trace.passed:
            bounds.append(-1.0)
    return min(bounds)


def apply_failure_reward(traces: Sequence[Trace], at_most: float = 0.0) -> list[Trace]:
    """Give every failed trace the same `failure_reward`.

    Call it on traces that were scored in separate batches, before they are stored or compared.
    """
    reward = min(failure_reward(traces), at_most)
    return [replace(t, reward=reward) if t.status == "failed" else t for t in traces]
