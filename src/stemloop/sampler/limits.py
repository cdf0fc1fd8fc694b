"""The sampler's limits, which `plan` reads without importing torch."""

MAX_DRAFT_TOKENS = 6  # of one reply, in speculative decoding
MAX_GRAPH_TOKENS = 2048  # the largest pass that is recorded as a CUDA graph
KEPT_CACHE_SHARE = 1 / 16  # of a GPU; a smaller KV cache stays through an update, with its graphs


def max_rows(on_gpu: bool) -> int:
    """The replies that are sampled at once."""
    return 512 if on_gpu else 128


def memory_share(on_gpu: bool) -> float:
    """The share of the free memory that the KV cache may grow to."""
    return 0.6 if on_gpu else 0.25
