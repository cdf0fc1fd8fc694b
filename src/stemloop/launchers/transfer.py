"""Downloading a folder from Ray, whose Jobs API returns logs but no files.

A helper job runs this module, which prints the folder as a base64 tar archive and its sha256.
"""

import base64
import binascii
import hashlib
import os
import signal
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from stemloop.errors import StemloopError
from stemloop.launchers.bundle import unpack

DATA, END, REFUSED = "::data:: ", "::end:: ", "::refused:: "
CHUNK, MAX_BYTES = 2**18, 2**33
WAIT_SECONDS = 3600


def send(folder: Path) -> None:
    found = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
    found = {name: path for name, path in found.items() if "/." not in f"/{name.as_posix()}"}
    if not folder.is_dir():
        cause = "the job wrote nothing, or ran on a node that does not share it"
        print(f"{REFUSED}there is no {folder} on the cluster: {cause}", flush=True)
    elif sum(path.stat().st_size for path in found.values()) > MAX_BYTES:
        limit = f"{MAX_BYTES // 2**30} GB, the limit"
        print(f"{REFUSED}{folder} has more than {limit}; copy it with rsync", flush=True)
    else:
        _print_archive(found)


def _print_archive(files: dict[Path, Path]) -> None:
    def write(chunk: bytes) -> None:
        digest.update(chunk)
        print(DATA + base64.b64encode(chunk).decode())

    digest, out = hashlib.sha256(), SimpleNamespace(write=write)
    with tarfile.open(fileobj=out, mode="w|", bufsize=CHUNK, dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, name.as_posix())
    print(END + digest.hexdigest(), flush=True)


def receive(lines: Iterable[str], folder: Path) -> None:
    digest, last = hashlib.sha256(), "it printed nothing"
    with tempfile.TemporaryDirectory(prefix=".archive-", dir=folder) as scratch:
        with (archive := Path(scratch, "run.tar")).open("wb") as file:
            for last in lines:
                if last.startswith((END, REFUSED)):
                    break
                if last.startswith(DATA):
                    with suppress(binascii.Error):  # the checksum then fails
                        file.write(chunk := base64.b64decode(last.removeprefix(DATA)))
                        digest.update(chunk)
        if last != END + digest.hexdigest():
            cut = last.startswith((DATA, END))
            cause = "the copy arrived damaged; try again" if cut else last.removeprefix(REFUSED)
            raise StemloopError(f"can't fetch the run: {cause[:300]}")
        unpack(archive, folder)


def main() -> None:
    """Print the folder, wait to be stopped, and empty the log, which is as large as the run."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        send(Path(sys.argv[1]).expanduser())
        time.sleep(WAIT_SECONDS)
    with suppress(OSError):
        os.ftruncate(sys.stdout.fileno(), 0)


if __name__ == "__main__":
    main()
