"""torch.compile for the small functions between matrix products, each of which becomes a kernel."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

RECOMPILE_LIMIT = 64  # one kernel for each width, dtype and gradient mode
# Compiling and recording both synchronise the device, which would break another thread's recording.
PREPARING = threading.RLock()


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled once for any number of tokens, which is its tensors' first dimension."""
    fast = torch.compile(function)

    def call(*args: Any) -> Any:
        for arg in args:
            if isinstance(arg, Tensor) and arg.ndim > 1:
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, specialize_float=True):
            return fast(*args)

    return call
