"""What a config.json alone says about a model. This module must not import torch."""

from stemloop.records import Json


def why_no_prefix_tree(text_config: Json) -> str | None:
    """A setting that rules out the prefix tree, or None. trial.py has the last word."""
    if "dynamic" in f"{text_config.get('rope_scaling')} {text_config.get('rope_parameters')}":
        return "its position encoding depends on the length of the batch"
    if text_config.get("use_bidirectional_attention") in (True, "all"):
        return "its attention is not causal"
    return None
