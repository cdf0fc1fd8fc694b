"""Quantised weights: QLoRA through bitsandbytes, and checkpoints that are stored quantised.

Those in bitsandbytes' 4 bits stay so. Those in FP8 or MXFP4 are dequantised as they load.
"""

import importlib
import logging
import re
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save_file
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from stemloop.errors import InputError, first_line, require
from stemloop.model import hardware
from stemloop.model.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource
from stemloop.model.structure import expert_weights
from stemloop.records import Json
from stemloop.runs.run_dir import Run, run_of_model

log = logging.getLogger("stemloop")

# A key in the safetensors header of an adapter, so that it travels with the weights. Its value is
# the dtype that the base was loaded in before it was quantised.
METADATA_KEY = "trained_on_4bit"
DEQUANTISED = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
WEIGHT_SCALE = re.compile(r"weight_scale|_scale_inv$|_scales$")
# What the name of a quantised model adds to that of its original.
NAME_SUFFIX = re.compile(
    r"(?i)[-_.](awq|gptq|(unsloth-)?bnb|quantized|(nv|mx)?fp[48]|int[48]|w\da\d+|[48]-?bit)\b.*"
)


def import_offline() -> None:
    """Import bitsandbytes before peft does. On some CPUs it would run code from the hub."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    real, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": real} if real else {})


def loading_options(source: ModelSource, config: Any, dtype: Any, in_4bit: bool) -> dict[str, Any]:
    """The arguments for `from_pretrained`. A model stored in 4 bits has its own settings."""
    if (method := stored_settings(config).get("quant_method")) in DEQUANTISED:
        if in_4bit:
            raise InputError(
                f"{source.root.name} is stored in {method}, which backend.quantize can't start "
                "from: leave that out, or dequantise the model first, with stemloop export"
            )
        return {"quantization_config": DEQUANTISED[method](dequantize=True)}
    if in_4bit:
        require("bitsandbytes", "quant", "a model in 4 bits")
    if is_stored_in_4bit(config) or not in_4bit:
        return {}
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": settings}


def stored_settings(config: Any) -> Json:
    """How a checkpoint is quantised, or {}. transformers looks in both of these places."""
    found = (getattr(c, "quantization_config", None) for c in (config, config.get_text_config()))
    return next(filter(None, found), {})


def is_stored_in_4bit(config: Any) -> bool:
    return bool(stored_settings(config).get("load_in_4bit"))


def is_4bit(model: Any) -> bool:
    return bool(getattr(model, "is_loaded_in_4bit", False))


def check_supported(source: ModelSource, config: Any) -> None:
    stored = stored_settings(config)
    method = "8-bit bitsandbytes" if stored.get("load_in_8bit") else stored.get("quant_method")
    if stored and method not in DEQUANTISED and not is_stored_in_4bit(config):
        raise InputError(
            f"{source.root.name} is quantised by {method}, and only FP8, MXFP4 and 4-bit "
            f"bitsandbytes can be loaded: {_use_unquantised(source)}. To save memory, set "
            "backend.quantize=4bit"
        )


def check_blocks(source: ModelSource, config: Any) -> None:
    """Refuse FP8 weights that end in a partial block: transformers takes all blocks as equal."""
    if not (block := stored_settings(config).get("weight_block_size")):
        return
    shapes = {name: shape for name, (_, shape) in source.root.stored_tensors().items()}
    for name, shape in shapes.items():
        grid = shapes.get(f"{name}_scale_inv", [])
        sides = zip(shape[-2:], grid[-2:], block, strict=False)
        if any(count > 1 and size % step for size, count, step in sides):
            raise InputError(
                f"{name} of {source.root.name} is not a whole number of FP8 blocks, so it can't "
                f"be dequantised: {_use_unquantised(source)}"
            )


def check_layout(
    source: ModelSource, config: Any, missing: list[str], unused: Iterable[str]
) -> None:
    """In a layout that it does not know, transformers loads a weight without its scale."""
    scales = filter(WEIGHT_SCALE.search, unused)
    if names := [*scales, *(missing if stored_settings(config) else [])]:
        raise InputError(
            f"{source.root.name} is quantised in a layout that can't be loaded ({min(names)}): "
            f"{_use_unquantised(source)}"
        )


def check_experts(name: str, structure: Any, dtype: torch.dtype, device: torch.device) -> None:
    """bitsandbytes quantises only linear layers, and fused experts are none."""
    if count := sum(structure.get_parameter(key).numel() for key in expert_weights(structure)):
        message = "the experts of %s, %.0f%% of its weights, can't be held in 4 bits and stay in %s"
        share = 100 * count / structure.num_parameters()
        log.warning(message, name, share, str(dtype).removeprefix("torch."))
        hardware.check_fit(name, count * dtype.itemsize, device)


def check_loaded(source: ModelSource, model: torch.nn.Module) -> None:
    """Refuse a 4-bit config with unquantised weights, which loads but fails in its first pass."""
    for module in model.modules():
        if hasattr(module, "quant_state") and not getattr(module.weight, "quant_state", None):
            raise InputError(
                f"the config.json of {source.root.name} says that it is in 4 bits, but its weights "
                f"are not: delete quantization_config from that file, or {_use_unquantised(source)}"
            )


def _use_unquantised(source: ModelSource) -> str:
    original, is_known = NAME_SUFFIX.subn("", Path(source.root.name).name)
    model = "the unquantised model" + (f", probably {original}" if is_known else "")
    if not source.base:
        return f"use {model}"
    file = f"a copy of {source.name}" if source.on_hub else source.folder / ADAPTER_CONFIG
    return f"set base_model_name_or_path in {file} to {model}"


def mark_adapter(folder: Path, dtype: torch.dtype) -> None:
    """Record that the adapter in `folder` was trained on 4-bit weights, not the original ones."""
    file = folder / ADAPTER_WEIGHTS
    # One key only: safetensors writes several in a random order, which would change the hash.
    save_file(load(file.read_bytes()), file, {METADATA_KEY: str(dtype).removeprefix("torch.")})


def adapter_dtype(source: ModelSource) -> torch.dtype | None:
    """The dtype that `mark_adapter` recorded, or None if the adapter has no such mark."""
    if not source.base:
        return None
    try:
        with safe_open(source.fetch_weights() / ADAPTER_WEIGHTS, "pt") as saved:
            name = (saved.metadata() or {}).get(METADATA_KEY)
    except (SafetensorError, OSError) as error:
        raise InputError(f"can't load {source.name}: {first_line(error)}") from error
    return _dtype(name) if name else None


def run_dtype(source: ModelSource) -> torch.dtype | None:
    """Like `adapter_dtype`, but from the run's options. Adapters from 0.1.0 have no mark."""
    run = run_of_model(source.folder) if source.base else None
    backend = Run(run).config.get("backend", {}) if run else {}
    return _dtype(backend.get("dtype")) if backend.get("quantize") == "4bit" else None


def _dtype(name: object) -> torch.dtype:
    return torch.bfloat16 if name == "bfloat16" else torch.float32


def dequantise(model: Any) -> Any:
    """Convert the 4-bit layers to ordinary float32 layers with the same values."""
    logging.getLogger("transformers.integrations.bitsandbytes").setLevel(logging.ERROR)
    plain = model.dequantize(torch.float32)
    plain.is_loaded_in_4bit = False  # which transformers leaves set, and peft reads
    return plain.float()


def disable_repacking(model: torch.nn.Module) -> None:
    """On some CPUs a 4-bit layer repacks itself for inference, and then has no backward pass."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
