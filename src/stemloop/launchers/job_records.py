"""The jobs that were launched from this machine, one file each."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from stemloop.errors import InputError, check_version, unknown
from stemloop.records import Json
from stemloop.utils import files
from stemloop.utils.files import read_json

FORMAT = 1
JOB_NAME = r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?"  # what every platform takes


@dataclass(frozen=True)
class JobRecord:
    name: str
    target: str
    command: str
    time: str
    out: str  # where `fetch` puts the run
    model: str | None  # the local folder that was shipped
    handle: Json
    access: int = files.ANYONE  # a local copy is no more readable than what was shipped


def records_folder() -> Path:
    return Path(os.environ.get("STEMLOOP_JOBS") or "~/.stemloop/jobs").expanduser()


def job_names() -> list[str]:
    return sorted(
        file.stem for file in records_folder().glob("*.json") if re.fullmatch(JOB_NAME, file.stem)
    )


def save_record(job: JobRecord) -> None:
    files.write_json(records_folder() / f"{job.name}.json", {"format": FORMAT, **asdict(job)})


def load_record(name: str) -> JobRecord:
    if name not in job_names():
        raise InputError(unknown("job", name, job_names()))
    stored = read_json(file := records_folder() / f"{name}.json")
    try:
        check_version(stored.pop("format"), FORMAT, file)
        return JobRecord(**stored)
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged; launch the job again, or delete the file") from error
