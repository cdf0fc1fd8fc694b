"""`export`: a plain transformers folder, with any adapter merged in."""

import logging
from pathlib import Path

from stemloop.api.console import reporting
from stemloop.api.failures import explained
from stemloop.errors import InputError, unknown
from stemloop.model.sources import locate
from stemloop.store import files

log = logging.getLogger("stemloop")

DTYPES = ("float32", "bfloat16", "float16")


def export(*, model: str | Path, out: str | Path, dtype: str = "float32") -> Path:
    """Write merged weights and the tokenizer into the new folder `out`."""
    target = Path(out).expanduser().resolve()
    with reporting() as progress, explained():
        if dtype not in DTYPES:
            raise InputError(unknown("dtype", dtype, DTYPES))
        files.check_writable(target, folder=True)
        if target.exists() and any(target.iterdir()):
            raise InputError(f"{out} is not empty; choose another --out")
        source = locate(str(Path(model)) if not isinstance(model, str) else model)
        progress(f"loading {source.name}")
        import torch
        from transformers import AutoTokenizer

        from stemloop.model.loading import load_merged, reading

        merged = load_merged(source)
        with reading(source.name):
            tokenizer = AutoTokenizer.from_pretrained(
                source.tokenizer_folder, trust_remote_code=False
            )
        if dtype != "float32":
            log.warning("%s rounds small updates away; evaluate the exported model itself", dtype)
        with files.new_folder(target) as folder:
            merged.to(getattr(torch, dtype)).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    return target
