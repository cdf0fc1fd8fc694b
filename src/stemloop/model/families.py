"""The model families that run on the prefix tree. Other causal models take the slower plain pass.

To add a family:

1. Check its class in transformers. Tokens must interact only through attention that goes through
   `AttentionInterface`. The logits must be the LM head's output, at most soft-capped: lm_head.py
   applies no scale, such as Granite's `logits_scaling`.
2. Add its `model_type` to `FAMILIES`, with `{}` unless its config's defaults differ from Llama's.
   If its norms, biases or projections differ, change launchers/plan/model_shape.py too.
   If its layers are Llama's or Gemma's, add it to `FUSED` in fused_layer.py.
3. Add a tiny config to `SHARING` in tests/support.py. Give each of the family's own options a value
   that is not the default, since a default often has no effect. The tests then compare log-probs,
   gradients and samples with those of transformers, and its size with the one that `plan` counts.
"""

from stemloop.records import Json

_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA3 = _GEMMA | {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4}
# The values are transformers' defaults for keys that a config.json may omit. `plan` needs them,
# because it reads that file without transformers.
FAMILIES: dict[str, Json] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA3 | {"max_position_embeddings": 131072},
    "gemma3": _GEMMA3 | {"max_position_embeddings": 131072},
}


def why_no_prefix_tree(model_type: str, text_config: Json) -> str | None:
    """The reason why a model can't run on the prefix tree, or None if it can."""
    rope = f"{text_config.get('rope_scaling')} {text_config.get('rope_parameters')}"
    if model_type not in FAMILIES:
        return f"{model_type} is not among the families that share prefixes"
    if "dynamic" in rope or "longrope" in rope:
        return "its position encoding depends on the length of the batch"
    if text_config.get("use_bidirectional_attention"):
        return "its attention is not causal"
    return None
