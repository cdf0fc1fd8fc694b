"""The shape of a Llama-like model, from its config.json alone and without torch.

These are the families of model/fused_layer.py. Any other is built and measured: see meta_shape.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from stemloop.errors import InputError, unknown
from stemloop.launchers.plan.model_shape import LayerCache, ModelShape, Saved
from stemloop.model.config import LoraConfig
from stemloop.model.families import why_no_prefix_tree
from stemloop.records import Json

_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA3 = _GEMMA | {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4}
# transformers' defaults for the keys that a config.json may omit.
DEFAULTS: dict[str, Json] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA3 | {"max_position_embeddings": 131072},
    "gemma3": _GEMMA3 | {"max_position_embeddings": 131072},
}
FUSED_LINEARS = "q_proj k_proj v_proj", "o_proj", "gate_proj up_proj", "down_proj"


@dataclass(frozen=True, kw_only=True)
class LlamaShape(ModelShape):
    linears: dict[str, tuple[int, int]]  # the inputs and outputs of each in one layer
    norms: int  # of the hidden size, in one layer
    qk_norm: bool

    def adapter_params(self, lora: LoraConfig) -> int:
        return (
            self.layers * lora.rank * sum(sum(self.linears[name]) for name in self._targets(lora))
        )

    def saved(self, lora: LoraConfig, itemsize: int, residual_itemsize: int) -> Saved:
        linears, targets = self.linears, self._targets(lora)
        q, kv = linears["q_proj"][1], 2 * linears["k_proj"][1]
        outputs = 2 * q + (q + kv) * self.qk_norm + 2 * self.intermediate
        outputs += (self.norms - 2) * self.hidden + len(targets) * lora.rank
        adapters = 0  # each fused projection joins its own as one, with a block-diagonal B
        for names in map(str.split, FUSED_LINEARS):
            width = linears[names[0]][0] + sum(linears[name][1] for name in names)
            adapters += width * lora.rank * len(targets.intersection(names))
        per_token = outputs * itemsize + 2 * self.hidden * residual_itemsize
        return Saved(self.layers * per_token, self.layers * adapters * itemsize)

    def _targets(self, lora: LoraConfig) -> set[str]:
        for name in lora.targets or []:
            if lora.rank and name not in self.linears:
                raise InputError(f"lora.targets: {unknown('layer', name, self.linears)}")
        return set(lora.targets or self.linears)


def is_llama_like(outer: Json) -> bool:
    """A quantised one is not, since only loading knows which methods it can read."""
    is_quantised = any(part.get("quantization_config") for part in (outer, text_config(outer)))
    return str(outer.get("model_type")) in DEFAULTS and not is_quantised


def text_config(outer: Json) -> Json:
    nested = outer.get("text_config")
    return outer | nested if isinstance(nested, dict) else outer


def llama_shape(outer: Json, name: str) -> LlamaShape:
    family = outer["model_type"]
    config = DEFAULTS[family] | text_config(outer)

    def size(key: str, default: int | None = None, within: Json = config) -> int:
        value = default if within.get(key) is None else within[key]
        if type(value) is not int or not 0 < value < (2**12 if "layers" in key else 2**40):
            raise InputError(f"the config.json of {name} has no usable {key}")
        return value

    layers, hidden = size("num_hidden_layers"), size("hidden_size")
    heads, inner = size("num_attention_heads"), size("intermediate_size")
    kv_heads, dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    q, kv = heads * dim, kv_heads * dim
    linears = {"q_proj": (hidden, q), "k_proj": (hidden, kv), "v_proj": (hidden, kv)}
    linears |= {"o_proj": (q, hidden), "gate_proj": (hidden, inner), "up_proj": (hidden, inner)}
    linears |= {"down_proj": (inner, hidden)}
    weights, qkv = sum(rows * columns for rows, columns in linears.values()), q + 2 * kv
    biases = qkv if family == "qwen2" else (qkv + hidden) * bool(config.get("attention_bias"))
    biases += (2 * inner + hidden) * bool(config.get("mlp_bias"))
    norms = 4 if family.startswith(("gemma2", "gemma3")) else 2
    qk_norm = family.startswith(("qwen3", "gemma3"))
    layer = weights + biases + norms * hidden + 2 * dim * qk_norm
    rest = size("vocab_size") * hidden * (1 if config.get("tie_word_embeddings") else 2) + hidden
    if family == "gemma3":
        tower = outer.get("vision_config")
        tower = tower if isinstance(tower, dict) else {}
        pooled = bool(tower.get("vision_use_head", True))
        rest += _count_siglip_params(hidden, pooled, partial(size, within=tower))
    return LlamaShape(
        layers=layers,
        hidden=hidden,
        intermediate=inner,
        heads=(heads, kv_heads),
        vocabulary=size("vocab_size"),
        context=size("max_position_embeddings", 2**31),
        parameters=layers * layer + rest,
        layer_params=layer,
        outer_params=rest,
        linear_params=layers * weights,
        quantisable_params=layers * weights,
        widths=layers * sum(map(sum, linears.values())),
        kv=LayerCache.of(config, enumerate([(kv_heads, dim)] * layers)),
        stored_in_bfloat16=(outer.get("dtype") or outer.get("torch_dtype")) == "bfloat16",
        why_plain=why_no_prefix_tree(config),
        is_fusable=True,
        linears=linears,
        norms=norms,
        qk_norm=qk_norm,
    )


def _count_siglip_params(text_width: int, pooled: bool, size: Callable[[str, int], int]) -> int:
    """The parameters of Gemma 3's vision tower and projector, which are loaded with the rest."""
    width, inner = size("hidden_size", 768), size("intermediate_size", 3072)
    image, patch = size("image_size", 224), size("patch_size", 16)
    block = 4 * width * width + 2 * width * inner + inner + 7 * width
    embeddings = (3 * patch * patch + 1 + (image // patch) ** 2) * width
    ends = (3 + text_width) * width + pooled * (block + width)
    return embeddings + size("num_hidden_layers", 12) * (block + 2 * width) + ends
