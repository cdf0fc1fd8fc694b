"""A Learner in this process, on one device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stemloop.learner.forward_backward import Pace, plain_pass, tree_pass
from stemloop.model.loading import reading
from stemloop.model.policy import Policy
from stemloop.protocols import Loss, Weights
from stemloop.records import AdamParams, Datum, ForwardBackwardOutput

OPTIMIZER = "optimizer.safetensors"
SHARDS = "optimizer"  # ranks write Adam's moments into this folder, and the rest into that file


class LocalLearner:
    pace = Pace()

    def __init__(self, policy: Policy, keep_reference: bool = False) -> None:
        self.policy = policy
        self.trained = policy.trained()
        self.version = 0
        # A copy, not "adapter off": a run may start from an adapter that is already trained.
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
                raise ValueError("a datum needs a weight per token: the first 0, another not")
        logprobs: dict[int, Tensor] = {}
        shares: list[Tensor] = []

        def finish(index: int, scores: Tensor) -> Tensor | None:
            logprobs[index] = scores[:, 0].detach()
            if loss is None:
                return None
            share = loss(data[index], scores[:, 0], scores[:, 1])
            shares.append(share.detach())
            return share

        run = tree_pass if self.policy.uses_prefix_tree else plain_pass
        entropy = bool(loss and loss.needs_entropy)
        computed = run(self.policy, data, finish, temperature, entropy, self.pace)
        return ForwardBackwardOutput(
            loss=sum(map(float, shares), 0.0),
            logprobs=[logprobs[i].tolist() for i in range(len(data))],
            flat_tokens=sum(datum.targets[-1] for datum in data),
            computed_tokens=computed,
        )

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        if self.reference is None:
            raise ValueError("this learner was made without keep_reference")
        self._swap(self.reference)
        try:
            yield
        finally:
            self._swap(self.reference)

    def _swap(self, tensors: list[Tensor]) -> None:
        for i, parameter in enumerate(self.trained.values()):
            parameter.data, tensors[i] = tensors[i], parameter.data

    def _clip(self, most: float) -> float:
        return float(torch.nn.utils.clip_grad_norm_(self.trained.values(), most))

    def optim_step(self, adam: AdamParams) -> float:
        norm = self._clip(adam.grad_clip)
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
            save_file(self._moments(), folder / OPTIMIZER)

    def _moments(self) -> dict[str, Tensor]:
        state = {
            f"{name}/{key}": value
            for name, parameter in self.trained.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
        return {"version": torch.tensor(self.version), **state}

    def restore(self, folder: Path) -> None:
        with reading(f"{folder} (delete it to resume from the checkpoint before)"):
            self._restore_weights(folder)
            saved = load_file(folder / OPTIMIZER)
            version, index = int(saved.pop("version")), {n: i for i, n in enumerate(self.trained)}
            state: dict[int, dict[str, Tensor]] = {}
            for label, value in saved.items():
                name, key = label.rsplit("/", 1)
                # The fused kernel does not check sizes.
                shape = () if key == "step" else self.trained[name].shape
                if value.shape != shape or not value.isfinite().all():
                    raise ValueError(f"the optimizer's {label} does not fit")
                own = value.clone() if key == "step" else self._own(value, self.trained[name])
                state.setdefault(index[name], {})[key] = own
            if (folder / SHARDS).exists():
                from stemloop.learner.shards import read_moments

                stepped = {name: p for name, p in self.trained.items() if index[name] in state}
                for label, value in read_moments(folder / SHARDS, stepped).items():
                    name, key = label.rsplit("/", 1)
                    state[index[name]][key] = value
            if any(own.keys() != {"step", "exp_avg", "exp_avg_sq"} for own in state.values()):
                raise ValueError("the optimizer's state is incomplete")
        self.version = version
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})

    def _restore_weights(self, folder: Path) -> None:
        self.policy.restore(folder)

    def _own(self, whole: Tensor, like: Tensor) -> Tensor:
        """This learner's part of a saved tensor."""
        return whole.clone()
