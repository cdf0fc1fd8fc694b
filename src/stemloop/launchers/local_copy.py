"""The local folder that holds a job's run: first its mirror, then all of it."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stemloop.errors import InputError, StemloopError, check_version
from stemloop.launchers import local_models
from stemloop.launchers.job_records import JobRecord
from stemloop.launchers.log_sync import NAMES, Update
from stemloop.records import Json
from stemloop.runs.outputs import access_of, locked, restricted
from stemloop.utils import files
from stemloop.utils.files import read_json

log = logging.getLogger("stemloop")

FORMAT = 1
MARKER = ".job.json"


@contextmanager
def local_copy(job: JobRecord, folder: Path) -> Iterator["Copy"]:
    """Holds the folder's lock, by which the dashboard knows that the run goes on."""
    with locked(folder), ExitStack() as stage:
        check_free(job.name, job.target, folder)
        # A server's folder holds its record and its sessions.
        access = 0o700 if job.command == "serve" else job.access & access_of([folder])
        with restricted(folder, access):
            yield Copy(job, folder, stage)


def check_free(name: str, target: str, folder: Path) -> None:
    """Refuse a folder with anything but this job's run, or with steps that were trained here."""
    files.check_writable(folder, folder=True)
    was = _read_marker(folder)
    ours = (was.get("job"), was.get("target", target)) == (name, target)
    if any(folder.glob("[!.]*")) and not (ours and was.get("checkpoints") == _checkpoints(folder)):
        raise InputError(
            f"{folder} holds something other than a copy of the job {name} on {target}: move it "
            f"away, or follow the job with `stemloop jobs fetch {name} --out DIR`"
        )


def _read_marker(folder: Path) -> Json:
    marker = read_json(folder / MARKER) if (folder / MARKER).exists() else {}
    check_version(marker.get("format", FORMAT), FORMAT, folder / MARKER)
    return marker


def _checkpoints(folder: Path) -> list[str]:
    found = (f"{run}checkpoints/step-*" for run in ("", "sft/", "grpo/"))
    return sorted(p.relative_to(folder).as_posix() for each in found for p in folder.glob(each))


def _hashes(folder: Path, parts: Iterable[str]) -> dict[str, str]:
    """Of the files at and below some names in a folder. A link counts as a file."""
    hashes = {}
    for top in (folder / part for part in parts):
        for path in [top] if top.is_symlink() else [top, *top.rglob("*")]:
            name = path.relative_to(folder).as_posix()
            if path.is_symlink():
                hashes[name] = "link"
            elif path.is_file():
                with path.open("rb") as file:
                    hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


class Copy:
    def __init__(self, job: JobRecord, folder: Path, stage: ExitStack) -> None:
        self.job, self.folder, self.stage = job, folder, stage
        self.held = folder
        self.earlier: dict[Path, set[bytes]] = {}  # the rows that a file had before this reading

    def _mark(self, fetched: dict[str, str]) -> None:
        """`fetched` has the hash of each file that a later fetch may replace."""
        job = {"format": FORMAT, "job": self.job.name, "target": self.job.target}
        saved = {"checkpoints": _checkpoints(self.folder), "files": fetched}
        files.write_json(self.folder / MARKER, job | saved)

    def apply(self, update: Update) -> None:
        file = self.folder / update.name
        if not any(self.folder.glob("[!.]*")):
            self._mark({})
        if file.name == "metrics.jsonl" and file.parent not in (self.folder, self.held):
            self.stage.close()  # a loop has gone on to its next stage
            self.stage.enter_context(locked(file.parent))
            self.held = file.parent
        if update.append and file.exists():
            if file not in self.earlier:  # a rotated log starts among rows that are here already
                self.earlier[file] = set(file.read_bytes().splitlines(keepends=True))
            rows = update.text.encode(errors="backslashreplace").splitlines(keepends=True)
            with file.open("ab") as stream:
                stream.write(b"".join(row for row in rows if row not in self.earlier[file]))
        else:
            self.earlier[file] = set()
            files.write_text(file, [update.text])

    def replace(self, fetch: Callable[[Path], None]) -> None:
        """Nothing changes until all has arrived, and what was added here, as a report, stays."""
        with tempfile.TemporaryDirectory(prefix=".fetching-", dir=self.folder) as scratch:
            fetch(Path(scratch))
            if not (arrived := sorted(Path(scratch).glob("[!.]*"))):
                raise StemloopError(f"{self.job.name} wrote nothing; `stemloop jobs logs` says why")
            self._rebase(Path(scratch))
            parts = [path.name for path in arrived]
            fetched = _hashes(Path(scratch), parts)
            for name in self._added_here(parts, fetched):
                (kept := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self.folder / name, kept, follow_symlinks=False)
            unreplaced = _read_marker(self.folder).get("files", {})
            try:
                for path in arrived:
                    if path.is_dir():
                        files.remove_folder(self.folder / path.name)
                    path.replace(self.folder / path.name)
                unreplaced = {}
            finally:  # after a failure, a file that is as in the job needs no record
                self._mark(unreplaced or fetched)

    def _added_here(self, parts: list[str], fetched: dict[str, str]) -> list[str]:
        """The user's files among those about to be replaced. Refuses if one would be lost."""
        here, marker = _hashes(self.folder, parts), _read_marker(self.folder)
        # The first release kept no hashes: its files are those that the job has or has pruned.
        unlisted = {n: h for n, h in here.items() if n in fetched or "checkpoints/" in n}
        earlier = marker.get("files", unlisted)
        added = [
            name
            for name, found in here.items()
            if not NAMES.fullmatch(name) and found not in (earlier.get(name), fetched.get(name))
        ]
        for name in added:
            if name in fetched or any(other.startswith(f"{name}/") for other in fetched):
                raise InputError(
                    f"{self.folder / name} was written or changed here, and the job's would "
                    "replace it: move it away, or fetch into another folder with --out"
                )
        return added

    def _rebase(self, run: Path) -> None:
        if self.job.model:
            for adapter in local_models.folder_bases(run):
                local_models.rebase(adapter, Path(self.job.model))
        for base in sorted(set(local_models.folder_bases(run).values())):
            if not Path(base).exists():
                log.warning(
                    "the adapter's base, %s, is not on this machine: to use it here, "
                    "point base_model_name_or_path in adapter_config.json at a copy",
                    base,
                )
