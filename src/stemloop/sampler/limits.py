"""The sampler's limits, which `plan` reads without importing torch."""

MAX_SHARED_PREFIXES = 4  # whose KV cache the sampler keeps
MAX_DRAFT_TOKENS = 6  # in speculative decoding
