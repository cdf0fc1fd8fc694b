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
    build_meta_model,
    language_model_prefix,
    load_hf_config,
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
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)
LORA_TENSOR = re.compile(r"(?<!lm_head)\.lora_[AB]\.weight$")  # the tensors of a plain adapter
EXPERTS = "experts"  # the name in `lora.targets` for the fused weights of all routed experts


def check_adapter(source: ModelSource, lora: LoraConfig | None) -> None:
    """Refuse anything but plain LoRA, which is all that the sampler and the learner handle."""
    settings = read_json(source.folder / ADAPTER_CONFIG)
    unsupported = [key for key in UNSUPPORTED_ADAPTER_KEYS if settings.get(key)]
    unsupported += ["bias"] if settings.get("bias", "none") != "none" else []
    targets = str(settings.get("target_modules"))
    unsupported += [name for name in ("lm_head", "embed_tokens") if name in targets]
    unsupported += _parameters_beyond_experts(source, settings.get("target_parameters") or [])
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


def _parameters_beyond_experts(source: ModelSource, targets: list[str]) -> list[str]:
    """Those of peft's `target_parameters` that match anything but fused experts."""
    if not targets:
        return []
    model = build_meta_model(load_hf_config(source))
    others = dict(model.named_parameters()).keys() - set(expert_weights(model))
    return [target for target in targets if any(_matches(name, target) for name in others)]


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


def add_adapter(model: Any, source: ModelSource, lora: LoraConfig, seed: int) -> Any:
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,  # type: ignore[arg-type]
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
        **lora_targets(model, lora),
    )
    with torch.random.fork_rng(devices=[]), translate_load_errors(source.name):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, settings)


def lora_targets(model: Any, lora: LoraConfig) -> dict[str, Any]:
    """The arguments of `peft.LoraConfig` that select `lora.targets` in the language model."""
    prefix = language_model_prefix(model)
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and name.startswith(prefix)
        and module is not model.get_output_embeddings()
    }
    layers = [name for name in linear if not _is_read_by_kernel(model, name)]
    experts = [name for name in expert_weights(model) if name.startswith(prefix)]
    known = {_tail(name, 1) for name in layers} | ({EXPERTS} if experts else set())
    for target in lora.targets or []:
        if target not in known:
            raise InputError(f"lora.targets: {unknown('layer', target, known)}")
    if lora.targets:
        chosen = [name for name in layers if _tail(name, 1) in lora.targets]
    else:
        chosen = [name for name in layers if not (experts and _is_router(name, linear[name]))]
    # peft matches the end of a name. In a mixture of experts it also takes a bare `up_proj` to
    # mean the experts, at twice the rank. The name of the parent block settles both.
    clashes = {_tail(name, 1) for name in linear.keys() - set(chosen)}
    modules = {_tail(name, 2 if experts or _tail(name, 1) in clashes else 1) for name in chosen}
    options: dict[str, Any] = {"target_modules": sorted(modules)}
    if EXPERTS not in (lora.targets or [EXPERTS]):
        experts = []
    if prefix:
        return options | _only_under(prefix, experts)
    return options | {"target_parameters": sorted({_tail(name, 2) for name in experts}) or None}


def _only_under(prefix: str, experts: list[str]) -> dict[str, Any]:
    """peft settings that leave out the towers.

    They also match nothing in a model that was loaded without its towers, whose names differ. peft
    then raises an error, where it would otherwise ignore the adapter's weights.
    """
    return {"exclude_modules": rf"(?!{re.escape(prefix)}).*", "target_parameters": experts or None}


def expert_weights(model: Any) -> list[str]:
    """The names of the parameters that stack one matrix for each expert."""
    return [
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if "expert" in type(module).__name__.lower()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    ]


def _is_router(name: str, layer: Any) -> bool:
    """Whether a linear layer scores experts. Training one would move tokens between them."""
    return bool({"router", "gate"} & set(name.split("."))) or layer.out_features == 1


def _is_read_by_kernel(model: Any, name: str) -> bool:
    """Mamba's kernels read two layers' weights directly, which would skip an adapter on them."""
    parent, _, last = name.rpartition(".")
    mixer = model.get_submodule(parent)
    return last in ("out_proj", "dt_proj") and hasattr(mixer, "A_log") and hasattr(mixer, "D")


def _tail(name: str, parts: int) -> str:
    """The last `parts` parts of a dotted name, but nothing from a layer's number on back."""
    return ".".join(re.split(r"\.\d+\.", name)[-1].split(".")[-parts:])


def _matches(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")
