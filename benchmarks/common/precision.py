"""What `auto` means for the sides that don't choose a dtype themselves."""

import torch


def resolve(dtype: str, device: str) -> str:
    """bfloat16 where the hardware multiplies in it. Emulating it is slower than float32."""
    if dtype != "auto":
        return dtype
    native = device == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"
