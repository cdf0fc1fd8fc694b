"""A JSON file for each job that was launched from this machine, by which `jobs` finds it again."""

import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from stemloop.errors import InputError, check_version, unknown
from stemloop.records import Json
from stemloop.utils import files

FORMAT = 1
JOB_NAME = r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?"  # valid on every platform


@dataclass(frozen=True)
class JobRecord:
    name: str
    target: str
    command: str
    time: str
    out: str  # the local folder that `fetch` writes
    model: str | None  # the local model folder that was uploaded
    handle: Json  # the target's `Handle`, as it is stored
    access: int = files.ANYONE  # a fetched run is no more readable than the uploaded files were


def records_folder() -> Path:
    return Path(os.environ.get("STEMLOOP_JOBS") or "~/.stemloop/jobs").expanduser()


def job_names() -> list[str]:
    names = (file.stem for file in records_folder().glob("*.json"))
    return sorted(name for name in names if re.fullmatch(JOB_NAME, name))


def save_record(record: JobRecord) -> None:
    files.write_json(records_folder() / f"{record.name}.json", {"format": FORMAT, **asdict(record)})


def load_record(name: str) -> JobRecord:
    if name not in job_names():
        raise InputError(unknown("job", name, job_names()))
    stored = files.read_json(file := records_folder() / f"{name}.json")
    try:
        check_version(stored.pop("format"), FORMAT, file)
        return JobRecord(**stored)
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged; launch the job again, or delete the file") from error
