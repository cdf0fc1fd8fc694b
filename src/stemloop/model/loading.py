"""From a model's files to a Policy."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import peft
import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from stemloop.errors import (
    InputError,
    StemloopError,
    first_line,
    is_out_of_memory,
    unknown,
)
from stemloop.model import hardware, quantised
from stemloop.model import tree_attention as attention
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.onednn import use_fast_adapters, use_fast_linears
from stemloop.model.policy import Policy
from stemloop.model.resolve import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelSource
from stemloop.utils.files import read_json

log = logging.getLogger("stemloop")

# Families whose layers mix tokens by attention alone, and that the tests hold to the plain pass.
SHARING = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gemma3_text"}
# Adapter settings that make it more than a low-rank product on each adapted layer.
EXOTIC = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)
LOW_RANK = re.compile(r"(?<!lm_head)\.lora_[AB]\.weight$")  # the tensors of a plain adapter


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn the libraries' complaints about a model's files into one line."""
    try:
        yield
    except Exception as error:  # tokenizers raises a bare Exception
        if isinstance(error, StemloopError) or is_out_of_memory(error):
            raise
        raise InputError(f"can't load {name}: {first_line(error)}") from error


def model_config(source: ModelSource) -> Any:
    transformers.utils.logging.disable_progress_bar()
    quantised.import_offline()
    with reading(source.name):
        config = AutoConfig.from_pretrained(source.root.folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not _is_decoder(config):
        raise InputError(f"{source.name} is a {config.model_type} model, not a causal one")
    return config


def _is_decoder(config: Any) -> bool:
    masked = any(name.endswith("ForMaskedLM") for name in config.architectures or [])
    return not masked and not getattr(config, "is_encoder_decoder", False)


def why_plain(config: Any) -> str | None:
    """Why this model can't run on the prefix tree, if it can't."""
    text = config.get_text_config()
    rope = str(getattr(text, "rope_parameters", ""))
    if config.model_type not in SHARING:
        return f"{config.model_type} is not among the families that share prefixes"
    if "dynamic" in rope or "longrope" in rope:
        return "its position encoding depends on the length of the batch"
    if getattr(text, "use_bidirectional_attention", False):
        return "its attention is not causal"
    return None


def load_policy(
    source: ModelSource,
    tokenizer: Any,
    backend: BackendConfig,
    lora: LoraConfig | None,
    seed: int = 0,
    mapped: bool = False,
) -> Policy:
    """Load a model for training or, if `lora` is None, for sampling alone.

    With `mapped`, the weights stay in their files and their type, for the caller to place.
    """
    config = model_config(source)
    device = hardware.pick_device(backend.device)
    dtype = hardware.pick_dtype(backend.dtype, device)
    if device.type == "cpu":
        hardware.keep_freed_memory()
    reason = why_plain(config)
    if reason and backend.prefix_tree:
        log.warning("%s takes the plain pass, which is slower: %s", source.name, reason)
    uses_prefix_tree = backend.prefix_tree and not reason
    full = lora is not None and lora.rank == 0
    _check(source, config, lora)
    if backend.quantize != "none" or needs_4bit(source):
        _check_4bit(source, backend, full)
        model = load_base(source, dtype, device, in_4bit=True)
    elif mapped:  # an adapter is merged in fp32, or it would be lost to rounding
        kind = torch.float32 if full and source.base else "auto"
        model = load_base(source, kind, torch.device("cpu"))
        if scale := getattr(model.get_input_embeddings(), "scalar_embed_scale", None):
            # Gemma's, which was rounded to the files' type, and not to the one to compute in.
            model.get_input_embeddings().embed_scale = torch.tensor(scale)
    else:
        _check_memory(source, config, full, device, dtype, uses_prefix_tree)
        model = load_base(source, torch.float32 if full else dtype, device)
    model.requires_grad_(False)
    if uses_prefix_tree:
        name = attention.register()
        model.set_attn_implementation({"text_config": name} if config.sub_configs else name)
        if device.type == "cpu":
            use_fast_linears(model)
    return Policy(
        _adapted(model, source, backend, lora, seed),
        tokenizer,
        device,
        dtype,
        uses_prefix_tree,
        token_budget=backend.token_budget or (4096 if device.type == "cuda" else 512),
        cache_tokens=backend.cache_tokens
        or hardware.cache_bytes(device) // (_cached_per_token(config) * dtype.itemsize),
        gpu_kernels=backend.gpu_kernels and uses_prefix_tree and device.type == "cuda",
    )


def on_base(
    base: Policy,
    source: ModelSource,
    backend: BackendConfig,
    lora: LoraConfig | None,
    seed: int = 0,
) -> Policy:
    """Like `load_policy` with an adapter, on the loaded, frozen weights of `source.root`."""
    if source.base:
        check_shareable(source, lora)
    if quantised.adapter_dtype(source) and not quantised.is_4bit(base.core):
        raise InputError(
            f"{source.name} was trained on 4-bit weights: start the server with "
            "backend.quantize=4bit, or merge the adapter first, with stemloop export"
        )
    return replace(base, model=_adapted(base.replica().model, source, backend, lora, seed))


def check_shareable(source: ModelSource, lora: LoraConfig | None) -> None:
    check_adapter(source, lora)
    begun = read_json(source.folder / ADAPTER_CONFIG).get("init_lora_weights", True)
    if begun not in (True, False, "gaussian", "eva", "orthogonal"):  # others rewrite the base
        raise InputError(f"{source.name} began with {begun}: merge it, with stemloop export")


def _adapted(
    model: Any, source: ModelSource, backend: BackendConfig, lora: LoraConfig | None, seed: int
) -> Any:
    if source.base:
        model = load_adapter(model, source, trainable=lora is not None)
    elif lora is not None and lora.rank:
        model = _add_adapter(model, source, lora, seed)
    if lora is not None and not lora.rank:
        model = model.merge_and_unload() if source.base else model
        model.requires_grad_(True)
    use_fast_adapters(model)
    model.eval()  # no dropout: the learner must see the distribution that was sampled from
    if lora is not None and backend.gradient_checkpointing:
        _checkpoint_layers(model)
    return model


def shell(config: Any) -> Any:
    """The model's structure, with no memory behind it."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def needs_4bit(source: ModelSource) -> bool:
    """Whether the model is stored in 4 bits, or is an adapter that was trained on such weights."""
    return quantised.is_stored_in_4bit(model_config(source)) or bool(
        quantised.adapter_dtype(source)
    )


def _check_4bit(source: ModelSource, backend: BackendConfig, full: bool) -> None:
    if full and backend.quantize != "none":
        raise InputError("backend.quantize freezes the model's weights: set lora.rank above 0")
    if full or backend.cpu_offload:
        raise InputError(
            f"{source.name} runs on 4-bit weights, which go with neither lora.rank=0 nor "
            "backend.cpu_offload: make a full model of it first, with stemloop export"
        )


def load_base(source: ModelSource, dtype: Any, device: torch.device, in_4bit: bool = False) -> Any:
    """The model below any adapter. `dtype` may be "auto", the type of its files."""
    quantising = quantised.loading_options(model_config(source), dtype) if in_4bit else {}
    folder = source.root.with_weights()
    with reading(source.name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device if device.type == "cuda" or in_4bit else None,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, the default fetches code from the hub and runs it
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **quantising,
        )
    model, report = loaded
    if lacking := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
        raise InputError(f"the weights of {source.root.name} don't fit its config: {min(lacking)}")
    if in_4bit:
        quantised.check_loaded(source, model)
        quantised.keep_trainable(model)
    model.name_or_path = source.root.address  # what a saved adapter names as its base
    return model.to(device)


def load_adapter(model: Any, source: ModelSource, trainable: bool) -> Any:
    source.check_base()
    with reading(source.name):
        adapted = peft.PeftModel.from_pretrained(
            model, source.with_weights(), is_trainable=trainable
        )
        # peft only warns of tensors that are missing, and leaves them as they began.
        with safe_open(source.with_weights() / ADAPTER_WEIGHTS, "pt") as saved:
            wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            if lacking := wanted.keys() - set(saved.keys()):
                raise InputError(f"the weights of {source.name} lack {min(lacking)}")
        if not all(tensor.isfinite().all() for tensor in wanted.values()):
            raise InputError(f"the weights of {source.name} are not finite")
    adapted.peft_config["default"].base_model_name_or_path = source.root.address
    return adapted


def _check(source: ModelSource, config: Any, lora: LoraConfig | None) -> None:
    """Refuse what can't work, before any weights are fetched."""
    quantised.check_supported(source, config)
    if source.base:
        check_adapter(source, lora)
    elif lora is not None and lora.rank:
        _targets(shell(config), lora)


def _check_memory(
    source: ModelSource,
    config: Any,
    full: bool,
    device: torch.device,
    dtype: torch.dtype,
    uses_prefix_tree: bool,
) -> None:
    # Beside the weights: gradients, two moments and the sampler's copy, or its packed copy.
    per_parameter = 16 + dtype.itemsize if full else dtype.itemsize
    if uses_prefix_tree and device.type == "cpu" and dtype == torch.float32:
        per_parameter += 4
    hardware.check_fit(source.name, shell(config).num_parameters() * per_parameter, device)


def check_adapter(source: ModelSource, lora: LoraConfig | None) -> None:
    settings = read_json(source.folder / ADAPTER_CONFIG)
    odd = [key for key in EXOTIC if settings.get(key)]
    odd += ["bias"] if settings.get("bias", "none") != "none" else []
    odd += [t for t in ("lm_head", "embed_tokens") if t in str(settings.get("target_modules"))]
    if not odd:  # peft saves embeddings too after tokens were added, and no setting says so
        file = source.with_weights() / ADAPTER_WEIGHTS
        with reading(source.name), safe_open(file, "pt") as saved:
            odd = sorted(key for key in saved.keys() if not LOW_RANK.search(key))[:1]  # noqa: SIM118
    if settings.get("peft_type") != "LORA" or odd:
        raise InputError(
            f"{source.name} is not a plain LoRA adapter ({', '.join(odd) or 'peft_type'}): "
            "merge it first, with stemloop export"
        )
    if lora is not None and lora.rank and (lora.rank, lora.alpha) != _size(settings):
        log.warning("training goes on with the adapter's own rank and alpha, %s", _size(settings))


def _size(settings: dict[str, Any]) -> tuple[Any, Any]:
    return settings.get("r"), settings.get("lora_alpha")


def _targets(model: Any, lora: LoraConfig) -> list[str]:
    names = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
    }
    if "mamba" in model.config.model_type:  # its kernels read these weights, not the layers
        names -= {"out_proj", "dt_proj"}
    for target in lora.targets or []:
        if target not in names:
            raise InputError(f"lora.targets: {unknown('layer', target, names)}")
    return sorted(lora.targets or names)


def _add_adapter(model: Any, source: ModelSource, lora: LoraConfig, seed: int) -> Any:
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,  # type: ignore[arg-type]
        target_modules=_targets(model, lora),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]), reading(source.name):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, settings)


def _checkpoint_layers(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError("this model has no support for backend.gradient_checkpointing")
    # transformers is renaming this method.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False, "preserve_rng_state": False})
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            # transformers checkpoints only in training mode; the layer's parts stay out of it.
            layer.training = True
            if isinstance(getattr(layer, "dropout", None), float):
                layer.dropout = 0.0  # type: ignore[assignment]


def _cached_per_token(config: Any) -> int:
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", 1)
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    shared_heads = getattr(text, "num_key_value_heads", None) or heads
    return int(2 * text.num_hidden_layers * shared_heads * width)
