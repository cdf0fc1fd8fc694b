"""The local copy of a job's run: synced files while it runs, and the whole run at its end."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from stemloop.errors import InputError, StemloopError, check_version
from stemloop.launchers.bundle import hash_file
from stemloop.launchers.job_records import JobRecord
from stemloop.launchers.local_models import RUN_FOLDERS, find_adapter_bases, set_adapter_base
from stemloop.launchers.log_sync import SYNCED_FILES, FileUpdate
from stemloop.runs.outputs import access_of, locked, restricted
from stemloop.utils import files

log = logging.getLogger("stemloop")

FORMAT = 1
MARKER = ".job.json"


class Marker(NamedTuple):
    """The contents of .job.json, which marks a folder as a copy of a job's run."""

    job: str | None
    target: str | None  # None in a copy made by version 0.1
    checkpoints: list[str] | None
    files: dict[str, str] | None  # the hash of each fetched file; None in version 0.1


@contextmanager
def open_local_copy(job: JobRecord, out: str | Path | None) -> Iterator["LocalCopy"]:
    """Open the copy and hold its lock, which tells the dashboard that the run is going on."""
    folder = Path(out or job.out).expanduser()
    with locked(folder), ExitStack() as stage_lock:
        check_folder_is_free(job.name, job.target, folder)
        # A server's folder holds recorded traffic and training sessions, so it is private.
        access = 0o700 if job.command == "serve" else job.access & access_of([folder])
        with restricted(folder, access):
            yield LocalCopy(job, folder, stage_lock)


def check_folder_is_free(name: str, target: str, folder: Path) -> None:
    """Refuse a folder that is not a copy of this job's run, or was trained further locally."""
    files.check_writable(folder, folder=True)
    marker = _read_marker(folder)
    is_copy = (marker.job, marker.target or target) == (name, target)
    is_untouched = marker.checkpoints == _list_checkpoints(folder)
    if any(folder.glob("[!.]*")) and not (is_copy and is_untouched):
        raise InputError(
            f"{folder} holds something other than a copy of the job {name} on {target}: move it "
            f"away, or follow the job with `stemloop jobs fetch {name} --out DIR`"
        )


def _read_marker(folder: Path) -> Marker:
    stored = files.read_json(folder / MARKER) if (folder / MARKER).exists() else {}
    check_version(stored.get("format", FORMAT), FORMAT, folder / MARKER)
    return Marker(*map(stored.get, ("job", "target", "checkpoints", "files")))


def _list_checkpoints(folder: Path) -> list[str]:
    found = (p for run in RUN_FOLDERS for p in (folder / run).glob("checkpoints/step-*"))
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _hash_tree(folder: Path, parts: Iterable[str]) -> dict[str, str]:
    """Hash every file at or below the entries `parts` of a folder. Links are not followed."""
    hashes = {}
    for top in (folder / part for part in parts):
        for path in [top] if top.is_symlink() else [top, *top.rglob("*")]:
            name = path.relative_to(folder).as_posix()
            if path.is_symlink():
                hashes[name] = "link"
            elif path.is_file():
                hashes[name] = hash_file(path).hex()
    return hashes


class LocalCopy:
    """Writes a job's files into `folder`, and never overwrites the user's own files there."""

    def __init__(self, job: JobRecord, folder: Path, stage_lock: ExitStack) -> None:
        self.job, self.folder = job, folder
        self.stage_lock, self.locked_stage = stage_lock, folder  # a loop's current stage
        self.earlier: dict[Path, set[bytes]] = {}  # each file's rows from before this sync

    def _write_marker(self, fetched: dict[str, str]) -> None:
        marker = Marker(self.job.name, self.job.target, _list_checkpoints(self.folder), fetched)
        files.write_json(self.folder / MARKER, {"format": FORMAT, **marker._asdict()})

    def apply(self, update: FileUpdate) -> None:
        file = self.folder / update.name
        if not any(self.folder.glob("[!.]*")):
            self._write_marker({})
        if file.name == "metrics.jsonl" and file.parent not in (self.folder, self.locked_stage):
            self.stage_lock.close()  # a loop has gone on to its next stage
            self.stage_lock.enter_context(locked(file.parent))
            self.locked_stage = file.parent
        if update.append and file.exists():
            if file not in self.earlier:  # a rotated log may start with rows that we already have
                self.earlier[file] = set(file.read_bytes().splitlines(keepends=True))
            rows = update.text.encode(errors="backslashreplace").splitlines(keepends=True)
            with file.open("ab") as stream:
                stream.write(b"".join(row for row in rows if row not in self.earlier[file]))
        else:
            self.earlier[file] = set()
            files.write_text(file, [update.text])

    def replace(self, fetch: Callable[[Path], None]) -> None:
        """Download the whole run with `fetch`, then swap it in. Files added locally are kept."""
        with tempfile.TemporaryDirectory(prefix=".fetching-", dir=self.folder) as temporary:
            fetch(scratch := Path(temporary))
            if not (arrived := sorted(scratch.glob("[!.]*"))):
                raise StemloopError(f"{self.job.name} wrote nothing; `stemloop jobs logs` says why")
            self._relink_adapters(scratch)
            parts = [path.name for path in arrived]
            fetched = _hash_tree(scratch, parts)
            for name in self._find_user_files(parts, fetched):
                (kept := scratch / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.folder / name, kept, follow_symlinks=False)
            unreplaced = _read_marker(self.folder).files
            try:
                for path in arrived:
                    if path.is_dir():
                        files.remove_folder(self.folder / path.name)
                    path.replace(self.folder / path.name)
                unreplaced = {}
            finally:  # after a failure, the old hashes still identify the files not replaced
                self._write_marker(unreplaced or fetched)

    def _find_user_files(self, parts: list[str], fetched: dict[str, str]) -> list[str]:
        """The user's files in the folders that a fetch replaces. Raises if one would be lost."""
        here, marker = _hash_tree(self.folder, parts), _read_marker(self.folder)
        # Version 0.1 stored no hashes. Take it to have fetched the job's files and checkpoints.
        unlisted = {n: h for n, h in here.items() if n in fetched or "checkpoints/" in n}
        earlier = unlisted if marker.files is None else marker.files
        unsynced = (name for name in here if not SYNCED_FILES.fullmatch(name))
        added = [n for n in unsynced if here[n] not in (earlier.get(n), fetched.get(n))]
        for name in added:
            if name in fetched or any(other.startswith(f"{name}/") for other in fetched):
                raise InputError(
                    f"{self.folder / name} was written or changed here, and the job's would "
                    "replace it: move it away, or fetch into another folder with --out"
                )
        return added

    def _relink_adapters(self, run: Path) -> None:
        """Point fetched adapters at the local base model, in place of its path on the cluster."""
        if self.job.model:
            for adapter in find_adapter_bases(run):
                set_adapter_base(adapter, Path(self.job.model))
        for base in sorted(set(find_adapter_bases(run).values())):
            if not Path(base).exists():
                fix = "point base_model_name_or_path in adapter_config.json at a copy"
                log.warning("the adapter's base, %s, is not on this machine: %s", base, fix)
