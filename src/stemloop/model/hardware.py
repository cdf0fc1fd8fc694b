"""Choosing the device and the dtype, and managing memory."""

import contextlib
import ctypes
import os
from pathlib import Path

import psutil
import torch

from stemloop.errors import InputError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
CGROUP = Path("/sys/fs/cgroup")


def pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        name = next((kind for kind, count in present.items() if count), "cpu")
    device = torch.device(name)
    if device.type != "cpu" and (device.index or 0) >= present[device.type]:
        raise InputError(f"backend.device is {name}, but torch finds no such device here")
    return device


def pick_dtype(name: str, device: torch.device, suits_bfloat16: bool) -> torch.dtype:
    """On a CPU, auto takes bf16 only for a model that suits it."""
    if name != "auto":
        return torch.bfloat16 if name == "bfloat16" else torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32
    fast = device.type == "cpu" and has_fast_bfloat16() and suits_bfloat16
    return torch.bfloat16 if fast else torch.float32


def has_fast_bfloat16() -> bool:
    """Whether the processor has bf16 instructions that oneDNN uses. Others only emulate them."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    limits = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        limits.append(max(limit - int(used.get("anon", 0)) - int(used.get("shmem", 0)), 0))
    with contextlib.suppress(AttributeError):  # ulimit -v, where psutil can read it
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
            limits.append(max(limit - process.memory_info().vms, 0))
    return min(limits)


def check_fit(name: str, needed: int, device: torch.device) -> None:
    if needed > (free := free_bytes(device)):
        raise InputError(
            f"too little memory: {name} needs at least {needed / 1e9:.1f} GB, and the "
            f"{device.type} has {free / 1e9:.1f} GB free. Use a smaller model, LoRA, "
            "or backend.dtype=bfloat16"
        )


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory, or every micro-batch's activations would page-fault anew."""
    if any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ):
        return
    with contextlib.suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the largest value allowed
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def limit_onednn_cache() -> None:
    """oneDNN caches each shape of product. Most are used once, and then fragment the heap."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # the second is torch's
        os.environ.setdefault(name, "64")


def release_memory() -> None:
    """Make glibc return freed memory, such as the gigabytes of an earlier job in this process."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
