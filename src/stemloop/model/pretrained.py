"""Reading a checkpoint with transformers: its config, tokenizer and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from stemloop.errors import InputError, StemloopError, first_line, is_out_of_memory
from stemloop.model import quantised
from stemloop.model.resolve import ModelSource


@contextmanager
def translate_load_errors(name: object) -> Iterator[None]:
    """Turn any library's error about a model's files into a one-line `InputError`."""
    try:
        yield
    except Exception as error:  # tokenizers raises a bare Exception
        if isinstance(error, StemloopError) or is_out_of_memory(error):
            raise
        raise InputError(f"can't load {name}: {first_line(error)}") from error


def load_hf_config(source: ModelSource) -> Any:
    transformers.utils.logging.disable_progress_bar()
    quantised.import_offline()
    with translate_load_errors(source.name):
        config = AutoConfig.from_pretrained(source.root.folder, trust_remote_code=False)
    masked_lm = any(name.endswith("ForMaskedLM") for name in config.architectures or [])
    has_encoder = masked_lm or getattr(config, "is_encoder_decoder", False)
    if has_encoder or not model_class(config):
        raise InputError(f"{source.name} is a {config.model_type} model, not a causal one")
    return config


def model_class(config: Any) -> Any:
    """The auto class that loads the whole checkpoint with its LM head, or None.

    `AutoModelForCausalLM` would drop the towers of some models, and rename their other weights.
    """
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return None


def language_model_prefix(model: Any) -> str:
    """How names in the language model begin, if there are vision or audio towers beside it."""
    if model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next(
        (f"{name}." for name, part in model.named_modules() if name and part is decoder), ""
    )


def load_tokenizer(source: ModelSource) -> Any:
    with translate_load_errors(source.name):
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source.name} has no tokenizer; save one into the model's folder")
    return tokenizer


def build_meta_model(config: Any) -> Any:
    """The model's structure on the meta device, with no weights."""
    with torch.device("meta"):
        return model_class(config).from_config(config)


def needs_4bit(source: ModelSource) -> bool:
    """Whether the model is stored in 4 bits, or is an adapter that was trained on such weights."""
    config = load_hf_config(source)
    return quantised.is_stored_in_4bit(config) or bool(quantised.adapter_dtype(source))


def load_base(source: ModelSource, dtype: Any, device: torch.device, in_4bit: bool = False) -> Any:
    """Load the base model without any adapter. A `dtype` of "auto" keeps the stored one."""
    quantisation = quantised.loading_options(load_hf_config(source), dtype) if in_4bit else {}
    folder = source.root.fetch_weights()
    with translate_load_errors(source.name):
        loaded: Any = model_class(load_hf_config(source)).from_pretrained(
            folder,
            dtype=dtype,
            device_map=device if device.type == "cuda" or in_4bit else None,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, the default fetches code from the hub and runs it
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **quantisation,
        )
    model, report = loaded
    if missing := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
        raise InputError(f"the weights of {source.root.name} don't fit its config: {min(missing)}")
    if in_4bit:
        quantised.check_loaded(source, model)
        quantised.disable_repacking(model)
    model.name_or_path = source.root.address  # what a saved adapter names as its base
    return model.to(device)
