"""Finding a model's config.json, and reading its shape from that."""

from contextlib import suppress
from pathlib import Path

from stemloop.errors import InputError
from stemloop.launchers.plan.llama_shape import is_llama_like, llama_shape, text_config
from stemloop.launchers.plan.model_shape import ModelShape
from stemloop.model.resolve import ADAPTER_CONFIG, ModelSource
from stemloop.runs.registry import Registry, is_reference
from stemloop.utils.files import read_json


def read_shape(folder: Path, name: str, may_build: bool = True) -> ModelShape:
    """A model that is not Llama-like has to be built, which imports torch."""
    if is_llama_like(config := read_json(folder / "config.json")):
        return llama_shape(config, name)
    if not may_build:
        raise InputError(f"it takes `stemloop plan` to measure {name}")
    from stemloop.launchers.plan.meta_shape import meta_shape

    return meta_shape(ModelSource(name, folder, on_hub=False))


def read_heads(folder: Path) -> tuple[int, int] | None:
    """The attention heads and the key-value heads, if config.json has them by those names."""
    config = text_config(read_json(folder / "config.json"))
    heads = config.get("num_attention_heads")
    kv_heads = config.get("num_key_value_heads") or heads
    return (heads, kv_heads) if type(heads) is int and type(kv_heads) is int and heads else None


def find_config_folder(model: str, registry: str | None, adapter: bool = True) -> Path | None:
    """The local folder with a model's config.json, or its base's. None if it needs a download."""
    folder, base = Path(model).expanduser(), None
    if (folder / "manifest.json").exists() and not (folder / "config.json").exists():
        folder /= "model"
    elif not folder.exists() and is_reference(model):
        with suppress(InputError):
            store = Registry(registry)
            version = store.find(model)[1]
            folder = store.folder(version.sha256)
            base = store.folder(version.base["sha256"]) if version.base else None
    elif not folder.exists():
        folder = _find_in_hub_cache(model) or folder
    if base and base.is_dir():
        return base
    if adapter and (folder / ADAPTER_CONFIG).exists():
        name = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        return find_config_folder(str(name), registry, adapter=False) if name else None
    return folder if (folder / "config.json").exists() else None


def _find_in_hub_cache(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in (ADAPTER_CONFIG, "config.json"):
        with suppress(ValueError):  # not a hub id
            if isinstance(found := try_to_load_from_cache(name, file), str):
                return Path(found).parent
    return None
