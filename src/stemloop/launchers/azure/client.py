"""Asking Azure, and what to say when it refuses."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from stemloop.errors import InputError, StemloopError, first_line, require

T = TypeVar("T")

RETRIES, CAUSE_CHARS = 8, 700
MORE_QUOTA = "ask for more in the portal, or lower job.nodes or job.gpus, or change job.machine"


def sdk(module: str) -> Any:
    return require(f"azure.{module}", "azure", "Azure")


def pipeline(url: str, credential: Any, scope: str) -> Any:
    """A client that renews its token, waits when it is throttled, and follows no redirect."""
    policies = sdk("core.pipeline.policies")
    retry = policies.RetryPolicy(retry_status=RETRIES)
    token = policies.BearerTokenCredentialPolicy(credential, scope)
    return sdk("core").PipelineClient(url, policies=[retry, token])


@contextmanager
def asking(action: str) -> Iterator[None]:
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
    """Resource Manager often says only "The request is invalid", and why in the details."""
    details = getattr(getattr(error, "error", None), "details", None) or []
    words = " ".join([first_line(error), *(each.message or "" for each in details)]).split()
    # A storage address carries its signature, which is a secret.
    return re.sub(r"\?\S*sig=\S*", "", " ".join(words))[:CAUSE_CHARS]


@contextmanager
def undoing(undo: Callable[..., object], *arguments: Any) -> Iterator[None]:
    """If the block fails or is interrupted. That first failure is the one to report."""
    try:
        yield
    except BaseException:
        with suppress(sdk("core.exceptions").AzureError):
            undo(*arguments)
        raise


def found(get: Callable[..., T], *names: str) -> T | None:
    try:
        return get(*names)
    except sdk("core.exceptions").ResourceNotFoundError:
        return None
