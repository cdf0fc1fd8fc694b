"""How a command fails: in one line if the machine is at fault, and never quoting a secret."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from stemloop.errors import StemloopError, first_line, is_out_of_memory
from stemloop.utils.secrets import scrub, secret_scope


@contextmanager
def translate_errors() -> Iterator[None]:
    with secret_scope():
        try:
            with _machine_failures():
                yield
        except Exception as error:
            _scrub_chain(error)
            raise


def _scrub_chain(error: BaseException | None) -> None:
    """A traceback prints the error's causes too, which may be from the user's own code."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(map(_scrubbed, error.args))
        error = error.__cause__ or error.__context__


def _scrubbed(argument: object) -> object:
    return argument if (text := scrub(str(argument))) == str(argument) else text


@contextmanager
def _machine_failures() -> Iterator[None]:
    try:
        yield
    except StemloopError:
        raise
    except Exception as error:
        # safetensors and tokenizers report it as a plain error, known only by its text.
        text = str(error)
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if full or re.search("No space left|quota exceeded|File too large", text):
            raise StemloopError(
                f"the disk is full ({first_line(error)}). Nothing saved earlier is damaged: "
                "free some space and repeat the command"
            ) from error
        if is_out_of_memory(error):
            raise StemloopError(
                "out of memory: lower backend.token_budget or backend.cache_tokens, "
                "set backend.gradient_checkpointing=true, or use a smaller model"
            ) from error
        raise
