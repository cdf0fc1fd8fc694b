"""Running one side of a benchmark in a process of its own, so that peak memory is its own."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def isolated(function: Callable, *args: Any) -> tuple[Any, float]:
    """The function's result, and the peak memory in GB: a CUDA device's, if one was used."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, function, *args).result()


def measured(function: Callable, *args: Any) -> tuple[Any, float]:
    import torch

    result = function(*args)
    unit = 1 if sys.platform == "darwin" else 1024
    on_device = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return result, (on_device or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit) / 1e9
