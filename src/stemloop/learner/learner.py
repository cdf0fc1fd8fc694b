"""`LocalLearner`: the `Learner` for one device in this process. FSDP ranks subclass it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional as F

from stemloop.learner.forward_backward import RankSync, plain_pass, tree_pass
from stemloop.model.policy import Policy
from stemloop.model.pretrained import translate_load_errors
from stemloop.model.self_check import with_checked_kernels
from stemloop.model.structure import with_whole_names
from stemloop.protocols import Loss, Weights
from stemloop.records import AdamParams, Datum, ForwardBackwardOutput

OPTIMIZER_FILE = "optimizer.safetensors"
MOMENTS_FOLDER = "optimizer"  # FSDP ranks save Adam's moments here, not in OPTIMIZER_FILE
Tensors = dict[str, Tensor]


class LocalLearner:
    rank_sync = RankSync()

    def __init__(self, policy: Policy, keep_reference: bool = False) -> None:
        self.policy = with_checked_kernels(policy, "training", _logprobs_and_gradients)
        self.trained = policy.trained_parameters()
        self.version = 0  # the number of optimizer steps so far
        # The KL reference is a copy, since a run may start from an adapter that is already trained.
        self.reference = (
            [p.detach().clone() for p in self.trained.values()] if keep_reference else None
        )

    @cached_property
    def optimizer(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.trained.values(), fused=True)

    def forward_backward(
        self, data: Sequence[Datum], loss: Loss, temperature: float
    ) -> ForwardBackwardOutput:
        return self._run(data, loss, temperature)

    def logprobs(
        self, data: Sequence[Datum], temperature: float, reference: bool = False
    ) -> ForwardBackwardOutput:
        with torch.no_grad(), self._as_reference() if reference else nullcontext():
            return self._run(data, None, temperature)

    def _run(
        self, data: Sequence[Datum], loss: Loss | None, temperature: float
    ) -> ForwardBackwardOutput:
        for datum in data:
            if len(datum.weights) != len(datum.tokens) or datum.weights[0] or not datum.targets:
                raise ValueError("a datum needs one weight per token: 0 first, and not all 0")
        logprobs: dict[int, Tensor] = {}
        losses: list[Tensor] = []

        def loss_of(index: int, scores: Tensor) -> Tensor | None:
            logprobs[index] = scores[:, 0].detach()
            if loss is None:
                return None
            datum_loss = loss(data[index], scores[:, 0], scores[:, 1])
            losses.append(datum_loss.detach())
            return datum_loss

        run = tree_pass if self.policy.uses_prefix_tree else plain_pass
        entropy = bool(loss and loss.needs_entropy)
        computed = run(self.policy, data, loss_of, temperature, entropy, self.rank_sync)
        return ForwardBackwardOutput(
            loss=sum(map(float, losses), 0.0),
            logprobs=[logprobs[i].tolist() for i in range(len(data))],
            flat_tokens=sum(datum.targets[-1] for datum in data),
            computed_tokens=computed,
        )

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        if self.reference is None:
            raise ValueError("this learner was made without keep_reference")
        self._swap_weights(self.reference)
        try:
            yield
        finally:
            self._swap_weights(self.reference)

    def _swap_weights(self, tensors: list[Tensor]) -> None:
        for i, parameter in enumerate(self.trained.values()):
            parameter.data, tensors[i] = tensors[i], parameter.data

    def _clip_gradients(self, max_norm: float) -> float:
        return float(torch.nn.utils.clip_grad_norm_(self.trained.values(), max_norm))

    def optim_step(self, adam: AdamParams) -> float:
        norm = self._clip_gradients(adam.grad_clip)
        if math.isfinite(norm):
            self.optimizer.param_groups[0].update(
                lr=adam.lr, betas=adam.betas, eps=adam.eps, weight_decay=adam.weight_decay
            )
            self.optimizer.step()
            self.version += 1
        self.optimizer.zero_grad()
        return norm

    def snapshot(self) -> Weights:
        return Weights(self.version, {name: p.detach() for name, p in self.trained.items()})

    def save(self, folder: Path, optimizer: bool) -> None:
        self.policy.save(folder)
        if optimizer:
            save_file(self._optimizer_tensors(), folder / OPTIMIZER_FILE)

    def _optimizer_tensors(self) -> Tensors:
        state = {
            f"{name}/{key}": value
            for name, parameter in self.trained.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
        return {"version": torch.tensor(self.version), **state}

    def restore(self, folder: Path) -> None:
        with translate_load_errors(f"{folder} (delete it to resume from the checkpoint before)"):
            self._restore_weights(folder)
            saved = load_file(folder / OPTIMIZER_FILE)
            version, by_name = int(saved.pop("version")), self._read_adam_state(saved, folder)
        self.version = version
        state = {i: by_name[name] for i, name in enumerate(self.trained) if name in by_name}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})

    def _read_adam_state(self, saved: Tensors, folder: Path) -> dict[str, Tensors]:
        """Each parameter's state, checked, because the fused Adam kernel doesn't check shapes."""
        state: dict[str, Tensors] = {}
        model = self.policy.hf_model  # the saved names may be those of the model without towers
        for label, value in with_whole_names(model, saved).items():
            name, key = label.rsplit("/", 1)
            parameter = self.trained[name]
            shape = () if key == "step" else parameter.shape
            if value.shape != shape or not value.isfinite().all():
                raise ValueError(f"the optimizer's {label} does not fit")
            part = value.clone() if key == "step" else self._local_part(value, parameter)
            state.setdefault(name, {})[key] = part
        if (folder / MOMENTS_FOLDER).exists():
            from stemloop.learner.shards import read_moments

            names = with_whole_names(model, {label: label for label in saved})
            stepped = {
                names[f"{name}/step"].removesuffix("/step"): self.trained[name] for name in state
            }
            moments = read_moments(folder / MOMENTS_FOLDER, stepped)
            for label, value in with_whole_names(model, moments).items():
                name, key = label.rsplit("/", 1)
                state[name][key] = value
        if any(entry.keys() != {"step", "exp_avg", "exp_avg_sq"} for entry in state.values()):
            raise ValueError("the optimizer's state is incomplete")
        return state

    def _restore_weights(self, folder: Path) -> None:
        self.policy.restore(folder)

    def _local_part(self, whole: Tensor, like: Tensor) -> Tensor:
        """This process's part of a saved tensor: all of it, unless the model is sharded."""
        return whole.clone()


def _logprobs_and_gradients(policy: Policy, sequences: list[list[int]]) -> Tensor:
    """For the self-check. The two are scaled to the same size."""
    logprobs: dict[int, Tensor] = {}

    def loss_of(index: int, scores: Tensor) -> Tensor:
        logprobs[index] = scores[:, 0].detach()
        return scores[:, 0].sum()

    data = [Datum(tokens, [0.0] + [1.0] * (len(tokens) - 1)) for tokens in sequences]
    run = tree_pass if policy.uses_prefix_tree else plain_pass
    run(policy, data, loss_of, 1.0, False, RankSync())
    found = torch.cat([logprobs[index] for index in range(len(data))])
    gradients = [p.grad.flatten() for p in policy.model.parameters() if p.grad is not None]
    return torch.cat([F.normalize(x, dim=0) for x in (found - found.mean(), torch.cat(gradients))])
