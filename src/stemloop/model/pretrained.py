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
from stemloop.utils.files import read_json

PROCESSOR_TEMPLATE = "chat_template.json"  # the only one that some models with a tower have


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
        raise InputError(
            f"{source.name} is a {config.model_type} model, not a causal one that can run on text "
            "alone"
        )
    config.dtype = config.dtype or config.get_text_config().dtype
    return config


def model_class(config: Any) -> Any:
    """The auto class that loads the whole checkpoint with its LM head, or None.

    `AutoModelForCausalLM` would drop the towers of some models, and rename their other weights.
    """
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if causal and (config.architectures == [causal.__name__] or not _decodes_text(whole, config)):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText if _decodes_text(whole, config) else None


def _decodes_text(whole: Any, config: Any) -> bool:
    """A model that needs an image, or does not decode left to right, has its own `generate`."""
    looks_ahead = getattr(config.get_text_config(), "use_bidirectional_attention", None)
    is_standard = getattr(whole, "generate", None) is transformers.GenerationMixin.generate
    return is_standard and looks_ahead not in (True, "all")


def load_tokenizer(source: ModelSource) -> Any:
    with translate_load_errors(source.name):
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
        file = source.root.folder / PROCESSOR_TEMPLATE
        if not tokenizer.chat_template and file.exists():
            tokenizer.chat_template = read_json(file)["chat_template"]
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{source.name} has no tokenizer; save one into the model's folder")
    return tokenizer


def build_meta_model(config: Any) -> Any:
    """The model's structure on the meta device, with no weights."""
    with translate_load_errors(config.name_or_path), torch.device("meta"):
        return model_class(config).from_config(config)


def needs_4bit(source: ModelSource) -> bool:
    """Whether the model is stored in 4 bits, or is an adapter that was trained on such weights."""
    config = load_hf_config(source)
    return quantised.is_stored_in_4bit(config) or bool(quantised.adapter_dtype(source))


def load_base(source: ModelSource, dtype: Any, device: torch.device, in_4bit: bool = False) -> Any:
    """Load the base model without any adapter. A `dtype` of "auto" keeps the stored one."""
    config = load_hf_config(source)
    quantisation = quantised.loading_options(source, config, dtype, in_4bit)
    folder = source.root.fetch_weights()
    with translate_load_errors(source.name):
        quantised.check_blocks(source, config)
        loaded: Any = model_class(config).from_pretrained(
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
    missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    quantised.check_layout(source, config, missing, report["unexpected_keys"])
    if missing:
        raise InputError(f"the weights of {source.root.name} don't fit its config: {min(missing)}")
    if in_4bit:
        quantised.check_loaded(source, model)
        quantised.disable_repacking(model)
    model.name_or_path = source.root.address  # what a saved adapter names as its base
    return model.to(device)
