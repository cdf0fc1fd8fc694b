"""Compiling a kernel, and calling it with tensors."""

import logging
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba.core import event
from numpy.typing import NDArray
from torch import Tensor

log = logging.getLogger("stemloop")

Array = NDArray[Any]  # contiguous; bfloat16 is stored as uint16, since numpy has no such type
F = TypeVar("F", bound=Callable[..., Any])

_DEFAULTS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
_launching = threading.Lock()  # numba's own thread pool, used without OpenMP, takes one caller
_caller = threading.local()


class _CompileNote(event.Listener):
    """Says once why a first run pauses. Loading a cached kernel is no such event."""

    said = False

    def on_start(self, event: Any) -> None:
        if not self.said and event.data["dispatcher"].__module__.startswith(__package__):
            log.info("compiling kernels for this CPU; later runs reuse them")
            self.said = True

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _CompileNote())


def kernel(**options: Any) -> Callable[[F], F]:
    """Compile a function at its first call, and keep the result on disk for later processes."""

    def decorate(function: F) -> F:
        # The name goes into the cache's key. numba itself misses a change in a file that is called.
        function.__qualname__ += f"_{_SOURCES:x}"
        try:
            return cast(F, numba.njit(function, cache=True, **_DEFAULTS | options))
        except RuntimeError:  # there is no folder to write to, as in a read-only container
            return cast(F, numba.njit(function, **_DEFAULTS | options))

    return decorate


def launch(function: Callable[..., None], *args: Any) -> None:
    """Run a kernel on torch's threads. It writes its results into some of the tensors."""
    arrays = [_as_array(arg) if isinstance(arg, Tensor) else arg for arg in args]
    with _launching:
        if getattr(_caller, "threads", 0) != (threads := torch.get_num_threads()):
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            torch.set_num_threads(threads)  # numba's first call resets OpenMP's count
            _caller.threads = threads
        function(*arrays)


def _as_array(tensor: Tensor) -> Array:
    tensor = tensor.contiguous()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    if torch.is_inference_mode_enabled():
        return tensor.numpy(force=tensor.requires_grad)
    # This is slower, but `numpy` would stop FSDP from ever freeing a weight's storage.
    return np.from_dlpack(tensor.detach())
