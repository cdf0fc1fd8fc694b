"""FSDP's sharded tensors, of which each rank holds some rows, and sharded optimizer files."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import (
    HuggingFaceStorageReader,
    HuggingFaceStorageWriter,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor

MOMENTS = ("exp_avg", "exp_avg_sq")


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's rows, as a view."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def slice_for_rank(whole: Tensor) -> Tensor:
    size = -(-len(whole) // dist.get_world_size())
    return whole[size * dist.get_rank() :][:size]


def write_moments(folder: Path, moments: Mapping[str, Tensor]) -> None:
    """Save Adam's moments as safetensors. torch's default checkpoint format is a pickle."""
    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        save(dict(moments), storage_writer=writer)
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error


def read_moments(folder: Path, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Load Adam's moments, sharded like `parameters`, however many ranks wrote them."""
    moments = {
        f"{name}/{key}": torch.full_like(parameter.detach(), torch.nan)
        for name, parameter in parameters.items()
        for key in MOMENTS
    }
    try:
        with warnings.catch_warnings(action="ignore"):  # it warns that ranks load independently
            load(moments, storage_reader=HuggingFaceStorageReader(str(folder)), no_dist=True)
    except CheckpointException as error:
        raise ValueError(next(iter(error.failures.values()))[0]) from error
    if not all(local_shard(moment).isfinite().all() for moment in moments.values()):
        raise ValueError("a shard of the optimizer is missing or damaged")
    return moments
