"""Error handling for commands: plain messages for a full disk or memory, and no secrets."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from stemloop.errors import StemloopError, first_line, is_out_of_memory
from stemloop.utils.secrets import scrub, secret_scope


@contextmanager
def translate_errors() -> Iterator[None]:
    """Turn a full disk or memory into a StemloopError, and scrub secrets from every error."""
    with secret_scope():
        try:
            yield
        except Exception as error:
            advice = None if isinstance(error, StemloopError) else _resource_advice(error)
            _scrub_chain(error)
            if advice:
                raise StemloopError(scrub(advice)) from error
            raise


def _scrub_chain(error: BaseException | None) -> None:
    """A traceback prints the error's causes too, which may be from the user's own code."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(map(_scrub_argument, error.args))
        error = error.__cause__ or error.__context__


def _scrub_argument(argument: object) -> object:
    return argument if (text := scrub(str(argument))) == str(argument) else text


def _resource_advice(error: Exception) -> str | None:
    # safetensors and tokenizers report a full disk only in the text of a plain error.
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if full or re.search("No space left|quota exceeded|File too large", str(error)):
        return (
            f"the disk is full ({first_line(error)}). Nothing saved earlier is damaged: "
            "free some space and repeat the command"
        )
    if is_out_of_memory(error):
        return (
            "out of memory: lower backend.token_budget or backend.cache_tokens, "
            "set backend.gradient_checkpointing=true, or use a smaller model"
        )
    return None
