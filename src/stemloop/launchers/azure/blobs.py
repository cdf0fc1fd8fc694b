"""Uploading and downloading folders, and following logs, in blob storage."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from stemloop.errors import StemloopError
from stemloop.launchers.azure.client import get_or_none, undo_on_failure
from stemloop.launchers.bundle import hash_file, open_content
from stemloop.launchers.polling import polls
from stemloop.launchers.spec import Files

POLL_SECONDS, CHUNK, STREAMS = 5, 2**22, 4
# The default timeout of 20 seconds is too short to upload a request of 64 MB on most links.
UPLOAD_OPTIONS = {"overwrite": True, "max_concurrency": STREAMS, "connection_timeout": 600}
# A job that the platform restarts logs each attempt in a folder of its own.
FIRST_RANK_LOG = re.compile(r"user_logs/(?:retry_(\d+)/)?std_log\D*0*\.txt")


def digest(files: Files) -> str:
    """A hash of the files that is short enough to be an asset's version."""
    whole = hashlib.sha256()
    for name, content in sorted(files.items()):
        content = hash_file(content) if isinstance(content, Path) else content
        whole.update(hashlib.sha256(name.encode()).digest() + hashlib.sha256(content).digest())
    return whole.hexdigest()[:24]


def upload(container: Any, prefix: str, files: Files) -> None:
    """Upload all of the files or, on a failure, none."""
    sent: list[Any] = []
    with undo_on_failure(lambda: [blob.delete_blob() for blob in sent]):
        for name, content in files.items():
            blob = container.get_blob_client(prefix + name)
            with open_content(content) as file:
                blob.upload_blob(file, **UPLOAD_OPTIONS)
            sent.append(blob)


def download(container: Any, prefix: str, folder: Path) -> None:
    """Download a folder without its hidden files, which are locks and scratch files."""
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


def tail(poll: Callable[[], tuple[bool, Mapping[str, Any]]], follow: bool) -> Iterator[str]:
    """Yield the first rank's log. `poll` returns whether the job has ended, and its log blobs."""
    offsets: dict[str, int] = {}
    rest: dict[str, bytes] = {}
    for _ in polls(max_wait=POLL_SECONDS):
        ended, logs = poll()
        attempts = {name: int(m[1] or 0) for name in logs if (m := FIRST_RANK_LOG.fullmatch(name))}
        for name in sorted(attempts, key=attempts.__getitem__):
            properties = get_or_none(logs[name].get_blob_properties)
            size = properties.size if properties else 0
            while (start := offsets.get(name, 0)) < size:
                # Keep each read to one request: a longer one fails if the log grows during it.
                chunk = logs[name].download_blob(start, min(CHUNK, size - start)).readall()
                offsets[name] = start + len(chunk)
                *lines, rest[name] = (rest.get(name, b"") + chunk).split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)
            is_complete = ended or attempts[name] < max(attempts.values())
            if is_complete and (last := rest.pop(name, b"")):
                yield last.decode(errors="replace")
        if ended or not follow:
            return
