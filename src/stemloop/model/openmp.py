"""How torch's threads wait for each other on Linux: by spinning, unless a core is taken.

Spinning is fastest on an idle machine. But a thread that spins keeps its core from a teammate that
another program has pushed aside, and then a step takes several times as long.

GNU OpenMP hardly spins while the process has more of its threads than cores, and has no other
switch that works after start-up. So we keep a spare team asleep while other programs are busy.
The work is divided as before, so results stay the same to the last bit.
"""

import contextlib
import ctypes
import os
import threading
import time
from functools import cache

import psutil
import torch

INTERVAL = 0.25  # seconds between two looks at the load
TOLERATED = 0.4  # of a core that torch's threads need


@cache
def watch_load() -> None:
    with contextlib.suppress(OSError, AttributeError, TypeError):  # on other systems
        if ctypes.CDLL(None).omp_pause_resource_all and torch.get_num_threads() > 1:
            cores = os.sched_getaffinity(0)
            threading.Thread(target=_watch, args=[cores], name="load", daemon=True).start()


def _watch(cores: set[int]) -> None:
    process, was_busy = ctypes.CDLL(None), False
    while True:
        start, before = time.monotonic(), _others_seconds(cores)
        time.sleep(INTERVAL)
        taken = (_others_seconds(cores) - before) / (time.monotonic() - start)
        busy = taken > max(len(cores) - torch.get_num_threads(), 0) + TOLERATED
        if busy and not was_busy:
            process.GOMP_parallel(process.getpid, None, len(cores) + 1, 0)  # any harmless task
        elif was_busy and not busy:
            process.omp_pause_resource_all(1)  # ends this thread's team
        was_busy = busy


def _others_seconds(cores: set[int]) -> float:
    """The CPU time that other processes have used on these cores."""
    times = (own for core, own in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return float(sum(own.user + own.nice + own.system for own in times)) - time.process_time()
