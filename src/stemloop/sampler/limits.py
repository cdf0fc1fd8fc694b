"""The sampler's limits, which `plan` reads without importing torch."""

MAX_DRAFT_TOKENS = 6  # of one reply, in speculative decoding
MAX_GRAPH_TOKENS = 2048  # the largest pass that is recorded as a CUDA graph
KEPT_CACHE_SHARE = 1 / 16  # of a GPU; a smaller KV cache stays through an update, with its graphs
STATES_PER_ROW = 3  # a reply reads one state in a pass, and with its draft writes two on average
STATE_SHARE = 0.75  # of what the KV cache may take; models with states have few keys


def max_rows(on_gpu: bool, states: int | None = None) -> int:
    """The replies that are sampled at once. A model with recurrent layers has so many `states`."""
    rows = 512 if on_gpu else 128
    return rows if states is None else max(min(rows, states // STATES_PER_ROW), 1)


def max_states(on_gpu: bool, free: float, state_bytes: int) -> int:
    """The recurrent states that are cached. A power of two, so that it seldom varies."""
    fitting = int(free * memory_share(on_gpu) * STATE_SHARE / state_bytes)
    return min(1 << max(fitting, STATES_PER_ROW).bit_length() - 1, 16 * max_rows(on_gpu))


def memory_share(on_gpu: bool) -> float:
    """The share of the free memory that the KV cache may grow to."""
    return 0.6 if on_gpu else 0.25
