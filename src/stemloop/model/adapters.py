"""LoRA adapters: which layers a new one reaches, and loading and checking a saved one."""

import logging
import re
from typing import Any

import peft
import torch
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

from stemloop.errors import InputError, unknown
from stemloop.model.config import LoraConfig
from stemloop.model.pretrained import (
    translate_load_errors,
)
from stemloop.model.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource
from stemloop.utils.files import read_json

log = logging.getLogger("stemloop")

# Adapter settings that make it more than a low-rank product on each adapted layer.
UNSUPPORTED_ADAPTER_KEYS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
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
    if not unsupported:  # if tokens were added, peft saves the embeddings without saying so
        file = source.fetch_weights() / ADAPTER_WEIGHTS
        with translate_load_errors(source.name), safe_open(file, "pt") as saved:
            keys = saved.keys()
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
        adapted = peft.PeftModel.from_pretrained(
            model, source.fetch_weights(), is_trainable=trainable
        )
        # peft only warns about missing tensors, and leaves them at their initial values.
        with safe_open(source.fetch_weights() / ADAPTER_WEIGHTS, "pt") as saved:
            expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            if missing := expected.keys() - set(saved.keys()):
                raise InputError(f"the weights of {source.name} lack {min(missing)}")
        if not all(tensor.isfinite().all() for tensor in expected.values()):
            raise InputError(f"the weights of {source.name} are not finite")
    adapted.peft_config["default"].base_model_name_or_path = source.root.address
    return adapted


def lora_targets(model: Any, lora: LoraConfig) -> list[str]:
    names = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
    }
    if "mamba" in model.config.model_type:  # its kernels use these weights directly, without LoRA
        names -= {"out_proj", "dt_proj"}
    for target in lora.targets or []:
        if target not in names:
            raise InputError(f"lora.targets: {unknown('layer', target, names)}")
    return sorted(lora.targets or names)


def add_adapter(model: Any, source: ModelSource, lora: LoraConfig, seed: int) -> Any:
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,  # type: ignore[arg-type]
        target_modules=lora_targets(model, lora),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]), translate_load_errors(source.name):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, settings)
