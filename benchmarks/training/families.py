"""Time a GRPO step of hybrid and sparse models on the prefix tree and on the plain pass.

The weights are random, in the shapes of published models. The method is in docs/benchmarks.md.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.common import sides
from benchmarks.common.turns import in_turns
from benchmarks.common.workloads import NEW_TOKENS, PROMPTS, Chat, prompts, unshuffled

SHAPES = {
    # The real one has 24 layers, with which the plain pass does not fit in 24 GB beside ours.
    "qwen3.5-0.8b-8-layers": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "granite-4.0-h-350m": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_hidden_layers": 32,
        "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b-2-layers": {"model_type": "qwen3_moe", "num_hidden_layers": 2, "head_dim": 128},
}


def save_random(shape: dict, tokenizer: str, folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(**shape)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def measure(model: str, chats: list[Chat], backend: dict, pause: Callable) -> dict:
    """Figures for each step but the first."""
    from benchmarks.training import our_side

    with redirect_stdout(sys.stderr):
        rows = our_side.run(model, unshuffled(chats), NEW_TOKENS["agent"], backend, pause)
    return sides.step_figures(rows[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--sides", nargs="+", choices=["plain", "stemloop"])
    parser.add_argument("--set", type=json.loads, default={}, help="changes to each config")
    parser.add_argument("--steps", type=int, default=2, help="the first one is dropped")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=sides.DTYPES, default="bfloat16", help="for both sides")
    parser.add_argument("--data", type=Path, help="public rows; without it, generated ones")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    chats, results = prompts("agent", args.steps * PROMPTS, args.data), {}
    names, common = (
        args.sides or ["plain", "stemloop"],
        {"device": args.device, "dtype": args.dtype},
    )
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            save_random(SHAPES[shape] | args.set, sides.MODEL, folder)
            jobs = [(measure, folder, chats, common | {"prefix_tree": n != "plain"}) for n in names]
            for name, (figures, memory) in zip(names, in_turns(jobs, lambda: None), strict=True):
                results[f"{shape}/{name}"] = figures | {"peak_gb": memory}
    sides.show(results)


if __name__ == "__main__":
    main()
