"""What each GPU holds during one command, and a search for settings that make it fit."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import ValidationError

from stemloop.backends import gpu_layout as layout
from stemloop.errors import InputError
from stemloop.launchers.plan.devices import Device
from stemloop.launchers.plan.memory import Batch, Memory, Parts
from stemloop.launchers.plan.model_shape import ModelShape
from stemloop.model.config import BackendConfig, LoraConfig
from stemloop.records import Json
from stemloop.sampler.limits import KEPT_CACHE_SHARE

# The `runtime` term, assumed for each process on a GPU: CUDA's context, kernels, NCCL's buffers.
RUNTIME_BYTES = 2e9


@dataclass(frozen=True)
class Role:
    """`count` GPUs with the same job. Each holds `parts`, and has room for `limit` bytes."""

    name: str
    count: int
    parts: Parts
    limit: float


@dataclass(frozen=True)
class Stage:
    """One command of a job, such as a loop's `sft`, with all that decides its memory."""

    name: str
    model: str
    backend: BackendConfig
    lora: LoraConfig | None
    batch: Batch
    shape: ModelShape | None
    heads: tuple[int, int] | None  # which may be known without the shape
    device: Device
    gpus: int | None  # None if the job gets as many as the backend needs
    max_staleness: int = 0
    reference: bool = False  # whether a KL penalty needs a reference policy
    teacher: ModelShape | None = None

    @property
    def samples(self) -> bool:
        return self.name == "grpo"

    def check(self) -> None:
        if self.backend.quantize != "none" and self.lora and not self.lora.rank:
            raise InputError(
                "4-bit weights can't be trained: set lora.rank above 0, or backend.quantize=none"
            )
        if self.shape:
            self.shape.check(self.backend, self.lora)
        layout.check_layout(self.backend, self.gpus, self.samples, self.max_staleness, self.heads)

    @cached_property
    def memory(self) -> Memory:
        assert self.shape
        return Memory(self.shape, self.backend, self.lora, self.batch, self.device)

    @cached_property
    def roles(self) -> list[Role]:
        memory, backend, size = self.memory, self.backend, self.device.size
        runtime = {"runtime": RUNTIME_BYTES * self.device.cuda}
        sampler = memory.sampler_weights(copies_base=True) | runtime
        sampler |= memory.sampling(self._free(sampler), backend.samplers)
        if memory.is_full:  # it copies the weights that it has loaded, before it has a cache
            sampler = _largest(sampler, {"sampler": 2 * memory.model_bytes} | runtime)
        if self.lora is None:
            return [Role("server", 1, sampler, size)]
        state = memory.device_state(self.reference)  # the learner's GPUs always hold this
        if self.teacher:  # unsharded, on the first rank; its pass needs less than the learner's
            state["teacher"] = replace(memory, shape=self.teacher, lora=None).model_bytes
        state |= runtime
        sampler_gpus, others = layout.sampler_gpus(backend, self.samples), []
        if sampler_gpus and backend.colocate:
            state["runtime"] *= 2
        if self.samples and backend.engine == "stemloop" and (backend.colocate or not sampler_gpus):
            return [Role("learner", backend.workers, self._beside_sampler(state), size)]
        if sampler_gpus and backend.engine == "stemloop":
            others = [Role("sampler", sampler_gpus, sampler, size)]
        elif sampler_gpus:  # vLLM and SGLang take their share of a GPU, whatever they need
            share, needed = backend.engine_memory * size, {"sampler": memory.engine_minimum()}
            others = [Role(backend.engine, sampler_gpus, needed | runtime, share)]
            if backend.colocate:
                name, awake = f"learner, with {backend.engine} awake", runtime | {"sampler": share}
                others.append(Role(name, sampler_gpus, state | awake, size))
        return [Role("learner", backend.workers, self._update(state), size), *others]

    def _free(self, held: Parts) -> float:
        return self.device.size - sum(held.values())

    def _update(self, held: Parts) -> Parts:
        return held | self.memory.forward_backward(self._free(held))

    def _beside_sampler(self, state: Parts) -> Parts:
        """The peak of a learner that shares its device with the built-in sampler."""
        memory, backend, is_local = self.memory, self.backend, self.backend.kind == "local"
        alone = is_local and not memory.is_sharded
        state = state | memory.sampler_weights(copies_base=not alone)
        idle = state | {"gradients": 0}
        if self.max_staleness or not alone:
            # The cache stays through the update, and first grows before the optimizer exists.
            replicas = backend.workers if is_local else backend.samplers
            free = self._free(idle | {"optimizer": 0})
            return self._update(state | memory.sampling(free, replicas))
        sampling = memory.sampling(self._free(idle), 1)
        kept = min(sampling["cache"], KEPT_CACHE_SHARE * self.device.size)
        kept *= self.device.cuda and memory.shape.has_graphs
        return _largest(self._update(state | {"cache": kept}), idle | sampling)

    @property
    def excess(self) -> float:
        """The bytes that don't fit, summed over the roles."""
        return sum(max(sum(role.parts.values()) - role.limit, 0) for role in self.roles)

    def suggest_fix(self) -> str:
        """Describe the settings, or the number of GPUs, with which the estimate would fit."""
        changes = self._search({"cpu_offload": True}) or self._search({"quantize": "4bit"})
        ways = [f"set {_format_changes(changes)}"] if changes else []
        for ranks in (min(self.backend.workers * 2**n, 4096) for n in range(1, 7)):
            if self.lora and not self._with_changes({"workers": ranks}).excess:
                ways.append(f"give the learner {ranks} GPUs")
                break
        return "; or ".join(ways) or "use a smaller model, shorter episodes, or larger GPUs"

    def _search(self, last_resort: Json) -> Json:
        """Greedily take each change that helps, then drop the unneeded. {} if it never fits."""
        taken: Json = {}
        changes = list(self._candidate_changes(last_resort))
        for change in changes * 2:  # twice, since a change may make an earlier one useful
            if self._excess_with(taken | change) < self._excess_with(taken):
                taken |= change
        if self._excess_with(taken):
            return {}
        for key in reversed(list(taken)):
            if not self._excess_with(rest := {k: v for k, v in taken.items() if k != key}):
                taken = rest
        return taken

    def _candidate_changes(self, last_resort: Json) -> Iterator[Json]:
        """Changes to try, from the mildest to the most drastic."""
        backend = self.backend
        yield {"gradient_checkpointing": None}
        # The learner and the sampler take shares of the free memory, which may leave too little.
        yield from ({"token_budget": budget} for budget in (4096, 2048, 1024, 512))
        yield from ({"cache_tokens": times * self.batch.longest} for times in (8, 4, 2))
        yield {"gradient_checkpointing": True}
        yield from ({"engine_memory": share / 20} for share in range(18, 1, -1))
        for times in (2, 4, 8):
            samplers = max(backend.samplers // times, 1)
            yield {"tensor_parallel": backend.tensor_parallel * times, "samplers": samplers}
        if self.lora:
            yield from (last_resort, {"rank": 16})

    def _excess_with(self, changes: Json) -> float:
        try:
            (changed := self._with_changes(changes)).check()
        except (InputError, ValidationError):
            return float("inf")
        return changed.excess

    def _with_changes(self, changes: Json) -> "Stage":
        options, lora = self.backend.model_dump() | changes, self.lora
        if (rank := options.pop("rank", None)) and lora:
            lora = lora.model_copy(update={"rank": rank})
        return replace(self, backend=BackendConfig(**options), lora=lora)


def _largest(*phases: Parts) -> Parts:
    return max(phases, key=lambda parts: sum(parts.values()))


def _format_changes(changes: Json) -> str:
    return " ".join(
        f"{'lora' if key == 'rank' else 'backend'}.{key}={json.dumps(value)}"
        for key, value in changes.items()
    ).replace('"', "")
