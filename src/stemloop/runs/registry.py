"""The local registry: numbered versions of each named model, and aliases that point at them.

registry.json          the format
models/NAME.json       versions, aliases and history; replacing it commits a change
files/SHA256/          a model's files, by its fingerprint; replaced only if damaged
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from stemloop.errors import InputError, check_version, unknown
from stemloop.provenance import evaluation_provenance
from stemloop.records import Json
from stemloop.utils import files

MARK: Json = {"format": 1, "kind": "registry"}
NAME = r"[a-z0-9][a-z0-9_.-]{0,62}"
ALIAS = r"[a-z][a-z0-9_-]{0,62}"


def is_reference(text: str) -> bool:
    return bool(re.fullmatch(r"[^/\\@\s]+@[^/\\@\s]+", text))


def parse(reference: str) -> tuple[str, str]:
    """The name, and the alias or version number. A bare name means NAME@prod."""
    if not (found := re.fullmatch(rf"({NAME})(?:@({ALIAS}|[0-9]{{1,9}}))?", reference)):
        raise InputError(
            f"{reference!r} is not a registry name: use lower-case letters, digits, - and _, "
            "as in support, support@staging or support@3"
        )
    return found[1], found[2] or "prod"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def tested_settings(verdict: Json) -> Json:
    """The sampling settings of a verdict's candidate.

    An early verdict lacks them. Its evaluation has them, or else they were `eval`'s default.
    """
    candidate = verdict["candidate"]
    settings = candidate.get("sampling")
    if "sampling" not in candidate:
        settings = {"temperature": 0.0}
        with suppress(OSError, InputError, KeyError):
            summary = files.read_json(Path(candidate["path"], "summary.json"))
            if summary["model"] == candidate["model"]:
                settings = evaluation_provenance(summary).sampling
    return {key: value for key, value in (settings or {}).items() if value is not None}


@dataclass
class Entry:
    """One named model. An alias is a stack of version numbers, of which the last is current."""

    name: str
    versions: list[Json] = field(default_factory=list)
    aliases: dict[str, list[int]] = field(default_factory=dict)
    history: list[Json] = field(default_factory=list)

    def current(self, alias: str) -> Json | None:
        return self.versions[self.aliases[alias][-1] - 1] if alias in self.aliases else None

    def find(self, which: str) -> Json:
        if which.isdecimal() and 1 <= int(which) <= len(self.versions):
            return self.versions[int(which) - 1]
        if (version := self.current(which)) is None:
            raise InputError(
                f"there is no {self.name}@{which}: its aliases are {', '.join(self.aliases)}, "
                f"and its versions run to {len(self.versions)}"
            )
        return version

    def note(self, action: str, alias: str, previous: int | None, **more: object) -> Json:
        event = {"time": now(), "action": action, "alias": alias}
        self.history.append(
            event | {"version": self.aliases[alias][-1], "previous": previous, **more}
        )
        return {"name": self.name, **self.history[-1]}


class Registry:
    """Reading takes no lock and writes nothing."""

    def __init__(self, folder: str | Path | None = None) -> None:
        given = folder or os.environ.get("STEMLOOP_REGISTRY") or "runs/registry"
        self.path = Path(given).expanduser().absolute()
        if (mark := self.path / "registry.json").exists():
            _read(mark)

    def names(self) -> list[str]:
        return sorted(path.stem for path in (self.path / "models").glob("[!.]*.json"))

    def entry(self, name: str) -> Entry:
        if not (file := self._file(name)).exists():
            if not self.names():
                raise InputError(
                    f"the registry {self.path} has no models: promote one, or name another "
                    "folder with --registry or STEMLOOP_REGISTRY"
                )
            raise InputError(f"{self.path}: {unknown('model', name, self.names())}")
        stored = _read(file)
        try:
            for version in stored["versions"]:
                if version["verdict"] and "sampling" not in version:
                    version["sampling"] = tested_settings(version["verdict"])
            return Entry(name, stored["versions"], stored["aliases"], stored["history"])
        except KeyError as error:
            raise InputError(f"{file} is damaged: it has no {error}") from error

    def find(self, reference: str) -> tuple[str, Json]:
        """NAME@NUMBER, and that version."""
        name, which = parse(reference)
        version = self.entry(name).find(which)
        return f"{name}@{version['version']}", version

    def current(self, reference: str) -> Json | None:
        """The version that an alias points at, if it has been set."""
        name, alias = parse(reference)
        return self.entry(name).current(alias) if name in self.names() else None

    def folder(self, sha256: str) -> Path:
        return self.path / "files" / sha256

    def check_writable(self) -> None:
        files.check_writable(self.path, folder=True)
        # In this order, since another writer may make the registry between the two looks.
        if any(self.path.glob("[!.]*")) and not (self.path / "registry.json").exists():
            raise InputError(f"{self.path} is not empty and is not a registry; choose another")

    @contextmanager
    def changing(self, name: str) -> Iterator[Entry]:
        """An entry, new or old, that is saved if the block ends well. Writers take turns."""
        self.check_writable()
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            if not (self.path / "registry.json").exists():
                files.write_json(self.path / "registry.json", MARK)
            files.remove_scratch_files(self.path / "files")
            yield (entry := self.entry(name) if self._file(name).exists() else Entry(name))
            files.write_json(self._file(name), {"format": MARK["format"], **asdict(entry)})

    def _file(self, name: str) -> Path:
        return self.path / "models" / f"{name}.json"


def _read(file: Path) -> Json:
    stored = files.read_json(file)
    check_version(stored.get("format"), MARK["format"], file)
    return stored
