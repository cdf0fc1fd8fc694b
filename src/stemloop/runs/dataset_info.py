"""What a run or an evaluation records about the data that it used."""

import re
from contextlib import suppress
from pathlib import Path

from stemloop.errors import InputError
from stemloop.formats.traces import hash_tasks
from stemloop.records import Json, Task
from stemloop.utils.files import read_json


def dataset_info(name: str | None, tasks: list[Task]) -> Json:
    info = {"name": name or ("generated" if tasks else "none"), "sha256": hash_tasks(tasks)}
    return info | (read_curation_info(name) if name else {})


def read_curation_info(name: str) -> Json:
    """For a file that `curate` wrote: its version and source traces. Empty for any other file."""
    file = Path(name).expanduser()
    if re.fullmatch(r"(train|test)(_tasks)?\.jsonl", file.name):
        with suppress(OSError, InputError, KeyError):
            if (report := read_json(file.with_name("report.json")))["kind"] == "curate":
                return {"version": report["sha256"], "traces": report["input"]}
    return {}
