"""Claiming a command's output before any work is done.

No command destroys an input or a file that it did not write, shares its output with another
process, or makes it more readable than its inputs.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from stemloop.chat.json_text import loads
from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.utils import files

Inputs = Iterable[str | Path | None]  # any that is not a file or a folder is ignored
IsOurs = Callable[[Path], bool]
EARLIER_FOLDER = "earlier"
GROUP, OTHERS, READ, ENTER = 0o070, 0o007, 0o444, 0o111


@contextmanager
def claim(out: Path, inputs: Inputs, is_ours: IsOurs, *, folder: bool = False) -> Iterator[int]:
    """Lock a file or folder that will be replaced whole, and yield the permission bits to use.

    `is_ours` tells whether an existing output was written by the same command, and so may go.
    """
    given = list(inputs)
    files.check_writable(out, folder=folder)
    files.check_writable(out.parent, folder=True)
    with _lock(out.with_name(f".{out.name}.lock"), out):
        check_replaceable(out, given, is_ours)
        files.remove_scratch_files(out.parent, out.name)
        yield access_of([*given, out if out.exists() and not _is_empty(out) else None], out)


def check_replaceable(out: Path, inputs: Inputs, is_ours: IsOurs) -> None:
    if not out.exists():
        return
    for source in _existing(inputs):
        if source.samefile(out) or source.resolve().is_relative_to(out.resolve()):
            raise InputError(f"--out would overwrite {source}, an input; choose another path")
    if not (out.is_file() or out.is_dir()):
        raise InputError(f"{out} is a device or a pipe; name a file")
    if not _is_empty(out) and not is_ours(out):
        what = "holds files that are not" if out.is_dir() else "exists, and is not"
        raise InputError(
            f"{out} {what} an earlier output of this command; choose another path, or move it away"
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder that is written in place: that of a run, an evaluation or a loop."""
    files.check_writable(folder, folder=True)
    with _lock(folder / ".lock", folder):
        yield


@contextmanager
def _lock(file: Path, out: Path) -> Iterator[None]:
    """The operating system releases the lock when the process ends, even if it is killed."""
    made = list(takewhile(lambda parent: not parent.exists(), file.parents))
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"{out} is in use by another process") from error
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
            for parent in made:  # only while they are empty
                parent.rmdir()
        lock.release()


def access_of(inputs: Inputs, out: Path | None = None) -> int:
    """Permission bits for an output, such that only those who can read all inputs can read it.

    If `out` is given, an input's private parent folder counts too, unless it also contains `out`.
    """
    given = list(inputs)
    paths = [path.resolve() for path in _existing(given)]
    # Piped input has no permissions to go by, so it counts as private.
    is_piped = any(each == "-" or (each and Path(each).is_fifo()) for each in given)
    access = files.ANYONE & ~(GROUP | OTHERS) if is_piped else files.ANYONE
    above = {up for path in paths for up in path.parents if out and up not in out.resolve().parents}
    for path, needed in [*((path, READ) for path in paths), *((path, ENTER) for path in above)]:
        stat = path.stat()
        if os.name == "posix" and not stat.st_mode & needed & OTHERS:
            same_group = stat.st_mode & needed & GROUP and stat.st_gid == os.getegid()
            access &= ~OTHERS if same_group else ~(GROUP | OTHERS)
    return access


@contextmanager
def restricted(folder: Path, access: int) -> Iterator[None]:
    """Limit the folder's permissions to `access` now, and those of its contents on exit."""
    restrict([folder], access)
    try:
        yield
    finally:
        if access != files.ANYONE:
            restrict(folder.rglob("*"), access)


def restrict(paths: Iterable[Path], access: int) -> None:
    for path in paths:
        with suppress(FileNotFoundError, PermissionError):  # some network drives have no modes
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & (0o7000 | access))


def next_earlier(folder: Path, name: str) -> Path:
    """An unused path to move an outdated result to: FOLDER/earlier/NAME-N."""
    (earlier := folder / EARLIER_FOLDER).mkdir(exist_ok=True)
    taken = (path.name.rpartition("-")[2] for path in earlier.glob(f"{name}-*"))
    return earlier / f"{name}-{max(map(int, filter(str.isdecimal, taken)), default=0) + 1}"


def every_row(test: Callable[[Json], object]) -> IsOurs:
    """An `is_ours` for a JSONL file, each of whose rows must pass `test`."""

    def is_ours(path: Path) -> bool:
        with suppress(ValueError, TypeError, LookupError), path.open("rb") as file:
            return all(test(dict(loads(line))) for line in file)
        return False

    return is_ours


def of_kind(kind: str) -> IsOurs:
    """An `is_ours` for a JSON report with this `kind`."""

    def is_ours(path: Path) -> bool:
        with suppress(InputError, OSError):
            return files.read_json(path).get("kind") == kind
        return False

    return is_ours


def _existing(inputs: Inputs) -> list[Path]:
    paths = (Path(each).expanduser() for each in inputs if each and each != "-")
    return [path for path in paths if os.path.isfile(path) or os.path.isdir(path)]


def _is_empty(path: Path) -> bool:
    return not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)
