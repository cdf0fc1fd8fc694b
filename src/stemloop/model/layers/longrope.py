"""LongRoPE, as in Phi-4-mini: a sequence beyond some length has other frequencies throughout.

So a long sequence can share nothing with a short one. Its tokens get `LONG` added, which keeps the
two apart in every tree and cache. The decoder takes that off again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

LONG = 2**24  # above any token and any position
NEVER = 2**31


def longest_short(config: Any) -> int:
    """The length up to which a sequence has the short frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_longrope = rope.get("rope_type") == "longrope"
    return int(rope["original_max_position_embeddings"]) if is_longrope else NEVER


def marked(tokens: Sequence[int], is_long: bool) -> Sequence[int]:
    return [token + LONG for token in tokens] if is_long else tokens


class LongRopeDecoder(nn.Module):
    def forward(self, input_ids: Tensor, position_ids: Tensor, **options: Any) -> Any:
        marks = input_ids // LONG * LONG
        inputs = {"input_ids": input_ids - marks, "position_ids": position_ids + marks}
        return super().forward(**inputs, **options)


class LongRope(nn.Module):
    config: Any

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """transformers chooses by the largest position, so it is asked once for each kind."""
        positions, limit = position_ids % LONG, longest_short(self.config)
        short = super().forward(x, positions.clamp(max=limit - 1))
        long = super().forward(x, nn.functional.pad(positions, (0, 1), value=limit))
        is_long = (position_ids >= LONG)[..., None]
        return tuple(torch.where(is_long, b[:, :-1], a) for a, b in zip(short, long, strict=True))
