"""Models that move between this machine and a cluster. Nothing here asks the hub."""

import os
import re
from pathlib import Path

from stemloop.errors import InputError
from stemloop.model.resolve import ADAPTER_CONFIG, SMALL_FILES, WEIGHT_FILES, resolve_model
from stemloop.runs.registry import Registry, is_reference
from stemloop.utils import files
from stemloop.utils.files import read_json

BASE = "base_model_name_or_path"


def local_model(name: str, registry: str | None) -> Path | None:
    """The folder of a model, a run or a registry name. None for a hub id."""
    folder = Path(name).expanduser()
    if not os.path.exists(folder) and is_reference(name):
        models = Registry(registry)
        folder = models.folder(models.find(name)[1]["sha256"])
    elif not os.path.exists(folder):
        if _is_hub_id(name):
            return None
        raise InputError(
            f"model {name!r} is neither a folder nor a hub id. If the cluster has it, "
            "list its folder in job.cluster_paths"
        )
    if (folder / "manifest.json").exists() and (folder / "model").is_dir():
        folder /= "model"
    if not (folder / ADAPTER_CONFIG).exists():
        return resolve_model(folder).with_weights()
    if not _is_hub_id(base := str(read_json(folder / ADAPTER_CONFIG).get(BASE))):
        raise InputError(
            f"{name} is an adapter on the folder {base}, and a job takes one folder for a model: "
            "merge them with `stemloop export`, and name the result"
        )
    return folder.resolve()


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not os.path.exists(name)


def model_files(folder: Path) -> list[Path]:
    found = {path for pattern in SMALL_FILES + WEIGHT_FILES for path in folder.glob(pattern)}
    return sorted(path for path in found if path.name[0] != ".")


def folder_bases(out: Path) -> dict[Path, str]:
    """The configs of those adapters of a run or a loop whose base is a folder, and that folder."""
    runs = (out, out / "sft", out / "grpo")
    folders = [f for run in runs for f in (run / "model", *run.glob("checkpoints/step-*"))]
    configs = [file for folder in folders if (file := folder / ADAPTER_CONFIG).is_file()]
    bases = {file: str(read_json(file).get(BASE)) for file in configs}
    return {file: base for file, base in bases.items() if base.startswith("/")}


def rebase(config: Path, model: Path) -> None:
    """Tell an adapter where its base is now. One with other weights is still refused."""
    if (model / "config.json").exists():
        files.write_json(config, read_json(config) | {BASE: str(model)})
