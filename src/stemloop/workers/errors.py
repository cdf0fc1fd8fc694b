"""Carry an exception from a worker's process to the driver."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from stemloop.errors import InputError, RankLost, StemloopError, first_line, is_out_of_memory

T = TypeVar("T")

ERROR_TYPES = {kind.__name__: kind for kind in (InputError, RankLost, StemloopError, MemoryError)}


@dataclass(frozen=True)
class WorkerFailure:
    kind: str  # a key of ERROR_TYPES
    message: str


def capture_errors(work: Callable[[], T]) -> T | WorkerFailure:
    """Return the result of `work`, or a failure that `unwrap` raises in another process."""
    try:
        return work()
    except StemloopError as error:
        kind = next(name for name, kind in ERROR_TYPES.items() if isinstance(error, kind))
        return WorkerFailure(kind, str(error))
    except Exception as error:
        if is_out_of_memory(error):
            return WorkerFailure("MemoryError", first_line(error))
        if re.search("No space left|quota exceeded", str(error)):
            return WorkerFailure("StemloopError", f"the disk is full: {first_line(error)}")
        if isinstance(error, RuntimeError) and re.search("gloo|NCCL", str(error)):
            return WorkerFailure("RankLost", f"a learner rank is gone: {first_line(error)}")
        return WorkerFailure("StemloopError", traceback.format_exc().rstrip())


def unwrap(result: T | WorkerFailure) -> T:
    if isinstance(result, WorkerFailure):
        raise ERROR_TYPES[result.kind](result.message)
    return result
