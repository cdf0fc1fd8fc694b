"""LoRA adapters: adding a new one, and checking and loading a saved one."""

import copy
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load, load_file, save_file
from transformers.pytorch_utils import Conv1D

from stemloop.errors import InputError
from stemloop.model.config import LoraConfig
from stemloop.model.lora_targets import lora_targets, non_expert_targets
from stemloop.model.pretrained import build_meta_model, load_hf_config, translate_load_errors
from stemloop.model.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource
from stemloop.model.structure import language_model_prefix, text_only_names, with_whole_names
from stemloop.utils.files import read_json

log = logging.getLogger("stemloop")

# Adapter settings that make it more than a low-rank product on each adapted layer.
UNSUPPORTED_ADAPTER_KEYS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)
LORA_TENSOR = re.compile(r"(?<!lm_head)\.lora_[AB]\.weight$")  # the tensors of a plain adapter


def check_adapter(source: ModelSource, lora: LoraConfig | None) -> None:
    """Refuse anything but plain LoRA, which is all that the sampler and the learner handle."""
    settings = read_json(source.folder / ADAPTER_CONFIG)
    unsupported = [key for key in UNSUPPORTED_ADAPTER_KEYS if settings.get(key)]
    unsupported += ["bias"] if settings.get("bias", "none") != "none" else []
    targets = str(settings.get("target_modules"))
    unsupported += [name for name in ("lm_head", "embed_tokens") if name in targets]
    if parameters := settings.get("target_parameters"):
        unsupported += non_expert_targets(build_meta_model(load_hf_config(source)), parameters)
    if not unsupported:  # if tokens were added, peft saves the embeddings without saying so
        with translate_load_errors(source.name):
            keys = source.stored_tensors()
        unsupported = sorted(key for key in keys if not LORA_TENSOR.search(key))[:1]
    if settings.get("peft_type") != "LORA" or unsupported:
        raise InputError(
            f"{source.name} is not a plain LoRA adapter ({', '.join(unsupported) or 'peft_type'}): "
            "merge it first, with stemloop export"
        )
    rank_and_alpha = settings.get("r"), settings.get("lora_alpha")
    if lora is not None and lora.rank and (lora.rank, lora.alpha) != rank_and_alpha:
        log.warning("training goes on with the adapter's own rank and alpha, %s", rank_and_alpha)


def check_shareable(source: ModelSource, lora: LoraConfig | None) -> None:
    """Refuse an adapter that can't share its base model's weights with other adapters."""
    check_adapter(source, lora)
    init = read_json(source.folder / ADAPTER_CONFIG).get("init_lora_weights", True)
    if init not in (True, False, "gaussian", "eva", "orthogonal"):  # others change the base
        raise InputError(f"{source.name} was initialised by {init}: merge it with stemloop export")


def load_adapter(model: Any, source: ModelSource, trainable: bool) -> Any:
    source.check_base()
    with translate_load_errors(source.name):
        stored = with_whole_names(model, source.stored_tensors())
        adapted = peft.PeftModel.from_pretrained(
            model,
            source.fetch_weights(),
            is_trainable=trainable,
            key_mapping=text_only_names(model) or None,
        )
        if not all(t.isfinite().all() for t in _checked_tensors(adapted, stored, source.name)):
            raise InputError(f"the weights of {source.name} are not finite")
    adapted.peft_config["default"].base_model_name_or_path = source.root.address
    return adapted


def save_adapter(adapted: Any, folder: Path, state: dict[str, Any] | None) -> None:
    """Where `AutoModelForCausalLM` drops a model's towers, its layers have other names.

    peft ignores weights whose names it doesn't find. So each is then saved under both.
    """
    adapted.save_pretrained(str(folder), save_embedding_layers=False, state_dict=state)
    (folder / "README.md").unlink(missing_ok=True)  # a blank model card
    model, file = adapted.get_base_model(), folder / ADAPTER_WEIGHTS
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if causal and not isinstance(model, causal):
        tensors, prefix = load(file.read_bytes()), f".{language_model_prefix(model)}"
        copies = {name.replace(prefix, ".model.", 1): own.clone() for name, own in tensors.items()}
        save_file(copies | tensors, file, {"format": "pt"})


def restore_adapter(adapted: Any, folder: Path) -> None:
    """Load a checkpoint's weights into an adapter that has the same layers."""
    stored = with_whole_names(adapted.get_base_model(), load_file(folder / ADAPTER_WEIGHTS))
    _checked_tensors(adapted, stored, str(folder))
    peft.set_peft_model_state_dict(adapted, stored)


def _checked_tensors(adapted: Any, stored: Collection[str], name: str) -> list[torch.Tensor]:
    """The adapter's tensors. peft at most warns if they are not the ones that were `stored`."""
    tensors = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if missing := tensors.keys() - stored:
        raise InputError(f"the weights of {name} lack {min(missing)}")
    if unused := set(filter(LORA_TENSOR.search, stored)) - tensors.keys():
        raise InputError(f"{name} has weights for a layer that it does not adapt: {min(unused)}")
    return list(tensors.values())


def add_adapter(model: Any, source: ModelSource, lora: LoraConfig, seed: int) -> Any:
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,  # type: ignore[arg-type]
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        **copy.deepcopy(source.resumed_targets) or lora_targets(model, lora),  # peft edits them
    )
    with torch.random.fork_rng(devices=[]), translate_load_errors(source.name):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, settings)
