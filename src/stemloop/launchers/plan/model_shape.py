"""A model's sizes, from its config.json alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stemloop.errors import InputError
from stemloop.model.families import FAMILIES, why_no_prefix_tree
from stemloop.model.resolve import ADAPTER_CONFIG
from stemloop.records import Json
from stemloop.runs.registry import Registry, is_reference
from stemloop.utils.files import read_json

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class ModelShape:
    """A decoder's sizes. A family that is not in FAMILIES is read as a Llama, with any experts."""

    family: str
    layers: int
    hidden: int
    intermediate: int  # the MLP's width; with experts, that of a token's active experts together
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    tied: bool  # the LM head shares the embeddings' weights
    norms: int  # the number of norms of the hidden size in a layer
    qk_norm: bool
    stored_in_bfloat16: bool
    supports_prefix_tree: bool
    bias_params: int  # in one layer
    expert_params: int  # in one layer, whose MLP they replace
    vision_params: int

    @property
    def is_exact(self) -> bool:
        return self.family in FAMILIES

    @property
    def linears(self) -> dict[str, tuple[int, int]]:
        """The (in_features, out_features) of each linear module in a layer."""
        hidden, q, kv = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        found = {"q_proj": (hidden, q), "k_proj": (hidden, kv), "v_proj": (hidden, kv)}
        found["o_proj"] = q, hidden
        if not self.expert_params:
            found |= dict.fromkeys(("gate_proj", "up_proj"), (hidden, self.intermediate))
            found["down_proj"] = self.intermediate, hidden
        return found

    @property
    def linear_params(self) -> int:
        """The weights of one layer's linear modules."""
        return sum(rows * columns for rows, columns in self.linears.values())

    @property
    def layer_params(self) -> int:
        norms = self.norms * self.hidden + 2 * self.head_dim * self.qk_norm
        return self.linear_params + self.expert_params + self.bias_params + norms

    @property
    def lm_head_params(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def outer_params(self) -> int:
        """The parameters outside the layers."""
        return self.lm_head_params * (1 if self.tied else 2) + self.hidden + self.vision_params

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_params + self.outer_params

    @property
    def kv_size(self) -> int:
        """The number of values in one token's KV cache, over all layers."""
        return 2 * self.layers * self.kv_heads * self.head_dim


def read_shape(folder: Path, name: str) -> ModelShape:
    outer = read_json(folder / "config.json")
    family, nested = str(outer.get("model_type")), outer.get("text_config")
    config = FAMILIES.get(family, {}) | outer | (nested if isinstance(nested, dict) else {})
    if outer.get("quantization_config"):
        raise InputError(f"{name} is quantised; use the unquantised model")

    def size(key: str, default: int | None = None, within: Json = config) -> int:
        value = default if within.get(key) is None else within[key]
        if type(value) is not int or not 0 < value < 2**40:
            raise InputError(
                f"the size of {name} can't be worked out: its config.json ({family}) has no "
                f"usable {key}. Only decoders with Llama's keys are estimated"
            )
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    inner, experts = config.get("intermediate_size"), 0
    if count := next((size(key) for key in _EXPERTS if config.get(key)), 0):
        width = size("moe_intermediate_size", inner)
        experts, inner = count * hidden * (3 * width + 1), width * size("num_experts_per_tok", 2)
    else:
        inner = size("intermediate_size")
    qkv = (heads + 2 * kv_heads) * dim
    biases = qkv if family == "qwen2" else (qkv + hidden) * bool(config.get("attention_bias"))
    vision = 0
    if family == "gemma3":
        tower = outer.get("vision_config")
        tower = tower if isinstance(tower, dict) else {}
        pooled = bool(tower.get("vision_use_head", True))
        vision = _count_siglip_params(hidden, pooled, partial(size, within=tower))
    return ModelShape(
        family=family,
        layers=size("num_hidden_layers"),
        hidden=hidden,
        intermediate=inner,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        vocabulary=size("vocab_size"),
        context=size("max_position_embeddings", 2**31),
        tied=bool(config.get("tie_word_embeddings")),
        norms=4 if family.startswith(("gemma2", "gemma3")) else 2,
        qk_norm=family.startswith(("qwen3", "gemma3")),
        stored_in_bfloat16=(outer.get("dtype") or outer.get("torch_dtype")) == "bfloat16",
        supports_prefix_tree=not why_no_prefix_tree(family, config),
        bias_params=biases + (2 * inner + hidden) * bool(config.get("mlp_bias")),
        expert_params=experts,
        vision_params=vision,
    )


def _count_siglip_params(text_width: int, pooled: bool, size: Callable[[str, int], int]) -> int:
    """The parameters of Gemma 3's vision tower and projector, which are loaded with the rest."""
    width, inner = size("hidden_size", 768), size("intermediate_size", 3072)
    image, patch = size("image_size", 224), size("patch_size", 16)
    block = 4 * width * width + 2 * width * inner + inner + 7 * width
    embeddings = (3 * patch * patch + 1 + (image // patch) ** 2) * width
    ends = (3 + text_width) * width + pooled * (block + width)
    return embeddings + size("num_hidden_layers", 12) * (block + 2 * width) + ends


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
