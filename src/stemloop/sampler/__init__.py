"""The in-process `Sampler`: a scheduler, a KV cache and a model runner. Start at sampler.py."""
