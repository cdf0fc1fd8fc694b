"""Grouping items into batches, and an ordered map over batches in worker processes.

    with ProcessPool() as workers:
        for result in workers.map(partial(parse, options), batches):
            ...

Each worker is a new Python process that talks over its standard input and output. Unlike those of
`multiprocessing`, it neither forks (unsafe with threads or torch) nor imports the user's script
(which would need a `__main__` guard), and it ends when its pipe closes, even if we are killed.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any, Self, TypeVar, cast

from stemloop.errors import StemloopError

T = TypeVar("T")
Batch = TypeVar("Batch")
Result = TypeVar("Result")

FEW_BATCHES = 8  # up to this many are done in-process, faster than workers could start
READY = b"stemloop worker ready\n"
# Without these, glibc frees memory after each batch, and every page of the next one faults.
MALLOC_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": str(2**26), "MALLOC_MMAP_THRESHOLD_": str(2**24)}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def batched(
    items: Iterable[T], limit: int, size: Callable[[T], int] | None = None
) -> Iterator[list[T]]:
    """Close each batch once the sizes of its items reach `limit`. By default an item counts 1."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + (size(item) if size else 1)) >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def usable_cores() -> int:
    """The number of cores, within CPU affinity, the cgroup's quota and $LOKY_MAX_CPU_COUNT."""
    from joblib import cpu_count  # slow to import

    return int(cpu_count())


class ProcessPool:
    """Up to `count` processes, by default one for each usable core. They start when needed."""

    def __init__(self, count: int | None = None) -> None:
        self._count = count
        self._threads: ThreadPoolExecutor | None = None  # each thread waits on one worker
        self._local = threading.local()
        self._started: list[_Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            for worker in self._started:
                worker.process.kill()  # or its thread would wait for the batch
            self._threads.shutdown()
        for worker in self._started:
            worker.close()

    def map(
        self, function: Callable[[Batch], Result], batches: Iterable[Batch]
    ) -> Iterator[Result]:
        """Like the built-in `map`, errors included, reading two batches ahead for each worker.

        `function` is pickled, once for each worker, so it may hold large settings. It must not
        log, depend on earlier batches, or return a `hash()`, which differs between processes.
        A batch should take a tenth of a second or so. Bytes are the cheapest thing to send.
        """
        failures: list[Exception] = []
        rest = _until_failure(batches, failures)
        first = list(islice(rest, FEW_BATCHES + 1))
        count = (self._count or usable_cores()) if len(first) > FEW_BATCHES else 1
        every = chain(iter(first), rest)
        del first
        yield from (self._pool_map(function, every, count) if count > 1 else map(function, every))
        if failures:
            raise failures[0]

    def _pool_map(
        self, function: Callable[[Batch], Result], batches: Iterable[Batch], count: int
    ) -> Iterator[Result]:
        self._threads = self._threads or ThreadPoolExecutor(count, "stemloop-worker")
        pickled = pickle.dumps(function)
        pending: deque[Future[Result]] = deque()
        for batch in batches:
            pending.append(self._threads.submit(self._call, pickled, batch))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _call(self, function: bytes, batch: Any) -> Any:
        if not hasattr(self._local, "worker"):
            self._local.worker = _Worker()
            self._started.append(self._local.worker)
        return self._local.worker.call(function, batch)


def _until_failure(batches: Iterable[Batch], failures: list[Exception]) -> Iterator[Batch]:
    """Hold back an error from reading ahead, so that earlier results are yielded first."""
    try:
        yield from batches
    except Exception as error:
        failures.append(error)


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**MALLOC_OPTIONS, **os.environ, **ONE_THREAD},
            # Ctrl-C goes to the main process alone, which then stops its workers.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._requests = cast(IO[bytes], self.process.stdin)
        self._replies = cast(IO[bytes], self.process.stdout)
        self._function: bytes | None = None
        # Python's start-up files may print something first.
        any(line.endswith(READY) for line in self._replies)

    def call(self, function: bytes, batch: Any) -> Any:
        new, self._function = None if function is self._function else function, function
        try:
            pickle.dump((new, batch), self._requests)
            self._requests.flush()
            result, error = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise StemloopError(
                f"a worker process died (exit code {self.process.returncode}). If memory ran out, "
                "use fewer workers, as with LOKY_MAX_CPU_COUNT=1"
            ) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        for pipe in (self._requests, self._replies):
            with suppress(OSError):
                pipe.close()
        self.process.wait()


def serve() -> None:
    """A worker's main loop."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a library's print can't corrupt a reply
    function: Any = None
    with suppress(OSError, EOFError, pickle.UnpicklingError), replies:  # the main process is gone
        replies.write(READY)
        replies.flush()
        while True:
            new, batch = pickle.load(sys.stdin.buffer)
            gc.disable()  # a batch makes many objects, which are gone when it ends
            try:
                function = pickle.loads(new) if new else function
                reply = pickle.dumps((function(batch), None))
            except Exception as error:
                reply = pickle.dumps((None, _make_picklable(error)))
            gc.enable()
            replies.write(reply)
            replies.flush()


def _make_picklable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a stand-in if it can't be pickled."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, StemloopError):
        error.add_note(f"In a worker process:\n{frames}")
    return error
