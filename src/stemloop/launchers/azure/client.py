"""Helpers for Azure's SDK: importing it, making an HTTP client, and translating its errors."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from stemloop.errors import InputError, StemloopError, first_line, require

T = TypeVar("T")

MANAGED_BY = {"managed-by": "stemloop"}  # the tag on everything that we create
RETRIES, CAUSE_CHARS = 8, 700
MORE_QUOTA = "ask for more in the portal, or lower job.nodes or job.gpus, or change job.machine"


def sdk(module: str) -> Any:
    return require(f"azure.{module}", "azure", "Azure")


def is_managed(tags: Mapping[str, str] | None) -> bool:
    return MANAGED_BY.items() <= (tags or {}).items()


def http_client(url: str, credential: Any, scope: str) -> Any:
    """A client that renews its token, waits when it is throttled, and follows no redirect."""
    policies = sdk("core.pipeline.policies")
    retry = policies.RetryPolicy(retry_status=RETRIES)
    token = policies.BearerTokenCredentialPolicy(credential, scope)
    return sdk("core").PipelineClient(url, policies=[retry, token])


@contextmanager
def azure_errors(action: str) -> Iterator[None]:
    """Turn Azure's errors into one line. `action` completes "can't ..."."""
    errors = sdk("core.exceptions")
    try:
        yield
    except errors.AzureError as error:
        status, cause = getattr(error, "status_code", None), _cause(error)
        if status == 403:
            fix = "ask the resource's owner for a role that allows it"
        elif isinstance(error, errors.ClientAuthenticationError) or status == 401:
            fix = "sign in with `az login`, or choose another job.credential"
        elif "quota" in cause.lower():
            fix = MORE_QUOTA
        else:
            kind = InputError if status in (400, 404) else StemloopError
            raise kind(f"can't {action}: {cause}") from error
        raise InputError(f"can't {action} ({cause}): {fix}") from error


def _cause(error: Exception) -> str:
    """Resource Manager often says just "The request is invalid", with the reason in `details`."""
    details = getattr(getattr(error, "error", None), "details", None) or []
    words = " ".join([first_line(error), *(each.message or "" for each in details)]).split()
    # A storage address carries its signature, which is a secret.
    return re.sub(r"\?\S*sig=\S*", "", " ".join(words))[:CAUSE_CHARS]


@contextmanager
def undo_on_failure(undo: Callable[..., object], *arguments: Any) -> Iterator[None]:
    """Call `undo` if the block fails or is interrupted. A failure of `undo` is not reported."""
    try:
        yield
    except BaseException:
        with suppress(sdk("core.exceptions").AzureError):
            undo(*arguments)
        raise


def get_or_none(get: Callable[..., T], *names: str) -> T | None:
    """Call `get`, and return None for a 404."""
    try:
        return get(*names)
    except sdk("core.exceptions").ResourceNotFoundError:
        return None
