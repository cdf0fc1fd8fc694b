"""Map tinker:// paths to the ordinary checkpoints of the server's sessions."""

import re
from datetime import UTC, datetime
from pathlib import Path

from stemloop.errors import InputError
from stemloop.records import Json
from stemloop.sessions.shared_model import SharedModel

MODEL_ID = r"([0-9a-f]{32}):train:([0-9]{1,19})"
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,119}"
AUTOSAVE = "stemloop-autosave"
KINDS = {"weights": "training", "sampler_weights": "sampler"}


def tinker_path(model_id: str, kind: str, name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(
            f"{name[:80]!r} can't name a checkpoint: use up to 120 letters, digits, _ . and -"
        )
    return f"tinker://{model_id}/{kind}/{name}"


def checkpoint_name(path: str) -> str:
    if not (parts := re.fullmatch(rf"tinker://{MODEL_ID}/({'|'.join(KINDS)})/({NAME})", path)):
        raise InputError(f"{path[:200]!r} is not a path that this server gave out")
    return "-".join(parts.groups())


def find_folder(shared: SharedModel, path: str) -> Path:
    """Return the folder of a checkpoint that exists and fits the base model."""
    return shared.find_checkpoint(checkpoint_name(path))


def autosave_name(model_id: str) -> str:
    return checkpoint_name(tinker_path(model_id, "weights", AUTOSAVE))


def list_autosaves(shared: SharedModel, session_id: str) -> list[str]:
    """Return the paths that were saved when a client expired, in the order of its models."""
    if not re.fullmatch("[0-9a-f]{32}", session_id):
        return []
    folders = shared.checkpoints.glob(f"{session_id}-*-weights-{AUTOSAVE}")
    numbers = sorted({int(folder.name.split("-")[1]) for folder in folders})
    return [tinker_path(f"{session_id}:train:{n}", "weights", AUTOSAVE) for n in numbers]


def list_checkpoints(shared: SharedModel, model_id: str) -> list[Json]:
    found = []
    for kind, label in KINDS.items():
        prefix = checkpoint_name(tinker_path(model_id, kind, "x"))[:-1]
        for folder in shared.checkpoints.glob(f"{prefix}*"):
            name = folder.name.removeprefix(prefix)
            found.append(
                {
                    "checkpoint_id": f"{kind}/{name}",
                    "checkpoint_type": label,
                    "tinker_path": tinker_path(model_id, kind, name),
                    "time": datetime.fromtimestamp(folder.stat().st_mtime, UTC).isoformat(),
                    "size_bytes": sum(file.stat().st_size for file in folder.iterdir()),
                }
            )
    return sorted(found, key=lambda each: str(each["time"]))
