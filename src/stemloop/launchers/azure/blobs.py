"""Folders and logs in blob storage."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from stemloop.errors import StemloopError
from stemloop.launchers.azure.client import found, undoing

Files = Mapping[str, Path | bytes]
POLL_SECONDS, CHUNK, STREAMS = 5, 2**22, 4
# The client's 20 seconds must cover a request of up to 64 MB, which few uplinks manage.
SENDING = {"overwrite": True, "max_concurrency": STREAMS, "connection_timeout": 600}
# A job that the platform restarts logs each try in a folder of its own.
FIRST_LOG = re.compile(r"user_logs/(?:retry_(\d+)/)?std_log\D*0*\.txt")


def digest(files: Files) -> str:
    """Short enough for an asset's version."""
    whole = hashlib.sha256()
    for name, content in sorted(files.items()):
        if isinstance(content, Path):
            with content.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
        whole.update(hashlib.sha256(name.encode()).digest() + hashlib.sha256(content).digest())
    return whole.hexdigest()[:24]


def upload(container: Any, prefix: str, files: Files) -> None:
    """All the files or none."""
    sent: list[Any] = []
    with undoing(lambda: [blob.delete_blob() for blob in sent]):
        for name, content in files.items():
            blob = container.get_blob_client(prefix + name)
            if isinstance(content, bytes):
                blob.upload_blob(content, **SENDING)
            else:
                with content.open("rb") as file:
                    blob.upload_blob(file, **SENDING)
            sent.append(blob)


def download(container: Any, prefix: str, folder: Path) -> None:
    """Without hidden names, which are locks and scratch files."""
    listed = list(container.list_blobs(name_starts_with=prefix or None, include=["metadata"]))
    folders = {b.name for b in listed if (b.metadata or {}).get("hdi_isfolder") == "true"}
    folders |= {str(parent) for b in listed for parent in PurePosixPath(b.name).parents}
    names = [b.name for b in listed if b.name not in folders and not b.name.endswith("/")]
    for name in (n for n in names if not re.search(r"(^|/)\.", n.removeprefix(prefix))):
        path = folder / name.removeprefix(prefix)
        if not path.resolve().is_relative_to(folder.resolve()):
            raise StemloopError(f"the job's output holds {name!r}, which leads outside {folder}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            container.download_blob(name, max_concurrency=STREAMS).readinto(file)


def tail(look: Callable[[], tuple[bool, Mapping[str, Any]]], follow: bool) -> Iterator[str]:
    """The first rank's lines. `look` says whether the job has ended, then gives its logs."""
    read: dict[str, int] = {}
    rest: dict[str, bytes] = {}
    while True:
        ended, logs = look()
        tries = {name: int(m[1] or 0) for name in logs if (m := FIRST_LOG.fullmatch(name))}
        for name in sorted(tries, key=tries.__getitem__):
            size = properties.size if (properties := found(logs[name].get_blob_properties)) else 0
            while (start := read.get(name, 0)) < size:
                # One request each: a longer read fails if the log grows meanwhile.
                chunk = logs[name].download_blob(start, min(CHUNK, size - start)).readall()
                read[name] = start + len(chunk)
                *lines, rest[name] = (rest.get(name, b"") + chunk).split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)
            over = ended or tries[name] < max(tries.values())
            if over and (last := rest.pop(name, b"")):
                yield last.decode(errors="replace")
        if ended or not follow:
            return
        time.sleep(POLL_SECONDS)
