"""The in-process `Sampler`: batched decoding with a KV cache that shares prefixes."""
