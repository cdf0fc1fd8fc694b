"""The local folder that holds a job's run: first its mirror, then all of it."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stemloop.errors import InputError, StemloopError, check_version
from stemloop.launchers import weights
from stemloop.launchers.handles import Launched
from stemloop.launchers.mirror import Update
from stemloop.store import files
from stemloop.store.files import read_json
from stemloop.store.runs import locked

log = logging.getLogger("stemloop")

FORMAT = 1
MARKER = ".job.json"


@contextmanager
def local_copy(job: Launched, folder: Path) -> Iterator["Copy"]:
    """Holds the folder's lock, by which the dashboard knows that the run goes on."""
    with locked(folder), ExitStack() as stage:
        check_free(job.name, folder)
        yield Copy(job, folder, stage)


def check_free(name: str, folder: Path) -> None:
    files.check_writable(folder, folder=True)
    was = read_json(folder / MARKER) if (folder / MARKER).exists() else {}
    check_version(was.get("format", FORMAT), FORMAT, folder / MARKER)
    if any(folder.glob("[!.]*")) and was != _marker(name, folder):
        raise InputError(
            f"{folder} holds something other than a copy of the job {name}: move it away, "
            f"or follow the job with `stemloop jobs fetch {name} --out DIR`"
        )


def _marker(name: str, folder: Path) -> dict[str, object]:
    """With the checkpoints, so that steps which were trained here are never overwritten."""
    found = (f"{run}checkpoints/step-*" for run in ("", "sft/", "grpo/"))
    saved = [path.relative_to(folder).as_posix() for each in found for path in folder.glob(each)]
    return {"format": FORMAT, "job": name, "checkpoints": sorted(saved)}


class Copy:
    def __init__(self, job: Launched, folder: Path, stage: ExitStack) -> None:
        self.job, self.folder, self.stage = job, folder, stage
        self.held = folder
        self.earlier: dict[Path, set[bytes]] = {}  # the rows that a file had before this reading

    def _mark(self) -> None:
        files.write_json(self.folder / MARKER, _marker(self.job.name, self.folder))

    def apply(self, update: Update) -> None:
        file = self.folder / update.name
        if not (self.folder / MARKER).exists():
            self._mark()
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
            try:
                for path in arrived:
                    if path.is_dir():
                        files.remove_folder(self.folder / path.name)
                    path.replace(self.folder / path.name)
            finally:
                self._mark()

    def _rebase(self, run: Path) -> None:
        if self.job.model:
            for adapter in weights.folder_bases(run):
                weights.rebase(adapter, Path(self.job.model))
        for base in sorted(set(weights.folder_bases(run).values())):
            if not Path(base).exists():
                log.warning(
                    "the adapter's base, %s, is not on this machine: to use it here, "
                    "point base_model_name_or_path in adapter_config.json at a copy",
                    base,
                )
