"""One rank of an FSDP learner. Every rank makes the same calls, each on its part of the batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from stemloop.learner.forward_backward import RankSync, T
from stemloop.learner.learner import MOMENTS_FOLDER, OPTIMIZER_FILE, LocalLearner
from stemloop.learner.shards import MOMENTS, local_shard, slice_for_rank, write_moments
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.loading import load_policy
from stemloop.model.policy import Policy
from stemloop.model.resolve import ADAPTER_WEIGHTS, ModelSource
from stemloop.model.structure import with_whole_names
from stemloop.protocols import Loss, Weights
from stemloop.records import Datum, ForwardBackwardOutput


class _Root(nn.Module):
    """The root module. FSDP gathers the embeddings and the head for each call of it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], T]) -> T:
        return run()


class _LockStep(RankSync):
    """Keeps the ranks in step: while any rank has a forward pass to run, all of them run one."""

    lockstep = True

    def __init__(self, root: Any) -> None:
        self.root = root

    def any_rank(self, has_work: bool) -> bool:
        return bool(_all_reduce_sum(float(has_work)))

    def forward(self, run: Callable[[], T]) -> T:
        result: T = self.root(run)
        return result


def _all_reduce_sum(value: float) -> float:
    dist.all_reduce(total := torch.tensor(value, dtype=torch.float64))
    return float(total)


def _shard(policy: Policy, full: bool, offload: bool) -> Any:
    """Shard layer by layer from memory-mapped files, so no rank holds more than one whole layer."""
    root: Any = _Root(policy.model)
    mixed_precision = full and policy.dtype != torch.float32
    options: dict[str, Any] = {
        "mesh": init_device_mesh(policy.device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(
            policy.dtype if mixed_precision else None, torch.float32, cast_forward_inputs=False
        ),
        "ignored_params": {p for p in root.parameters() if not p.is_floating_point()},  # 4-bit
    }
    if offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=policy.device.type == "cuda")
    for module in [*(m for m in root.modules() if isinstance(m, GradientCheckpointingLayer)), root]:
        for p in module.parameters():
            if type(p) is nn.Parameter:  # neither sharded already nor quantised
                p.data = p.data.to(torch.float32 if p.requires_grad else policy.dtype)
        part = fully_shard(module, reshard_after_forward=module is not root, **options)
        # Each datum's weights are already divided by the whole batch's size, so sum gradients.
        part.set_gradient_divide_factor(1.0)
        part.set_force_sum_reduction_for_comms(True)
    root.set_reshard_after_backward(False, recurse=False)
    return root


class _Gathered(Mapping[str, Tensor]):
    """Gathers each tensor when it is read. All ranks must read the same ones in the same order."""

    def __init__(self, shards: Mapping[str, Any], device: torch.device) -> None:
        self.shards, self.device = shards, device

    def __getitem__(self, name: str) -> Tensor:
        whole: Tensor = self.shards[name].detach().to(self.device).full_tensor()
        return whole

    def __iter__(self) -> Iterator[str]:
        return iter(self.shards)

    def __len__(self) -> int:
        return len(self.shards)


class ShardedLearner(LocalLearner):
    """A learner whose parameters, gradients and optimizer state are sharded with FSDP2."""

    def __init__(
        self, source: ModelSource, backend: BackendConfig, lora: LoraConfig, seed: int
    ) -> None:
        self.lora = lora
        policy = load_policy(source, None, backend, lora, seed, mapped=True)
        self.root = _shard(policy, not lora.rank, backend.cpu_offload)
        self.rank_sync = _LockStep(self.root)
        super().__init__(policy)

    def keep_reference(self) -> None:
        self.reference = [local_shard(p).clone() for p in self.trained.values()]

    def _run(
        self, data: Sequence[Datum], loss: Loss | None, temperature: float
    ) -> ForwardBackwardOutput:
        output = super()._run(data, loss, temperature)
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # a parameter that stayed gathered would miss the next update
        return output

    def _swap_weights(self, tensors: list[Tensor]) -> None:
        """Swap in place, because FSDP keeps its own view of each shard."""
        for i, shard in enumerate(map(local_shard, self.trained.values())):
            previous = shard.clone()
            shard.copy_(tensors[i])
            tensors[i] = previous

    def _clip_gradients(self, max_norm: float) -> float:
        gradients = [local_shard(p.grad) for p in self.trained.values() if p.grad is not None]
        local_norm = float(torch.nn.utils.get_total_norm(gradients))
        norm = float(_all_reduce_sum(local_norm * local_norm) ** 0.5)
        if norm > max_norm:
            torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
        return norm

    def snapshot(self) -> Weights:
        return Weights(self.version, _Gathered(self.trained, self.policy.device))

    def save(self, folder: Path, optimizer: bool) -> None:
        is_writer = dist.get_rank() == 0
        state = {name: whole.cpu() for name, whole in self.snapshot().tensors.items() if is_writer}
        if is_writer:
            persistent = self.policy.model.state_dict()
            buffers = {n: b.cpu() for n, b in self.policy.model.named_buffers() if n in persistent}
            self.policy.save(folder, buffers | state)
        if optimizer:
            rest = self._optimizer_tensors()
            moments = {key: rest.pop(key) for key in list(rest) if key.endswith(MOMENTS)}
            if moments:
                write_moments(folder / MOMENTS_FOLDER, moments)
            if is_writer:
                save_file(rest, folder / OPTIMIZER_FILE)

    def _restore_weights(self, folder: Path) -> None:
        tensors: Mapping[str, Tensor]
        model = self.policy.hf_model
        if self.lora.rank:
            tensors = with_whole_names(model, load_file(folder / ADAPTER_WEIGHTS))
            # peft leaves out the adapter's name.
            tensors = {name: tensors[name.replace(".default.", ".")] for name in self.trained}
        else:
            saved = ModelSource(str(folder), folder, False)
            on_cpu = BackendConfig(device="cpu", prefix_tree=False)
            loaded = load_policy(saved, None, on_cpu, self.lora, mapped=True)
            tensors = with_whole_names(model, loaded.trained_parameters())
        for name, parameter in self.trained.items():
            local_shard(parameter).copy_(slice_for_rank(tensors[name].detach()))

    def _local_part(self, whole: Tensor, like: Tensor) -> Tensor:
        part = torch.empty_like(like.detach())
        local_shard(part).copy_(slice_for_rank(whole))
        return part
