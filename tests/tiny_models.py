"""A tiny config for each model family.

A family's own options get values that are not the defaults, since a default often has no effect.
"""

import copy

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCAB, EOS = 264, 1
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "attention_dropout": 0.3,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "bos_token_id": None,
}
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
FUSED = {
    "llama": SIZES,
    "qwen2": SIZES | WINDOW | {"use_sliding_window": True},
    "qwen3": SIZES | {"tie_word_embeddings": True},
    "mistral": SIZES | {"sliding_window": 5},
    "gemma": SIZES,
    "gemma2": SIZES | WINDOW | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 3.0},
    "gemma3_text": SIZES | WINDOW,
    "gemma3": {
        "text_config": SIZES | WINDOW,
        "vision_config": SIGLIP | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}
# Wide enough for every CPU kernel. The sizes above take torch's RoPE and the general attention.
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 64, "initializer_range": 0.12}

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = {"shared_expert_intermediate_size": 24}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "initializer_range": 0.1,  # its norms of short vectors magnify rounding
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 16}
GEMMA4 = SIZES | {
    "num_hidden_layers": 4,
    "sliding_window": 5,
    "layer_types": WINDOW["layer_types"] * 2,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 512.0, "llama_4_scaling_beta": 0.5}
YARN |= {"original_max_position_embeddings": 8}
LONG = {"rope_parameters": YARN, "max_position_embeddings": 4096}
LONGROPE = {"rope_type": "longrope", "factor": 32.0, "short_factor": [1, 1], "long_factor": [2, 5]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 4, "num_key_value_heads": 4}
CONV = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 0.7, "residual_multiplier": 0.6}
GRANITE |= {"attention_multiplier": 0.2}
NO_HEAD_DIM = {key: value for key, value in SIZES.items() if key != "head_dim"}
# These run transformers' own layers on the tree.
UNFUSED = {
    "qwen3_moe": SIZES | EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": SIZES | DELTA | EXPERTS | SHARED_EXPERT,
    "qwen3_5": {"text_config": SIZES | DELTA, "vision_config": QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": SIZES | DELTA | EXPERTS | SHARED_EXPERT,
        "vision_config": QWEN_VISION,
    },
    "gpt_oss": SIZES | WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4": {
        "text_config": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        "vision_config": SIGLIP | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2},
    },
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 0},
    "glm4": SIZES,
    "glm4_moe": SIZES | ROUTED | {"use_qk_norm": True, "routed_scaling_factor": 1.5},
    "mistral3": {
        "text_config": SIZES | LONG | {"model_type": "ministral3"},
        "vision_config": SIGLIP | {"model_type": "pixtral", "image_size": 8, "patch_size": 4},
        "image_token_index": VOCAB - 1,
    },
    "mistral4": NO_HEAD_DIM | ROUTED | LATENT | LONG,
    "lfm2": SIZES | CONV | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": SIZES | CONV | EXPERTS | {"num_dense_layers": 1},
    "smollm3": SIZES | {"no_rope_layers": [1, 0]},
    "phi3": NO_HEAD_DIM
    | {"sliding_window": 5, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 14}
    | {"rope_parameters": LONGROPE},
    "olmo3": SIZES | WINDOW,
    "granite": SIZES | GRANITE,
    "granitemoehybrid": NO_HEAD_DIM
    | GRANITE
    | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 24}
    | {"num_local_experts": 4, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "nemotron_h": {key: value for key, value in SIZES.items() if key != "num_hidden_layers"}
    | ROUTED
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
    | {"moe_shared_expert_intermediate_size": 24, "ssm_state_size": 8, "chunk_size": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2},
    "gpt2": {"vocab_size": VOCAB, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    | {"eos_token_id": EOS, "bos_token_id": EOS},
}
SHARING = FUSED | UNFUSED
# The fused families, and one for each kind of layer in stemloop.model.layers.
KINDS = [*FUSED, "qwen3_next", "gpt_oss", "gemma4", "lfm2", "phi3", "nemotron_h"]
PLAIN = {
    "gptj": {"vocab_size": VOCAB, "n_embd": 32, "n_layer": 2, "n_head": 2, "rotary_dim": 8}
    | {"initializer_range": 0.2, "eos_token_id": EOS, "bos_token_id": EOS},
    "mamba": {"vocab_size": VOCAB, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 2},
}
# The model types of each family in chat/formats.py.
PUBLISHED = {
    "Llama": ["llama"],
    "Qwen2.5, Qwen3": ["qwen2", "qwen3"],
    "Qwen3-MoE": ["qwen3_moe"],
    "Qwen3-Next": ["qwen3_next"],
    "Qwen3.5": ["qwen3_5", "qwen3_5_moe"],
    "gpt-oss": ["gpt_oss"],
    "Gemma 1 to 3": ["gemma", "gemma2", "gemma3_text", "gemma3"],
    "Gemma 4": ["gemma4_text", "gemma4"],
    "GLM-4": ["glm4"],
    "GLM-4 MoE": ["glm4_moe"],
    "Mistral": ["mistral", "mistral4", "mistral3"],
    "LFM2": ["lfm2_moe", "lfm2"],
    "SmolLM3": ["smollm3"],
    "Phi": ["phi3"],
    "OLMo 3": ["olmo3"],
    "Granite": ["granite", "granitemoehybrid"],
    "Nemotron-H": ["nemotron_h"],
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **copy.deepcopy((SHARING | PLAIN)[family] | changes))


def _auto_class(config):
    """With the vision tower, if there is one, as the model would be published."""
    is_whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


def tiny_model(family, **changes):
    config = tiny_config(family, **changes)
    return _auto_class(config).from_config(config)


def load_whole(folder):
    """By transformers alone, in fp32."""
    return _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype="float32")
