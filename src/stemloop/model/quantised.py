"""QLoRA: frozen layers in 4 bits through bitsandbytes, and the adapters trained on them."""

import importlib
import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save_file

from stemloop.errors import InputError, first_line, require
from stemloop.model.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource
from stemloop.runs.run_dir import Run, run_of_model

# A key in the safetensors header of an adapter, so that it travels with the weights. Its value is
# the dtype that the base was loaded in before it was quantised.
METADATA_KEY = "trained_on_4bit"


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


def loading_options(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments for `from_pretrained`. A model stored in 4 bits has its own settings."""
    require("bitsandbytes", "quant", "a model in 4 bits")
    if is_stored_in_4bit(config):
        return {}
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": settings}


def is_stored_in_4bit(config: Any) -> bool:
    return bool((getattr(config, "quantization_config", None) or {}).get("load_in_4bit"))


def is_4bit(model: Any) -> bool:
    return bool(getattr(model, "is_loaded_in_4bit", False))


def check_supported(source: ModelSource, config: Any) -> None:
    if (stored := getattr(config, "quantization_config", None)) and not is_stored_in_4bit(config):
        raise InputError(
            f"{source.root.name} is quantised by {stored.get('quant_method')}, and only 4-bit "
            f"bitsandbytes models can be loaded: {_use_unquantised(source)}"
        )


def check_loaded(source: ModelSource, model: torch.nn.Module) -> None:
    """Refuse a 4-bit config with unquantised weights, which loads but fails in its first pass."""
    for module in model.modules():
        if hasattr(module, "quant_state") and not getattr(module.weight, "quant_state", None):
            raise InputError(
                f"the config.json of {source.root.name} says that it is in 4 bits, but its weights "
                f"are not: delete quantization_config from that file, or {_use_unquantised(source)}"
            )


def _use_unquantised(source: ModelSource) -> str:
    if not source.base:
        return "use the unquantised model"
    file = f"a copy of {source.name}" if source.on_hub else source.folder / ADAPTER_CONFIG
    return f"set base_model_name_or_path in {file} to the unquantised model"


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
