"""tinker:// paths. Each stands for an ordinary checkpoint of the server's sessions."""

import re
from datetime import UTC, datetime
from pathlib import Path

from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.sessions.shared_model import SharedModel

RUN = r"([0-9a-f]{32}):train:([0-9]{1,19})"
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,119}"
AUTOSAVE = "stemloop-autosave"
KINDS = {"weights": "training", "sampler_weights": "sampler"}


def path_for(model_id: str, kind: str, name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(
            f"{name[:80]!r} can't name a checkpoint: use up to 120 letters, digits, _ . and -"
        )
    return f"tinker://{model_id}/{kind}/{name}"


def name_of(path: str) -> str:
    if not (parts := re.fullmatch(rf"tinker://{RUN}/({'|'.join(KINDS)})/({NAME})", path)):
        raise InputError(f"{path[:200]!r} is not a path that this server gave out")
    return "-".join(parts.groups())


def folder_of(host: SharedModel, path: str) -> Path:
    """Of a checkpoint that exists, and that fits the base model."""
    return host.saved(name_of(path))


def autosave_of(model_id: str) -> str:
    return name_of(path_for(model_id, "weights", AUTOSAVE))


def autosaved(host: SharedModel, session_id: str) -> list[str]:
    """The paths of what the server saved when a client expired, in the order of its models."""
    if not re.fullmatch("[0-9a-f]{32}", session_id):
        return []
    folders = host.checkpoints.glob(f"{session_id}-*-weights-{AUTOSAVE}")
    numbers = sorted({int(folder.name.split("-")[1]) for folder in folders})
    return [path_for(f"{session_id}:train:{n}", "weights", AUTOSAVE) for n in numbers]


def listed(host: SharedModel, model_id: str) -> list[Json]:
    found = []
    for kind, label in KINDS.items():
        opening = name_of(path_for(model_id, kind, "x"))[:-1]
        for folder in host.checkpoints.glob(f"{opening}*"):
            name = folder.name.removeprefix(opening)
            found.append(
                {
                    "checkpoint_id": f"{kind}/{name}",
                    "checkpoint_type": label,
                    "tinker_path": path_for(model_id, kind, name),
                    "time": datetime.fromtimestamp(folder.stat().st_mtime, UTC).isoformat(),
                    "size_bytes": sum(file.stat().st_size for file in folder.iterdir()),
                }
            )
    return sorted(found, key=lambda each: str(each["time"]))
