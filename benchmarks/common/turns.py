"""Trainers that take turns step by step, so that a machine's changes of speed meet all alike."""

import multiprocessing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.common.isolated import measured
from benchmarks.common.sides import importing_from


def in_turns(
    jobs: Sequence[tuple], between: Callable[[], None], sources: Sequence[Path | None] = ()
) -> list[tuple[Any, float]]:
    """Each job's result and peak memory in GB. A job is a function and its arguments.

    It has a process of its own, and gets one more argument, which it calls to give up its turn.
    `sources` has, for each job, the folder to import Stemloop from, or None for the usual one.
    """
    context, waiting, results = multiprocessing.get_context("spawn"), [], {}
    for index, job in enumerate(jobs):
        ours, theirs = context.Pipe()
        with importing_from(sources[index] if sources else None):
            context.Process(target=_serve, args=(theirs, *job), daemon=True).start()
        theirs.close()
        waiting.append((index, ours))
    while waiting:
        index, pipe = waiting.pop(0)
        pipe.send("go")
        if (result := pipe.recv()) is None:
            waiting.append((index, pipe))
        else:
            results[index] = result
        between()
    return [results[index] for index in range(len(jobs))]


def _serve(pipe: Any, function: Callable, *args: Any) -> None:
    def pause(*_: Any) -> None:
        pipe.send(None)
        pipe.recv()

    pipe.recv()
    pipe.send(measured(function, *args, pause))
