"""Layers that reuse an earlier layer's keys and values, as the last ones of a small Gemma 4 do."""

from typing import Any


def cache_index(attention: Any) -> int:
    """The layer under which this one's keys and values are cached, so that they are stored once."""
    index: int = attention.layer_idx
    if not getattr(attention, "is_kv_shared_layer", False):
        return index
    config = attention.config
    owners = range(config.num_hidden_layers - config.num_kv_shared_layers)
    return max(i for i in owners if config.layer_types[i] == config.layer_types[index])
