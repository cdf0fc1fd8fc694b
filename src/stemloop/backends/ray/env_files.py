"""The user's environment, on its way to a node that does not have its files."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import cloudpickle

from stemloop.envs.config import EnvConfig
from stemloop.envs.env import Env
from stemloop.envs.loading import load_env
from stemloop.errors import InputError, first_line

MOST_BYTES = 100 * 2**20


@dataclass(frozen=True)
class Parcel:
    """Files by their absolute paths or, for an environment made in Python, the object itself."""

    config: EnvConfig
    files: dict[str, bytes]
    made: bytes | None

    @classmethod
    def of(cls, config: EnvConfig, env: Env) -> "Parcel":
        own = EnvConfig(**config.model_dump(include=set(EnvConfig.model_fields)))
        if (own.env or "").startswith("python: "):
            try:
                return cls(own, {}, cloudpickle.dumps(env))
            except Exception as error:
                raise InputError(
                    f"the environment can't be sent to env_workers ({first_line(error)}): "
                    "name it as file.py:name"
                ) from error
        paths: set[Path] = set()

        def take(path: Path) -> Path:
            path = path.resolve()
            paths.update(_modules(path.parent) if path.suffix == ".py" else [path])
            return path

        own = _moved(own, take)
        if sum(path.stat().st_size for path in paths) > MOST_BYTES:
            raise InputError(
                f"the environment's code and files are over {MOST_BYTES // 2**20} MB, the most "
                "that is sent to env_workers: let it open them on storage that all nodes share"
            )
        return cls(own, {str(path): path.read_bytes() for path in paths}, None)

    def opened(self) -> Env:
        if self.made:
            env: Env = cloudpickle.loads(self.made)
            return env
        root = Path(tempfile.mkdtemp(prefix="stemloop-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        for name, content in self.files.items():
            (file := root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return load_env(_moved(self.config, lambda p: root / str(p).lstrip("/"), self.files))


def _modules(folder: Path) -> list[Path]:
    """What a file in this folder can import from beside it."""
    packages = [marker.parent for marker in folder.glob("*/__init__.py")]
    return [*folder.glob("*.py"), *(file for p in packages for file in p.rglob("*.py"))]


def _moved(
    config: EnvConfig, move: Callable[[Path], Path], known: dict[str, bytes] | None = None
) -> EnvConfig:
    """With `move` applied to each file that the options name: one that exists, or is `known`."""

    def file(text: Any) -> Any:
        if not isinstance(text, str):
            return text
        path = os.path.expanduser(text)
        named = os.path.isfile(path) if known is None else text in known
        return str(move(Path(path))) if named else text

    def code(spec: str) -> str:
        path, colon, name = spec.rpartition(":")
        return f"{file(path)}{colon}{name}"

    changes = {
        "env": config.env and code(config.env),
        "rewards": {code(key): weight for key, weight in config.rewards.items()},
        "env_args": {key: file(value) for key, value in config.env_args.items()},
    }
    return config.model_copy(update=changes)
