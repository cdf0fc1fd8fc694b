"""A loop's folder: which stages are done, and on what inputs."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, check_version
from stemloop.records import Json
from stemloop.runs import outputs
from stemloop.utils import files

FORMAT = 2


def key_of(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()


def content_of(path: Path) -> str:
    """A hash of a file, or of all that is in a folder."""
    digest = hashlib.sha256()
    for each in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        with each.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


class LoopState:
    """Use inside `locked`. What an outdated stage made is moved to earlier/, never deleted."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, path / "loop.json"
        self.state: Json = {"format": FORMAT, "kind": "loop", "stages": {}}
        self.shown: dict[str, str] = {}  # what this call did with each stage
        if self.file.exists():
            self.state |= files.read_json(self.file)
        if self.state["kind"] != "loop" or (not self.file.exists() and any(path.glob("[!.]*"))):
            raise InputError(f"{path} is not empty and is not a loop; choose another --out")
        check_version(self.state["format"], FORMAT, path)
        if self.state["format"] == 1 and "grpo" in self.state["stages"]:
            # That key covers a hash of bytecode, which can't be worked out any more.
            self.state["stages"]["grpo"]["key"] = None
        self.state["format"] = FORMAT

    def adopt(self, name: str, key: str, is_current: Callable[[Path], bool]) -> None:
        """Give a stage that has no key this one, if its folder shows that it is up to date."""
        stage = self.state["stages"].get(name)
        if stage and stage["key"] is None and is_current(self.path / name):
            stage["key"] = key

    def repeat(self, name: str, work: Callable[[Path], Json]) -> Json:
        """A stage that always runs, and itself reuses what it can."""
        before = self.state["stages"].pop(name, {}).get("result")
        result = self.run(name, "", work, kept=True)
        self.shown[name] = "unchanged" if result == before else "done"
        return result

    def save(self, **state: Any) -> None:
        self.state |= state
        files.write_json(self.file, self.state)

    def run(
        self, name: str, key: str, work: Callable[[Path], Json], extent: int = 0, kept: bool = False
    ) -> Json:
        """The stage's result. `work` must be able to resume, and to go on to a larger `extent`.

        With `kept`, it also knows what to do with the output of other inputs.
        """
        folder, stage = self.path / name, self.state["stages"].get(name, {})
        same = stage.get("key") == key and stage["extent"] <= extent
        if same and stage["extent"] == extent and stage["result"] and folder.exists():
            self.shown[name] = "unchanged"
            return dict(stage["result"])
        if not same and not kept:
            self.retire(name)
        self.state["stages"][name] = stage = {"key": key, "extent": extent, "result": None}
        self.save()
        stage["result"] = result = work(folder)
        self.shown[name] = "done"
        self.save()
        return result

    def retire(self, name: str) -> None:
        if (folder := self.path / name).exists():
            folder.rename(outputs.next_earlier(self.path, name))
        self.state["stages"].pop(name, None)
