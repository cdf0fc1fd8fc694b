"""`export`: write a transformers folder or an MLflow model, with any adapter merged in."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from stemloop.errors import InputError, unknown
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
FORMATS = ("transformers", "mlflow")


def export(
    *,
    model: str | Path,
    out: str | Path,
    dtype: str = "float32",
    format: str = "transformers",
    registry: str | Path | None = None,
) -> Path:
    """Write the model, with its adapter merged in, and its tokenizer into the new folder `out`.

    `dtype` is "float32", "bfloat16" or "float16". `format` is "transformers" or "mlflow".
    """
    target = Path(out).expanduser().resolve()
    with show_progress() as progress, translate_errors(), ExitStack() as stack:
        for kind, given, valid in (("dtype", dtype, DTYPES), ("format", format, FORMATS)):
            if given not in valid:
                raise InputError(unknown(kind, given, valid))
        if target.is_dir() and any(target.iterdir()):
            raise InputError(f"{out} is not empty; choose another --out")
        source = resolve_model(model, registry=registry)
        claim = outputs.claim(target, source.permission_paths, lambda _: False, folder=True)
        access = stack.enter_context(claim)
        if format == "mlflow":
            import_pyfunc()  # fail before loading the model
        progress(f"loading {source.name}")
        tested = _tested_settings(source, registry)
        parts = _load_for_export(source, dtype, tested)
        with files.atomic_folder(target, access) as folder:
            if format == "mlflow":
                with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
                    _save(parts, plain := Path(scratch, "model"))
                    save_mlflow(plain, folder, {"source_sha256": source.fingerprint}, tested)
            else:
                _save(parts, folder)
    return target


def _save(parts: tuple[Any, Any], folder: Path) -> None:
    for part in parts:
        part.save_pretrained(folder)


def _tested_settings(source: ModelSource, registry: str | Path | None) -> Json:
    """The sampling settings with which a registry version passed the gate, or {}."""
    if not is_reference(source.name):
        return {}
    return dict(Registry(registry).find(source.name)[1].sampling or {})


def _load_for_export(source: ModelSource, dtype: str, tested: Json) -> tuple[Any, Any]:
    """The model and its tokenizer, set up to reply as they do in `eval` and `serve`."""
    import torch
    from transformers import AutoTokenizer, GenerationConfig

    from stemloop.chat.template import ChatFormat, stop_tokens
    from stemloop.model.loading import translate_load_errors
    from stemloop.release.merge import load_merged

    merged = load_merged(source, getattr(torch, dtype), tested.get("precision") == "4bit")
    with translate_load_errors(source.name):
        tokenizer = AutoTokenizer.from_pretrained(source.tokenizer_folder, trust_remote_code=False)
    listed = read_eos_tokens(source.root.folder)
    arguments, temperature = tested.get("template_args"), tested.get("temperature")
    # Leave a dict of several templates alone: transformers picks one for each request.
    if arguments or not isinstance(tokenizer.chat_template, dict):
        ChatFormat(tokenizer, listed, arguments)  # adds what the template lacks
    # Training and `eval` ignore the base's own temperature, top-k and penalties.
    merged.generation_config = GenerationConfig(
        eos_token_id=stop_tokens(tokenizer, listed),
        bos_token_id=tokenizer.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        max_new_tokens=tested.get("max_new_tokens"),
        **({"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}),
    )
    return merged, tokenizer
