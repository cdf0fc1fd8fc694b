"""A transformers model's hyperparameters and weights, as llama.cpp names and lays them out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stemloop.model.families import why_no_prefix_tree
from stemloop.records import Json
from stemloop.release.gguf.errors import Unsupported

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma": gguf.MODEL_ARCH.GEMMA,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gemma3": gguf.MODEL_ARCH.GEMMA3,
}
# llama.cpp fixes these. Every n-th layer has full attention, and the others a sliding window.
FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6}
LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # which scale attention by hidden size over heads
YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


@dataclass(frozen=True)
class Architecture:
    kind: gguf.MODEL_ARCH
    config: Any  # of the text model

    @classmethod
    def of(cls, config: Any) -> "Architecture":
        """Raises Unsupported for any option that llama.cpp would ignore."""
        if config.model_type not in ARCHITECTURES:
            raise Unsupported(
                f"it is a {config.model_type} model, not one of {', '.join(ARCHITECTURES)}"
            )
        found = cls(ARCHITECTURES[config.model_type], config.get_text_config())
        if reason := why_no_prefix_tree(found.config.to_dict()):
            raise Unsupported(reason)
        for option, supported in found._supported_options():
            if not supported:
                raise Unsupported(f"llama.cpp's {found.name} can't follow its {option}")
        return found

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.kind]

    @property
    def head_size(self) -> int:
        config = self.config
        return int(self._get("head_dim") or config.hidden_size // config.num_attention_heads)

    @property
    def rope(self) -> Json:
        """The position encoding of the layers with full attention."""
        return dict(self.config.rope_parameters.get("full_attention", self.config.rope_parameters))

    @property
    def context(self) -> int:
        """Only Gemma has a sliding window in llama.cpp, so the others are exact only within it."""
        longest = int(self.config.max_position_embeddings)
        if self.rope["rope_type"] == "yarn":
            scaled = self.rope["factor"] * self.rope["original_max_position_embeddings"]
            longest = max(longest, int(scaled))
        slides = "sliding_attention" in (self._get("layer_types") or ["sliding_attention"])
        window = self._get("sliding_window") if slides else None
        return min(longest, window) if window and self.name not in FULL_ATTENTION_EVERY else longest

    def write_hyperparameters(self, writer: gguf.GGUFWriter) -> None:
        config, rope = self.config, self.rope
        writer.add_context_length(self.context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if self.name in FULL_ATTENTION_EVERY:
            writer.add_sliding_window(config.sliding_window)
        if local := config.rope_parameters.get("sliding_attention"):
            writer.add_rope_freq_base_swa(local["rope_theta"])
            writer.add_float32(f"{self.name}.rope.local.freq_base", local["rope_theta"])  # Ollama's
        if cap := self._get("attn_logit_softcapping"):
            writer.add_attn_logit_softcapping(cap)
        if cap := self._get("final_logit_softcapping"):
            writer.add_final_logit_softcapping(cap)

    def tensors(self, model: Any) -> Iterator[tuple[str, Tensor]]:
        """The text model's weights in float32. A tied head is left out: llama.cpp then ties it."""
        names = gguf.get_tensor_name_map(self.kind, self.config.num_hidden_layers)
        weights = dict(model.get_decoder().named_parameters("model"))
        if (
            head := model.get_output_embeddings().weight
        ) is not model.get_input_embeddings().weight:
            weights["lm_head.weight"] = head
        for name, parameter in weights.items():
            weight = parameter.detach().float()
            if self.name == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
                # transformers rotates the two halves of a head, and llama.cpp rotates neighbours.
                halves = weight.unflatten(0, (-1, 2, self.head_size // 2))
                weight = halves.transpose(1, 2).flatten(0, 2)
            if self.name.startswith("gemma") and name.endswith("norm.weight"):
                weight = weight + 1  # transformers adds this when it runs the layer
            if (renamed := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
                raise Unsupported(f"llama.cpp's {self.name} has no place for {name}")
            yield renamed, weight
        if self.rope["rope_type"] == "llama3":  # stored as a divisor for each frequency
            plain = self.rope["rope_theta"] ** -(
                torch.arange(0, self.head_size, 2) / self.head_size
            )
            yield "rope_freqs.weight", plain / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]

    def _get(self, option: str) -> Any:
        return getattr(self.config, option, None)

    def _supported_options(self) -> Iterator[tuple[str, bool]]:
        config, name, rope = self.config, self.name, self.rope
        width = config.hidden_size // config.num_attention_heads
        activations = ("gelu_pytorch_tanh", "gelu") if name.startswith("gemma") else ("silu",)
        yield "activation", (self._get("hidden_activation") or config.hidden_act) in activations
        yield "attention_bias", name == "llama" or not self._get("attention_bias")
        yield "head_dim", name != "qwen2" or self.head_size == width
        yield "untied LM head", name not in ("gemma", "gemma2") or config.tie_word_embeddings
        scalings = {"default": True, "linear": True, "llama3": name == "llama"}
        scalings["yarn"] = rope.keys() <= YARN_KEYS
        yield "RoPE scaling", scalings.get(rope["rope_type"], False)
        if every := FULL_ATTENTION_EVERY.get(name):
            full = [kind == "full_attention" for kind in config.layer_types]
            yield "layer_types", full == [(i + 1) % every == 0 for i in range(len(full))]
            scalar = width if len(full) == LAYERS_OF_27B[name] else self.head_size
            yield "query_pre_attn_scalar", config.query_pre_attn_scalar == scalar
            caps = bool(config.attn_logit_softcapping), bool(config.final_logit_softcapping)
            yield "soft-capping", all(caps) if name == "gemma2" else not caps[0]
        if local := config.rope_parameters.get("sliding_attention"):
            yield "RoPE scaling", local["rope_type"] == "default"
