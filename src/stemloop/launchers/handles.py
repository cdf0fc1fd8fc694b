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
NAME = r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?"  # what every platform takes


@dataclass(frozen=True)
class Launched:
    name: str
    target: str
    command: str
    time: str
    out: str  # where `fetch` puts the run
    model: str | None  # the local folder that was shipped
    handle: Json
    access: int = files.ANYONE  # a local copy is no more readable than what was shipped


def folder() -> Path:
    return Path(os.environ.get("STEMLOOP_JOBS") or "~/.stemloop/jobs").expanduser()


def names() -> list[str]:
    return sorted(file.stem for file in folder().glob("*.json") if re.fullmatch(NAME, file.stem))


def save(job: Launched) -> None:
    files.write_json(folder() / f"{job.name}.json", {"format": FORMAT, **asdict(job)})


def load(name: str) -> Launched:
    if name not in names():
        raise InputError(unknown("job", name, names()))
    stored = read_json(file := folder() / f"{name}.json")
    try:
        check_version(stored.pop("format"), FORMAT, file)
        return Launched(**stored)
    except (KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged; launch the job again, or delete the file") from error
