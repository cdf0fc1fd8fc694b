"""Failures of the machine, each as one line."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from stemloop.errors import StemloopError, first_line, is_out_of_memory


@contextmanager
def explained() -> Iterator[None]:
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
