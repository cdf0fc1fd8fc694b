"""Saving and restoring a full model, with the parts of its checkpoint that are never loaded."""

import logging
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from stemloop.errors import InputError
from stemloop.model import quantised
from stemloop.model.pretrained import load_base, load_hf_config
from stemloop.model.resolve import WEIGHT_INDEX, ModelSource
from stemloop.model.structure import language_model_prefix, with_whole_names
from stemloop.records import Json
from stemloop.utils.files import read_json, write_json

log = logging.getLogger("stemloop")

PROCESSOR_FILES = "*processor_config.json"
# The config keys that announce multi-token prediction heads.
MTP_KEYS = {"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"}


def save_whole(model: Any, folder: Path, state: dict[str, Any] | None = None) -> None:
    """`save_pretrained`, plus the original's processor and the tensors that transformers skips.

    Other programs need those tensors, such as multi-token prediction heads.
    """
    model.save_pretrained(folder, state_dict=state)
    original = _source(Path(model.config.name_or_path))  # the folder that it was loaded from
    if not (original.folder / "config.json").exists():
        log.warning("%s is gone, so %s has only the weights in use", original.name, folder)
        return
    for file in original.folder.glob(PROCESSOR_FILES):
        shutil.copyfile(file, folder / file.name)
    if not (patterns := model._keys_to_ignore_on_load_unexpected):
        return
    if quantised.stored_settings(load_hf_config(original)):  # the skipped tensors may be, too
        write_json(folder / "config.json", _without_mtp(read_json(folder / "config.json")))
        return
    saved, skipped = _source(folder).stored_tensors(), {}
    for name, (file, _) in original.stored_tensors().items():
        if name not in saved and re.search("|".join(patterns), name):
            with safe_open(file, "pt") as stored:
                skipped[name] = stored.get_tensor(name)
    if skipped:
        _add_shard(folder, skipped)


def restore_weights(model: Any, folder: Path) -> None:
    """Load through transformers, because it renames and unties some tensors when saving."""
    saved = load_base(_source(folder), torch.float32, torch.device("cpu")).state_dict()
    missing = model.load_state_dict(with_whole_names(model, saved), strict=False).missing_keys
    prefix = language_model_prefix(model)  # towers are not trained, and need not have been saved
    if missing := [name for name in missing if name.startswith(prefix)]:
        raise InputError(f"the weights of {folder} lack {min(missing)}")


def _source(folder: Path) -> ModelSource:
    return ModelSource(str(folder), folder, on_hub=False)


def _without_mtp(config: Json) -> Json:
    return {
        key: 0 if key in MTP_KEYS else _without_mtp(value) if key == "text_config" else value
        for key, value in config.items()
    }


def _add_shard(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    if (single := folder / "model.safetensors").exists():  # which would hide the index
        single.rename(folder / "model-main.safetensors")
    save_file(tensors, folder / "model-extra.safetensors", {"format": "pt"})
    files = {name: file for name, (file, _) in _source(folder).stored_tensors().items()}
    size = sum(file.stat().st_size for file in set(files.values()))
    index = {name: file.name for name, file in files.items()}
    write_json(folder / WEIGHT_INDEX, {"metadata": {"total_size": size}, "weight_map": index})
