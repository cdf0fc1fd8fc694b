"""The models and adapters that vLLM and SGLang would run differently from the learner."""

import logging

from stemloop.errors import InputError
from stemloop.model import quantised
from stemloop.model.config import LoraConfig
from stemloop.model.lora_targets import EXPERTS, default_targets
from stemloop.model.pretrained import (
    build_meta_model,
    load_hf_config,
    translate_load_errors,
)
from stemloop.model.resolve import ADAPTER_CONFIG, ModelSource
from stemloop.model.structure import with_whole_names
from stemloop.utils.files import read_json

log = logging.getLogger("stemloop")

EXPORT = "merge it first, with stemloop export"


def check_servable(source: ModelSource, lora: LoraConfig | None, engine: str) -> None:
    if quantised.adapter_dtype(source):
        raise InputError(
            f"{source.name} was trained on 4-bit weights, and {engine} would run it on others: "
            f"{EXPORT}"
        )
    if lora and not lora.rank:
        if quantised.stored_settings(load_hf_config(source)):
            raise InputError(
                f"{engine} would load {source.root.name} quantised, and could then take no full "
                "weights: dequantise it first, with stemloop export"
            )
    elif _adapts_experts(source, lora):
        # Depending on the family and their version, they apply it, skip it or crash.
        fix = EXPORT if source.base else f"leave {EXPERTS} out of lora.targets"
        raise InputError(
            f"{engine} can't be relied on to apply an adapter to fused experts: {fix}, or use "
            "backend.engine=stemloop"
        )
    elif source.base and not lora and _has_text_only_names(source):  # a learner would rename them
        raise InputError(
            f"{source.name} was saved without the model's towers, so {engine} would find none of "
            f"its layers: {EXPORT}"
        )


def without_experts(source: ModelSource, lora: LoraConfig | None, engine: str) -> LoraConfig | None:
    """`lora`, with the experts left out of the default targets of a new adapter."""
    if not lora or not lora.rank or lora.targets or source.base or source.resumed_targets:
        return lora
    targets = default_targets(build_meta_model(load_hf_config(source)))
    if EXPERTS not in targets:
        return lora
    log.warning("with %s, LoRA leaves the experts frozen. lora.rank=0 trains them", engine)
    return lora.model_copy(update={"targets": [name for name in targets if name != EXPERTS]})


def _adapts_experts(source: ModelSource, lora: LoraConfig | None) -> bool:
    if source.base:
        return bool(read_json(source.folder / ADAPTER_CONFIG).get("target_parameters"))
    if source.resumed_targets:
        return bool(source.resumed_targets.get("target_parameters"))
    return bool(lora and EXPERTS in (lora.targets or []))


def _has_text_only_names(source: ModelSource) -> bool:
    model = build_meta_model(load_hf_config(source))
    with translate_load_errors(source.name):
        stored = source.stored_tensors()
    return not with_whole_names(model, stored).keys() <= stored.keys()
