"""Finding the local files that a config names, and what they are called in the bundle."""

import ast
import hashlib
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stemloop.errors import InputError
from stemloop.formats import originals
from stemloop.launchers.bundle import CONFIG_FILE, MAX_BYTES, MAX_FILES
from stemloop.launchers.imports import imported_files, imports_of, top_level_imports
from stemloop.launchers.local_models import local_model, model_files
from stemloop.launchers.secret_checks import check_code, is_private
from stemloop.records import Json

log = logging.getLogger("stemloop")

STAGES = ("curate", "audit", "sft", "grpo", "eval")
DATA = ("data", "eval_data", "tools", "traces", "exclude")
ELSEWHERE = "put it on the cluster, and list its folder in job.cluster_paths"


class Packer:
    """A file below the working folder keeps its relative path, so code that opens it still can.

    A name depends on nothing but the file's own path: it is part of what a run must resume with.
    """

    def __init__(self, cluster_paths: Sequence[str], registry: str | None) -> None:
        for path in cluster_paths:
            if not path.startswith("/"):
                raise InputError(f"job.cluster_paths: {path!r} should be an absolute path")
        self.roots = [posixpath.normpath(path).rstrip("/") + "/" for path in cluster_paths]
        self.registry = registry
        self.files: dict[str, Path] = {}
        self.size = 0

    def on_cluster(self, path: str | None) -> bool:
        return bool(path) and f"{posixpath.normpath(str(path))}/".startswith(tuple(self.roots))

    def rewrite(self, options: Json) -> Json:
        """Ship what the options name. Returns them with the bundle's paths."""
        return {key: self._option(key, value) for key, value in options.items()}

    def _option(self, key: str, value: Any) -> Any:
        if not value:
            return value
        if key in STAGES:
            return self.rewrite(value)
        if key in DATA:
            listed = isinstance(value, list)
            return [self._data(key, each) for each in value] if listed else self._data(key, value)
        if key in ("env", "agent"):
            return self._code(value)
        if key == "rewards":
            return {self._code(name): weight for name, weight in value.items()}
        if key == "env_args":
            return self._argument(value)
        if key == "teacher" and (folder := self.model(value)):
            for file in model_files(folder):
                self._add(f"{_name(folder)}/{file.name}", file)
            return _name(folder)
        return value

    def model(self, name: str) -> Path | None:
        """The folder of a model that only this machine has."""
        if self.on_cluster(name) or ("@" in name and self.on_cluster(self.registry)):
            return None
        return local_model(name, self.registry)

    def _data(self, key: str, source: str) -> str:
        if source.startswith("hf:"):
            name, comma, rest = source.removeprefix("hf:").partition(",")
            local = os.path.isdir(os.path.expanduser(name))
            return f"hf:{self.ship(key, name)}{comma}{rest}" if local else source
        if source.startswith(("mlflow:", "appinsights:")):
            return source
        name, path = self.ship(key, source), _path(source)
        curated = re.fullmatch(r"(train|test)(_tasks)?\.jsonl", path.name)
        if name in self.files and curated and path.with_name("report.json").is_file():
            self.ship(key, str(path.with_name("report.json")))  # for the model's lineage
        return name

    def link_originals(self, source: str) -> None:
        """Put the real values of curated tasks where the job finds them, if they may be sent."""
        if not (real := originals.find_originals(_path(source))):
            return
        if real not in (path.resolve() for path in self.files.values()):
            raise InputError(
                f"{source} holds stand-ins, and your environment gets their real values from "
                f"{real}, which is private. To send it to the cluster, list it in job.include. "
                "If your code needs no real values, curate with --no-originals"
            )
        self._add(_name(_path(source)) + originals.SUFFIX, real)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._argument(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._argument(item) for item in value]
        if not isinstance(value, str) or not value.strip("/.~"):
            return value
        if ".py:" in value and os.path.isfile(_path(value.rpartition(":")[0])):
            return self._code(value)
        # A bare word that happens to be a folder's name is more likely a word.
        if os.path.isfile(_path(value)) or ("/" in value and os.path.isdir(_path(value))):
            name = self.ship("env_args", value)
            return value if posixpath.normpath(value) == name else name
        return value

    def ship(self, key: str, given: str) -> str:
        """A file or a folder."""
        if self.on_cluster(given):
            return given
        if not os.path.exists(path := _path(given)):
            raise InputError(f"{key}: there is no {given} here. Fix the path, or {ELSEWHERE}")
        if path.is_file() and is_private(path):
            raise InputError(
                f"{key}: {given} is hidden or looks like a credential, and is never shipped. "
                f"Rename it, use job.secrets, or {ELSEWHERE}"
            )
        found = list(_below(path)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{key}: {given} holds no file to ship")
        for file in found:
            self._add(posixpath.normpath(f"{_name(path)}/{_relative(file, path)}"), file)
        return _name(path)

    def _code(self, spec: str) -> str:
        """file.py:name, with the modules that it may need."""
        given, _, name = spec.rpartition(":")
        if not given.endswith(".py") or self.on_cluster(given):
            return spec
        file = _path(given).resolve()
        shipped = self.ship("the code", str(file) if os.path.isfile(file) else given)
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{given}, line {getattr(error, 'lineno', 1)}: {error}") from error
        if not re.search(rf"\b{re.escape(name)}\b|import \*", ast.unparse(tree)):
            raise InputError(f"{given} does not define {name!r}")
        for module in _modules(file):
            beside = os.path.relpath(module, file.parent)
            self._add(posixpath.normpath(f"{shipped}/../{beside}"), module)
        return f"{shipped}:{name}"

    def _add(self, name: str, path: Path) -> None:
        if name in self.files:
            return
        if not os.access(path, os.R_OK):
            raise InputError(f"can't read {path}: permission denied")
        self.files[name] = path
        self.size += path.stat().st_size
        if self.size > MAX_BYTES or len(self.files) > MAX_FILES:
            raise InputError(
                f"with {path}, the job has more than {MAX_BYTES // 2**20} MB or {MAX_FILES} files "
                f"to ship, the limit: {ELSEWHERE}"
            )
        if path.suffix == ".py":
            check_code(path)


def _path(given: str) -> Path:
    with suppress(ValueError):  # a null byte
        given = os.path.expanduser(given)
    return Path(os.path.abspath(given))


def _relative(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _name(path: Path) -> str:
    if path.is_relative_to(Path.cwd()):
        name = _relative(path, Path.cwd())
        if name != CONFIG_FILE and not re.search(r"(^|/)\.[^/]|^~", name):
            return name
    folder = hashlib.sha256(bytes(path.parent)).hexdigest()[:8]
    return f"outside/{folder}/{path.name.lstrip('.')}"


def _below(folder: Path, suffix: str = "") -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__pycache__")
        for path in (Path(parent, name) for name in sorted(names) if name.endswith(suffix)):
            if not is_private(path) and path.is_file() and path != Path.cwd() / CONFIG_FILE:
                yield path
            elif path.name[0] != ".":
                log.warning("%s is not shipped", path)


def _modules(file: Path) -> list[Path]:
    """The files beside one, the folders beside it that they import, and their other imports."""
    home, here = file.parent, Path.cwd().resolve()
    # Only below the working folder do files in different folders keep their relative paths.
    limit = here if _name(file) == os.path.relpath(file, here) else home
    modules = [p for p in sorted(home.glob("*.py")) if p.is_file() and not is_private(p)]
    seen: set[str] = set()
    for module in modules:  # it grows
        imports = list(imports_of(module))
        found = [p for p in imported_files(imports, module, home) if p.is_relative_to(limit)]
        for folder in sorted(top_level_imports(imports) - seen):
            seen.add(folder)
            found += _below(home / folder, ".py")
        modules += [p for p in dict.fromkeys(found) if p not in modules and not is_private(p)]
    return modules
