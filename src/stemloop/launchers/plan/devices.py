"""Looking up a GPU's memory by its name, as people and nvidia-smi write it."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from stemloop.errors import InputError, unknown

_BY_SIZE = {
    10: "3080",
    11: "2080ti",
    12: "3060 3080ti 4070 4070super 4070ti 5070",
    16: "t4 v100 a4000 4070tisuper 4080 4080super 5070ti 5080",
    24: "l4 a10 a10g a30 a5000 3090 3090ti 4090",
    32: "5090",
    48: "l40 l40s a40 a6000 6000ada",
    80: "a100 h100",
    94: "h100nvl",
    96: "pro6000",
    141: "h200 h200nvl",
    180: "b200",
    192: "mi300x",
}
GIGABYTES = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
WITHOUT_BFLOAT16 = {"t4", "v100", "2080ti"}
MAX_GIGABYTES = 512  # a larger number is a card's name
_SIZE = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?) ?(?:gib|gb|g)\b|(?:^|[ -])(\d{1,3}(?:\.\d+)?)$")
_FILLER = re.compile(r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?|pcie|hbm\de?|generation|[ _-]")


@dataclass(frozen=True)
class Device:
    name: str
    size: float  # the nominal size in bytes; an 80 GB card really has about 85e9, which is a margin
    cuda: bool = True
    bfloat16: bool = True
    onednn: bool = False


def local_cpu(size: float) -> Device:
    """This machine's processor. Without torch, only Linux tells whether it has bf16."""
    info, x86 = Path("/proc/cpuinfo"), platform.machine().lower() in ("x86_64", "amd64")
    return Device("cpu", size, False, info.exists() and b"avx512_bf16" in info.read_bytes(), x86)


def parse_gpu(gpu: str | float) -> Device:
    """Parse `4090`, `RTX 4090`, `A100 40GB`, `24GB` or `24`. A stated size wins over the name."""
    text = str(gpu).strip().lower()
    stated = _SIZE.search(text)
    name = _FILLER.sub("", text.replace(stated[0], " ") if stated else text)
    known = name in GIGABYTES
    # A number without a unit is a size only by itself, or after a known name.
    if not known and not (stated and (stated[1] or stated[2] == text)):
        problem = unknown("gpu", text, GIGABYTES)
        raise InputError(f"{problem} (give a card's name, or its gigabytes, as 24GB)")
    size = float(stated[1] or stated[2]) if stated else GIGABYTES[name]
    if not 0 < size <= MAX_GIGABYTES:
        raise InputError(
            f"gpu: should be a card's name, or its gigabytes up to {MAX_GIGABYTES}; got {text!r}"
        )
    label = "gpu" if not known else name if size == GIGABYTES[name] else f"{name}-{size:g}"
    return Device(label, size * 1e9, cuda=True, bfloat16=name not in WITHOUT_BFLOAT16)
