"""One rank of a Learner. Every rank makes the same calls, each with its own share of the data."""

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

from stemloop.learner.forward_backward import Pace, T
from stemloop.learner.learner import OPTIMIZER, SHARDS, LocalLearner
from stemloop.learner.shards import MOMENTS, local, own_rows, write_moments
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.model.loading import load_policy
from stemloop.model.policy import Policy
from stemloop.model.resolve import ADAPTER_WEIGHTS, ModelSource
from stemloop.protocols import Loss, Weights
from stemloop.records import Datum, ForwardBackwardOutput


class _Root(nn.Module):
    """FSDP gathers the embeddings and the head around a call of this."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], T]) -> T:
        return run()


class _InStep(Pace):
    in_step = True

    def __init__(self, root: Any) -> None:
        self.root = root

    def more(self, mine: bool) -> bool:
        return bool(_total(float(mine)))

    def forward(self, run: Callable[[], T]) -> T:
        result: T = self.root(run)
        return result


def _total(value: float) -> float:
    dist.all_reduce(total := torch.tensor(value, dtype=torch.float64))
    return float(total)


def _shard(policy: Policy, full: bool, offload: bool) -> Any:
    """Layer by layer from the mapped files, so that no rank ever holds more than one whole."""
    root: Any = _Root(policy.model)
    low = full and policy.dtype != torch.float32
    options: dict[str, Any] = {
        "mesh": init_device_mesh(policy.device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(
            policy.dtype if low else None, torch.float32, cast_forward_inputs=False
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
        # Each datum's weights already divide by the whole step, so gradients are summed.
        part.set_gradient_divide_factor(1.0)
        part.set_force_sum_reduction_for_comms(True)
    root.set_reshard_after_backward(False, recurse=False)
    return root


class _Gathered(Mapping[str, Tensor]):
    """Whole tensors, one at a time. All ranks must ask for the same ones in the same order."""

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
    def __init__(
        self, source: ModelSource, backend: BackendConfig, lora: LoraConfig, seed: int
    ) -> None:
        self.source, self.backend, self.lora = source, backend, lora
        policy = load_policy(source, None, backend, lora, seed, mapped=True)
        self.root = _shard(policy, not lora.rank, backend.cpu_offload)
        self.pace = _InStep(self.root)
        super().__init__(policy)

    def keep_reference(self) -> None:
        self.reference = [local(p).clone() for p in self.trained.values()]

    def _run(
        self, data: Sequence[Datum], loss: Loss | None, temperature: float
    ) -> ForwardBackwardOutput:
        done = super()._run(data, loss, temperature)
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # what stays gathered would miss the next update
        return done

    def _swap(self, tensors: list[Tensor]) -> None:
        """In place, since FSDP keeps its own view of each shard."""
        for i, shard in enumerate(map(local, self.trained.values())):
            was = shard.clone()
            shard.copy_(tensors[i])
            tensors[i] = was

    def _clip(self, most: float) -> float:
        gradients = [local(p.grad) for p in self.trained.values() if p.grad is not None]
        own = float(torch.nn.utils.get_total_norm(gradients))
        norm = float(_total(own * own) ** 0.5)
        if norm > most:
            torch._foreach_mul_(gradients, most / (norm + 1e-6))
        return norm

    def snapshot(self) -> Weights:
        return Weights(self.version, _Gathered(self.trained, self.policy.device))

    def save(self, folder: Path, optimizer: bool) -> None:
        first = dist.get_rank() == 0
        state = {name: whole.cpu() for name, whole in self.snapshot().tensors.items() if first}
        if first:
            kept = self.policy.model.state_dict()
            buffers = {n: b.cpu() for n, b in self.policy.model.named_buffers() if n in kept}
            self.policy.save(folder, buffers | state)
        if optimizer:
            rest = self._moments()
            moments = {key: rest.pop(key) for key in list(rest) if key.endswith(MOMENTS)}
            if moments:
                write_moments(folder / SHARDS, moments)
            if first:
                save_file(rest, folder / OPTIMIZER)

    def _restore_weights(self, folder: Path) -> None:
        wholes: Mapping[str, Tensor]
        if self.lora.rank:
            tensors = load_file(folder / ADAPTER_WEIGHTS)  # peft leaves out the adapter's name
            wholes = {name: tensors[name.replace(".default.", ".")] for name in self.trained}
        else:
            saved = ModelSource(str(folder), folder, False)
            plainly = BackendConfig(device="cpu", prefix_tree=False)
            wholes = load_policy(saved, None, plainly, self.lora, mapped=True).trained()
        for name, parameter in self.trained.items():
            local(parameter).copy_(own_rows(wholes[name].detach()))

    def _own(self, whole: Tensor, like: Tensor) -> Tensor:
        part = torch.empty_like(like.detach())
        local(part).copy_(own_rows(whole))
        return part
