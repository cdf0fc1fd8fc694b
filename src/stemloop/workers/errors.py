"""A part of the backends."""

import re
import traceback
from collections.abc import Callable
from typing import Any

from stemloop.errors import InputError, RankLost, StemloopError, first_line, is_out_of_memory
from stemloop.records import Json

FAILURES = {kind.__name__: kind for kind in (InputError, RankLost, StemloopError, MemoryError)}


def capture_errors(work: Callable[[], Any]) -> Json:
    """A result, or a failure that `outcome` raises again."""
    try:
        return {"result": work()}
    except Exception as error:
        if isinstance(error, StemloopError):
            kind = next(name for name, kind in FAILURES.items() if isinstance(error, kind))
            return {"failure": kind, "message": str(error)}
        if is_out_of_memory(error):
            return {"failure": "MemoryError", "message": first_line(error)}
        if re.search("No space left|quota exceeded", str(error)):
            return {"failure": "StemloopError", "message": f"the disk is full: {first_line(error)}"}
        if isinstance(error, RuntimeError) and re.search("gloo|NCCL", str(error)):
            return {
                "failure": "RankLost",
                "message": f"a learner rank is gone: {first_line(error)}",
            }
        return {"failure": "StemloopError", "message": traceback.format_exc().rstrip()}


def unwrap(answer: Json) -> Any:
    if "failure" in answer:
        raise FAILURES[answer["failure"]](answer["message"])
    return answer["result"]
