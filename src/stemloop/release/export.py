"""`export`: merge any adapter, and write a transformers folder, an MLflow model or a GGUF file."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, require, unknown
from stemloop.model.resolve import ModelSource, resolve_model
from stemloop.model.stop_tokens import read_eos_tokens
from stemloop.records import Json
from stemloop.release.mlflow_packaging import import_pyfunc, save_mlflow
from stemloop.runs import outputs
from stemloop.runs.registry import Registry, is_reference
from stemloop.utils import files
from stemloop.utils.console import show_progress
from stemloop.utils.error_handling import translate_errors

DTYPES = ("float32", "bfloat16", "float16")
FORMATS = ("transformers", "mlflow", "gguf")
QUANTIZATIONS = ("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")

# Writes the merged model into a folder. It is prepared first, so that a refusal comes early.
Save = Callable[[Any, Path], None]


def export(
    *,
    model: str | Path,
    out: str | Path,
    dtype: str = "float32",
    format: str = "transformers",
    quantize: str | None = None,
    registry: str | Path | None = None,
) -> Path:
    """Write the model, with its adapter merged in, and its tokenizer into the new folder `out`.

    `dtype` is "float32", "bfloat16" or "float16". `format` is "transformers", "mlflow" or "gguf",
    which writes model.gguf and a Modelfile for Ollama. `quantize` is a GGUF type, such as "q8_0"
    or "q4_k_m". All types but "q8_0" need llama.cpp's `llama-quantize` on the PATH.
    """
    target = Path(out).expanduser().resolve()
    with show_progress() as progress, translate_errors(), ExitStack() as stack:
        _check_options(dtype, format, quantize := quantize and quantize.lower())
        if target.is_dir() and any(target.iterdir()):
            raise InputError(f"{out} is not empty; choose another --out")
        source = resolve_model(model, registry=registry)
        claim = outputs.claim(target, source.permission_paths, lambda _: False, folder=True)
        access = stack.enter_context(claim)
        tested = _tested_settings(source, registry)
        if format == "gguf":
            save = _prepare_gguf(source, quantize or dtype, tested)
        else:
            save = _prepare_folder(source, format == "mlflow", tested)
        progress(f"loading {source.name}")
        merged = _load_merged(source, dtype, tested)
        with files.atomic_folder(target, access) as folder:
            save(merged, folder)
    return target


def _check_options(dtype: str, format: str, quantize: str | None) -> None:
    for kind, given, valid in (
        ("dtype", dtype, DTYPES),
        ("format", format, FORMATS),
        ("quantization", quantize or "q8_0", QUANTIZATIONS),
    ):
        if given not in valid:
            raise InputError(unknown(kind, given, valid))
    if quantize and format != "gguf":
        raise InputError("--quantize needs --format gguf")
    if quantize and dtype != "float32":
        raise InputError("--quantize and --dtype both set the precision; give only one")


def _tested_settings(source: ModelSource, registry: str | Path | None) -> Json:
    """The sampling settings with which a registry version passed the gate, or {}."""
    if not is_reference(source.name):
        return {}
    return dict(Registry(registry).find(source.name)[1].sampling or {})


def _load_merged(source: ModelSource, dtype: str, tested: Json) -> Any:
    import torch

    from stemloop.release.merge import load_merged

    return load_merged(source, getattr(torch, dtype), tested.get("precision") == "4bit")


def _prepare_gguf(source: ModelSource, precision: str, tested: Json) -> Save:
    require("gguf", "gguf", "--format gguf")
    from stemloop.model.chat_format import load_chat_format
    from stemloop.model.config import ModelConfig
    from stemloop.model.pretrained import load_hf_config
    from stemloop.release.gguf.writer import GgufExport

    options = ModelConfig(template_args=tested.get("template_args") or {})
    chat, _ = load_chat_format(source, options, uses_tools=True)
    return GgufExport(source.name, load_hf_config(source), chat, precision, tested).save


def _prepare_folder(source: ModelSource, as_mlflow: bool, tested: Json) -> Save:
    from stemloop.model.full_weights import save_whole

    if as_mlflow:
        import_pyfunc()
    tokenizer, generation = _load_chat_settings(source, tested)

    def save(merged: Any, folder: Path) -> None:
        merged.generation_config = generation
        save_whole(merged, folder)
        tokenizer.save_pretrained(folder)

    def package(merged: Any, folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            save(merged, plain := Path(scratch, "model"))
            save_mlflow(plain, folder, {"source_sha256": source.fingerprint}, tested)

    return package if as_mlflow else save


def _load_chat_settings(source: ModelSource, tested: Json) -> tuple[Any, Any]:
    """The tokenizer and generation config with which the model replies as in `eval` and `serve`."""
    from transformers import GenerationConfig

    from stemloop.chat.template import ChatFormat, stop_tokens
    from stemloop.model.pretrained import load_hf_config, load_tokenizer

    load_hf_config(source)  # says more clearly than the tokenizer what is wrong with a folder
    tokenizer = load_tokenizer(source)
    listed = read_eos_tokens(source.root.folder)
    arguments, temperature = tested.get("template_args"), tested.get("temperature")
    # Leave a dict of several templates alone: transformers picks one for each request.
    if arguments or not isinstance(tokenizer.chat_template, dict):
        ChatFormat(tokenizer, listed, arguments)  # adds what the template lacks
    # Training and `eval` ignore the base's own temperature, top-k and penalties.
    return tokenizer, GenerationConfig(
        eos_token_id=stop_tokens(tokenizer, listed),
        bos_token_id=tokenizer.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        max_new_tokens=tested.get("max_new_tokens"),
        **({"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}),
    )
