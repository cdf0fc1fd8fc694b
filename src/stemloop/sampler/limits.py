"""The sampler's limits, which `plan` reads without importing torch."""

MAX_SHARED_PREFIXES = 4  # that the sampler keeps


MAX_DRAFT_TOKENS = 6
